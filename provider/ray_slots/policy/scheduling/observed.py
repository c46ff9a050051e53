"""What the scheduler is given, what it remembers, and what it answers."""

from __future__ import annotations

import collections
import enum
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ray_slots.model.demand import Bundle, Capacity, Demand, RayState, Wait
from ray_slots.model.nodes import NodeView, Slot, SlotStatus, Snapshot
from ray_slots.model.pool import Limits
from ray_slots.model.sharing import Notice
from ray_slots.policy.scheduling import fitting

_REMEMBERED_BUNDLES = 256


def gpu_keys(slot: Slot) -> tuple[str, ...]:
    """What only one node can have. A slot without a GPU goes by its own name."""
    return tuple(f"{slot.host}/{ref}" for ref in slot.gpus) or (slot.name,)


class Offers:
    """What a node would have, on each slot and as each of its types."""

    def __init__(self, offers: Sequence[tuple[Slot, str, Capacity]]) -> None:
        self.slots = {slot.name: slot for slot, _, _ in offers}
        self.of = {(slot.name, node_type): capacity for slot, node_type, capacity in offers}
        self.keys = {name: gpu_keys(slot) for name, slot in self.slots.items()}
        widest_first = sorted(offers, key=lambda each: -len(each[0].gpus))
        self.width_of = {node_type: len(slot.gpus) for slot, node_type, _ in widest_first}  # Least.
        self.widths = {len(slot.gpus) for slot in self.slots.values()}
        self.gpus: dict[str, dict[str, None]] = collections.defaultdict(dict)  # By host, in order.
        for slot in self.slots.values():
            self.gpus[slot.host].update(dict.fromkeys(slot.gpus))
        self._fitting: dict[Bundle, dict[str, list[tuple[Slot, str]]]] = {}

    def fitting(self, bundle: Bundle) -> dict[str, list[tuple[Slot, str]]]:
        """By host, the narrowest first."""
        if bundle not in self._fitting:
            if len(self._fitting) > _REMEMBERED_BUNDLES:
                self._fitting.clear()
            found: dict[str, list[tuple[Slot, str]]] = {}
            for (name, node_type), capacity in self.of.items():
                if fitting.fits(bundle, capacity):
                    slot = self.slots[name]
                    found.setdefault(slot.host, []).append((slot, node_type))
            for each in found.values():
                each.sort(key=lambda pair: len(pair[0].gpus))
            self._fitting[bundle] = found
        return self._fitting[bundle]


@dataclass(frozen=True)
class Observation:
    offers: Offers
    statuses: Mapping[str, SlotStatus]  # By slot.
    nodes: Mapping[str, NodeView]  # Those that the hosts have, or have been asked for.
    ray: RayState
    limits: Limits = field(default_factory=Limits)
    with_actors: Collection[str] = ()  # Ray's ids of the nodes that have one, or are about to.
    unmovable: Collection[str] = ()  # The nodes whose objects could not be moved.
    shared: Mapping[str, Snapshot] = field(default_factory=dict)  # Of hosts with other clusters.
    party: str = ""
    share: float = 1
    wall_offset: float = 0  # From `now` to the wall clock.
    clouds: Collection[str] = ()  # The hosts that are VMs.
    in_lottery: Collection[str] = ()  # The slots whose new nodes are held back for a moment.
    promised: Mapping[str, str] = field(default_factory=dict)  # By slot: a stage's type.
    idle_stages: Collection[str] = ()  # The slots whose instances could all give way.


@dataclass
class Waiting:
    since: float
    seen_at: float
    served_at: float  # When it last had a node at work for it,
    started_at: float  # and when one was last started for it.
    held_at: float = -math.inf  # When GPUs were last being freed for it.
    backlog: Demand | None = None  # As it was last seen, if many of it found no room.


@dataclass
class SchedulerMemory:
    waiting: dict[str, Waiting] = field(default_factory=dict)  # By a request's key.
    up_at: dict[str, float] = field(default_factory=dict)  # By node: when Ray first had it.
    busy_at: dict[str, float] = field(default_factory=dict)  # By node: when it was last so.
    draining_at: dict[str, float] = field(default_factory=dict)  # By node: since when.
    due_by: dict[str, float] = field(default_factory=dict)  # By tenant: when patience ends.
    claims: dict[str, int] = field(default_factory=dict)  # By GPU: since when, in wall ms.
    honoured: dict[tuple[str, str, int], float] = field(default_factory=dict)  # Others': until.
    heard_at: dict[str, float] = field(default_factory=dict)  # By party: since when it has waited.


class Guard(enum.Enum):
    """How a new node is kept for the work that it is started for."""

    LOTTERY = "lottery"  # For a wide task.
    BARRIER = "barrier"  # For a group that needs several.


class Promise(NamedTuple):
    slot: str
    type: str
    guard: Guard | None = None


class GiveWay(NamedTuple):
    node_id: str
    to: str


class GpuHold(NamedTuple):
    """A GPU is kept for somebody."""

    who: str
    stage_slot: str = ""  # If it is a stage that waits: the slot that it is to have.


@dataclass
class Decision:
    starts: list[Promise] = field(default_factory=list)
    lower_barriers: list[str] = field(default_factory=list)  # Of nodes whose group is complete.
    give_way: list[GiveWay] = field(default_factory=list)
    holds: dict[str, GpuHold] = field(default_factory=dict)  # By GPU.
    waits: list[tuple[Demand, Wait]] = field(default_factory=list)
    wanted: list[tuple[str, str]] = field(default_factory=list)  # A GPU and a type, for each.
    idle: set[str] = field(default_factory=set)  # Nodes.
    needed: set[str] = field(default_factory=set)  # Nodes that must not time out just now.
    notices: dict[str, Notice] = field(default_factory=dict)  # By host.

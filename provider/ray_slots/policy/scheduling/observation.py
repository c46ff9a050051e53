"""What the scheduler is given for one round, and what it remembers from earlier ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from ray_slots.model.demand import Demand, RayState
from ray_slots.model.nodes import NodeView, Snapshot
from ray_slots.model.pool import Limits
from ray_slots.policy.placement import SlotMap
from ray_slots.policy.scheduling.offers import Offers


@dataclass(frozen=True)
class Observation:
    offers: Offers
    slot_map: SlotMap
    nodes: Mapping[str, NodeView]  # Those that the hosts have, or have been asked for.
    ray: RayState
    limits: Limits = field(default_factory=Limits)
    nodes_with_actors: Collection[str] = ()  # By Ray's ids. One that is about to come counts.
    unmovable_nodes: Collection[str] = ()  # Their objects could not be moved to the head.
    shared_hosts: Mapping[str, Snapshot] = field(default_factory=dict)  # With other clusters.
    party: str = ""  # This cluster, in notices.
    share: float = 1
    wall_offset: float = 0  # From `now` to the wall clock.
    stage_orders: Mapping[str, str] = field(default_factory=dict)  # By slot: the type to have it.
    idle_stage_slots: Collection[str] = ()  # Their instances could all give way.


@dataclass
class WaitHistory:
    """Of one demand, for as long as Ray reports it."""

    since: float
    seen_at: float
    served_at: float  # When it last had a node at work for it.
    launched_at: float  # When a node was last promised to it.
    held_at: float | None = None  # When GPUs were last being freed for it.
    backlog: Demand | None = None  # As it was last seen, if many of it fitted on no node.


@dataclass
class SchedulerMemory:
    waits: dict[str, WaitHistory] = field(default_factory=dict)  # By a demand's key.
    up_at: dict[str, float] = field(default_factory=dict)  # By node: when Ray first had it.
    busy_at: dict[str, float] = field(default_factory=dict)  # By node: when it last was.
    # By tenant that was asked to give way: until when other GPUs stand empty for that.
    patience_ends: dict[str, float] = field(default_factory=dict)
    # By GPU for which this cluster is next in line: since when, in ms on the wall clock.
    claims: dict[str, int] = field(default_factory=dict)
    # By GPU, party and stamp: until when another cluster's claim on an empty GPU is believed.
    believed_until: dict[tuple[str, str, int], float] = field(default_factory=dict)
    others_waiting_since: dict[str, float] = field(default_factory=dict)  # By party.

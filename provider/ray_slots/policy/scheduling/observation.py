"""What the scheduler is given for one round, and what it remembers from earlier ones."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ray_slots.model.demand import Actor, Demand, Limits, RayState
from ray_slots.model.jobs import JobNeeds
from ray_slots.model.nodes import NodeView, Snapshot
from ray_slots.model.placing import SlotFacts, StageNeeds
from ray_slots.policy.placement import SlotMap
from ray_slots.policy.scheduling.offers import Offers


@dataclass(frozen=True)
class Observation:
    offers: Offers
    slot_map: SlotMap
    nodes: Mapping[str, NodeView]  # Those that the hosts have, or have been asked for.
    ray: RayState
    limits: Limits = field(default_factory=Limits)
    actors: Sequence[Actor] = ()  # Only while somebody waits.
    blocked_nodes: Collection[str] = ()  # Their work has started other work, which has no node.
    has_owner: Mapping[str, bool] = field(default_factory=dict)  # Of idle nodes, where it is known.
    shared_hosts: Mapping[str, Snapshot] = field(default_factory=dict)  # With other clusters.
    party: str = ""  # This cluster, in notices.
    share: float = 1
    wall_offset: float = 0  # From `now` to the wall clock.
    stages: StageNeeds | None = None  # None while there is no stage controller.
    jobs: JobNeeds | None = None  # The same, for the queue of jobs.
    stage_slots: Mapping[str, SlotFacts] = field(default_factory=dict)  # All that they could use.


@dataclass
class WaitHistory:
    """Of one demand, for as long as Ray reports it."""

    since: float
    seen_at: float
    served_at: float  # When it last had a node at work for it.
    launched_at: float  # When a node was last promised to it.
    backlog: Demand | None = None  # As it was last seen, if it is likely to be reported again.
    short_since: float | None = None  # Since when some of it has had no GPUs in sight.
    slowest_leaver_s: float = 0  # The longest that a tenant has taken to give way meanwhile.


class GpuPeak(NamedTuple):
    """The most GPUs that a node's work has had in the last moments."""

    gpus: int
    at: float


@dataclass
class SchedulerMemory:
    waits: dict[str, WaitHistory] = field(default_factory=dict)  # By a demand's key.
    up_at: dict[str, float] = field(default_factory=dict)  # By node: when Ray first had it.
    peaks: dict[str, GpuPeak] = field(default_factory=dict)  # By node.
    used_at: dict[str, float] = field(default_factory=dict)  # By node: when its GPUs last worked.
    full_at: dict[str, float] = field(default_factory=dict)  # The same, for all of them.
    queued: list[Demand] = field(default_factory=list)  # What has found no GPUs for a while.
    asked_at: dict[str, float] = field(default_factory=dict)  # By tenant: to give way.
    tied_since: dict[str, float] = field(default_factory=dict)  # By GPU: see `Holding.is_tied`.
    # By GPU for which this cluster is next in line: since when, in ms on the wall clock.
    claims: dict[str, int] = field(default_factory=dict)
    # By GPU, party and stamp: until when another cluster's claim on an empty GPU is believed.
    believed_until: dict[tuple[str, str, int], float] = field(default_factory=dict)
    others_waiting_since: dict[str, float] = field(default_factory=dict)  # By party.

"""All that the stage controller knows. Policy reads it, and only `stages/pool.py` changes it."""

from __future__ import annotations

from dataclasses import dataclass, field

from ray_slots.model.door import DoorReport, LaneCounts
from ray_slots.model.instances import HolderReport, Instance
from ray_slots.model.spec import Stage, Timing


@dataclass(frozen=True)
class SlotFacts:
    """A slot, as the autoscaler and Ray see it."""

    name: str
    refusals: dict[str, str | None]  # By each of its types: why no node can start, or None.
    rank: int = 0  # In the order in which the provider would take slots.
    node_id: str | None = None
    node_type: str | None = None
    alike: tuple[str, ...] = ()  # The types whose services its node can run.
    versions: dict[str, str] = field(default_factory=dict)  # By type: what a new node would have.
    memory: int = 0  # Of its GPUs, if that is known.
    fits_a_holder: bool = False
    is_idle: bool = False
    is_ending: bool = False
    is_unreachable: bool = False
    may_come_free: bool = False  # It is not out of service.
    wanted_by: str = ""  # Who is next in line for one of its GPUs.


@dataclass(frozen=True)
class Limits:
    least: dict[str, int] = field(default_factory=dict)  # Nodes, by type.
    most: dict[str, int] = field(default_factory=dict)
    total: int = 2**16

    def of(self, node_type: str) -> int:
        return self.most.get(node_type, self.total)


@dataclass(frozen=True)
class Surroundings:
    stages: dict[str, Stage] = field(default_factory=dict)
    timing: Timing = Timing()
    limits: Limits = Limits()
    slots: dict[str, SlotFacts] = field(default_factory=dict)
    backlogs: dict[str, float | None] = field(default_factory=dict)  # Queues, read from the head.


@dataclass(frozen=True)
class InstanceRequest:
    """For an instance that the scaler would not ask for."""

    id: str
    stage: str
    since: float
    by_hand: bool = True
    is_awaited: bool = True  # Somebody wants to hear at once if there is no slot.


@dataclass(frozen=True)
class Setback:
    cause: str
    until: float
    count: int = 1  # In a row.


@dataclass
class StageRecord:
    changed_at: float | None = None
    waiting_since: float | None = None  # For its first instance, or for a slot for a rollout.
    setback: Setback | None = None
    slot_setbacks: dict[str, Setback] = field(default_factory=dict)
    rollout_failure: str = ""
    crashes: int = 0
    last_error: str = ""
    listed_at: float | None = None  # When a caller last asked for its addresses.


@dataclass(frozen=True)
class GivenBack:
    node_id: str
    at: float


@dataclass
class PoolState:
    """It is written down before it is acted on, for the next controller."""

    epoch: str = ""
    serial: int = 0
    instances: dict[str, Instance] = field(default_factory=dict)
    holders: dict[str, HolderReport] = field(default_factory=dict)  # By slot.
    requests: tuple[InstanceRequest, ...] = ()
    records: dict[str, StageRecord] = field(default_factory=dict)
    given_back: dict[str, GivenBack] = field(default_factory=dict)
    door: DoorReport | None = None

    def lane(self, stage: str) -> LaneCounts:
        return (self.door and self.door.lanes.get(stage)) or LaneCounts()

    def record(self, stage: str) -> StageRecord:
        return self.records.get(stage) or StageRecord()

"""All that the stage controller knows. Policy reads it, and only `stages/pool.py` changes it."""

from __future__ import annotations

from dataclasses import dataclass, field

from ray_slots.model.door import DoorReport, LaneCounts
from ray_slots.model.instances import GOING, HolderReport, Instance
from ray_slots.model.measures import Measures
from ray_slots.model.placing import Setback, SlotFacts
from ray_slots.model.spec import Pipeline, Stage, Timing


@dataclass(frozen=True)
class Surroundings:
    stages: dict[str, Stage] = field(default_factory=dict)
    timing: Timing = Timing()
    edition: str = ""  # Of the plan.
    slots: dict[str, SlotFacts] = field(default_factory=dict)  # Those that the stages are on.
    backlogs: dict[str, float | None] = field(default_factory=dict)  # Queues, read from the head.
    pipelines: dict[str, Pipeline] = field(default_factory=dict)


@dataclass(frozen=True)
class InstanceRequest:
    """For an instance that the scaler would not ask for."""

    id: str
    stage: str
    since: float
    by_hand: bool = True
    is_awaited: bool = True  # Somebody wants to hear at once if there is no slot.


@dataclass
class StageRecord:
    changed_at: float | None = None
    waiting_since: float | None = None  # For its first instance, or for a slot for a rollout.
    setback: Setback | None = None
    slot_setbacks: dict[str, Setback] = field(default_factory=dict)
    rollout_failure: str = ""
    crashes: int = 0
    last_error: str = ""  # With the end of the service's output. Empty once the stage is well.
    failed_at: float = 0
    has_failed_to_start: bool = False  # Otherwise that instance had been ready.
    hopeless_since: float | None = None  # It has no instance, and no slot will come free for one.
    yields_until: float = 0  # The end of the turn of other work, to which it has given way.
    measures: Measures = field(default_factory=Measures)
    listed_at: float | None = None  # When a caller last asked for its addresses.


@dataclass
class PoolState:
    """It is written down before it is acted on, for the next controller."""

    epoch: str = ""
    serial: int = 0
    instances: dict[str, Instance] = field(default_factory=dict)
    holders: dict[str, HolderReport] = field(default_factory=dict)  # By slot.
    requests: tuple[InstanceRequest, ...] = ()
    records: dict[str, StageRecord] = field(default_factory=dict)
    door: DoorReport | None = None

    def members(self, stage: str | None) -> list[Instance]:
        """The instances that are not on their way out: of one stage, or of all."""
        return [
            instance
            for instance in self.instances.values()
            if stage in (None, instance.stage) and instance.step not in GOING
        ]

    def by_slot(self) -> dict[str, list[Instance]]:
        """For each slot that has an instance or a holder."""
        by_slot: dict[str, list[Instance]] = {slot: [] for slot in self.holders}
        for instance in self.instances.values():
            by_slot.setdefault(instance.slot, []).append(instance)
        return by_slot

    def lane(self, stage: str) -> LaneCounts:
        return (self.door and self.door.lanes.get(stage)) or LaneCounts()

    def record(self, stage: str) -> StageRecord:
        return self.records.get(stage) or StageRecord()

"""What the stages tell the scheduler, and what it answers. They say how many, and it says where.

Every time here is by the head's monotonic clock.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from ray_slots.model.demand import HOLDERS_MARK, MARKS_AMOUNT, Bundle, Condition
from ray_slots.model.instances import HolderReport
from ray_slots.model.nodes import SLOT_LABEL, VERSION_LABEL, slot_label


@dataclass(frozen=True)
class Want:
    """For more instances of a stage. With a count of 0, it only asks whether there is room."""

    id: str
    stage: str
    since: float
    why: str
    count: int = 1
    request: str = ""  # The id of the `InstanceRequest`, if there is one.
    by_hand: bool = False
    replaces: str = ""
    is_rollout: bool = False
    takes_idle: bool = True  # Whether another stage's idle instance gives way to it at once,
    takes_turn: bool = False  # and a busy one after its turn.
    is_patient: bool = True  # Whether it waits for Ray's work to leave a slot.


@dataclass(frozen=True)
class Resident:
    """An instance, and to whom it gives way."""

    id: str
    stage: str
    slot: str
    slot_type: str
    share: float
    used_at: float = 0
    start_s: float = 0  # What it takes to bring it back.
    is_planned: bool = False
    is_going: bool = False
    is_idle: bool = False
    is_kept: bool = False  # By hand, or by its stage's `min`.
    is_in_demand: bool = False  # It is its stage's only one, and has just had a request.
    is_unused: bool = False  # For so long that it gives way to Ray's work and to other clusters.
    yields_to: tuple[str, ...] = ()  # The stages that have more use for its slot.
    turn_s: float | None = None  # None if it keeps its slot while it is busy.
    turn_began_at: float | None = None

    def has_had_its_turn(self, now: float) -> bool:
        if self.turn_s is None or self.turn_began_at is None:
            return False
        return now >= self.turn_began_at + self.turn_s

    def yields_to_work(self, now: float) -> bool:
        """To Ray's, or another cluster's: at once if it is unused, and otherwise in turn."""
        return self.is_unused or self.has_had_its_turn(now)


@dataclass(frozen=True)
class Setback:
    cause: str
    until: float
    count: int = 1  # In a row.


@dataclass(frozen=True)
class Footprint:
    """What each instance of a stage needs of a slot."""

    slot_type: str
    gpu_share: float = 1
    gpu_bytes: int = 0
    ports: tuple[int, ...] = ()
    setbacks: dict[str, Setback] = field(default_factory=dict)  # By slot.

    def share_of(self, slot: SlotFacts) -> float:
        return self.gpu_bytes / slot.memory if self.gpu_bytes and slot.memory else self.gpu_share


@dataclass(frozen=True)
class StageNeeds:
    basis: str = ""  # New with each instance, so that no placement is followed twice.
    footprints: dict[str, Footprint] = field(default_factory=dict)  # By stage.
    wants: tuple[Want, ...] = ()
    residents: tuple[Resident, ...] = ()
    holders: dict[str, HolderReport] = field(default_factory=dict)  # By slot.

    @property
    def is_waiting(self) -> bool:
        has_planned = any(resident.is_planned for resident in self.residents)
        return has_planned or any(want.count for want in self.wants)


@dataclass(frozen=True)
class NodeKind:
    """A new node of one type on one slot."""

    version: str  # Of its files, image and environment.
    gpus: float = 0
    alike: tuple[str, ...] = ()  # The other types whose services it can run.


@dataclass(frozen=True)
class SlotFacts:
    name: str
    kinds: dict[str, NodeKind]  # By type.
    memory: int = 0  # Of its GPUs, if that is known.

    def holder(self, slot_type: str) -> Bundle:
        """What Ray is asked for. Only an up-to-date node on this very slot has it."""
        kind = self.kinds[slot_type]
        here = Condition(SLOT_LABEL, (slot_label(self.name),))
        is_current = Condition(VERSION_LABEL, (kind.version,))
        return any_holder(slot_type, kind.gpus).narrowed(here, is_current)


def any_holder(slot_type: str, gpus: float) -> Bundle:
    resources = {slot_type: 1, HOLDERS_MARK: MARKS_AMOUNT, **({"GPU": gpus} if gpus else {})}
    return Bundle(tuple(sorted(resources.items())))


@dataclass(frozen=True)
class Placement:
    want: str
    slot: str
    share: float
    victims: tuple[str, ...] = ()  # The instances that give way to it.


@dataclass(frozen=True)
class Shortage:
    """Why a want has no slot."""

    why: str
    behind: tuple[str, ...] = ()  # The stages whose turn it waits for.
    may_pass: bool = False  # A slot that has other work, or cannot be reached, may come free.
    is_hopeless: bool = False  # Each slot is out of service, or has what never gives way.


@dataclass(frozen=True)
class StageOrders:
    basis: str = ""  # Of the needs that these answer.
    edition: str = ""  # Of the plan that `slots` follow.
    placements: tuple[Placement, ...] = ()
    shortages: dict[str, Shortage] = field(default_factory=dict)  # By want.
    have_room: tuple[str, ...] = ()  # The stages that could have one more instance at once.
    retire: dict[str, str] = field(default_factory=dict)  # By instance: why.
    has_rivals: bool = False  # Tasks are waiting, which could take a new holder's node.
    lost: dict[str, str] = field(default_factory=dict)  # By slot: why it can have no holder.
    slots: dict[str, SlotFacts] = field(default_factory=dict)  # Those that the stages are on.

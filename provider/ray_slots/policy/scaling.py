"""How many instances each stage should have: a pure function of what was measured."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from ray_slots.model.spec import Policy


@dataclass(frozen=True)
class Load:
    """One ready instance. None is a signal that could not be read."""

    id: str
    age_s: float
    slot_types: tuple[str, ...]
    utilisation: float | None = None
    queue: float | None = None
    has_utilisation: bool = True  # A MIG instance has none, and neither has a slot without a GPU.
    by_hand: bool = False  # It takes its share of the load, and is never removed.
    requests: int = 0


@dataclass(frozen=True)
class Demand:
    """A stage's requests at the front door, in flight and held."""

    now: int
    steady: int  # The fewest in the last half second,
    recent: int  # the most in the last two seconds,
    lasting: int  # and the most within `cooldown_s`.


@dataclass(frozen=True)
class StageState:
    type: str
    policy: Policy
    loads: tuple[Load, ...]
    coming: int  # Instances that are starting or restarting.
    free_slots: frozenset[str]
    since_change_s: float
    has_queue: bool
    backlog: float | None = None  # Its queue as read from the head, while it has no instance.
    demand: Demand | None = None  # Only a stage with a route has one.
    silent: int = 0  # Instances that have stopped answering. They count only against `max`.


@dataclass(frozen=True)
class Decision:
    action: str  # add, remove, or move: remove `instance` to make room for `type`.
    type: str
    numbers: str
    instance: str | None = None


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _is_complete(load: Load, has_queue: bool) -> bool:
    """Whether each signal that it is meant to have could be read."""
    lacks_utilisation = load.has_utilisation and load.utilisation is None
    lacks_queue = has_queue and load.queue is None
    return not (lacks_utilisation or lacks_queue)


class _Reading:
    """`change` is how many instances the stage lacks or, below zero, has too many."""

    def __init__(self, stage: StageState) -> None:
        self.stage = stage
        policy, loads = stage.policy, stage.loads
        self.count = len(loads) + stage.coming
        self.utilisation = _mean([load.utilisation for load in loads])
        self.queue = _mean([load.queue for load in loads]) if loads else stage.backlog
        self.is_warm = all(load.age_s >= policy.warmup_s for load in loads)
        self.is_settled = (
            self.is_warm and not stage.coming and stage.since_change_s >= policy.cooldown_s
        )
        self.is_queued = (self.queue or 0) > (policy.up_queue if loads else 0)
        own = [load for load in loads if not load.by_hand]
        self.above_min = max(0, len(own) - policy.min)
        self.spare = sorted(
            own, key=lambda x: (x.requests, x.queue or 0, x.utilisation or 0, x.age_s)
        )
        self.wanted = 0.0  # Instances' worth of requests.
        change = self._by_requests(stage.demand) if stage.demand else self._by_signals()
        self.change = max(change, -self.above_min)
        if len(own) > policy.max:
            self.change = min(self.change, -1)
        elif change > 0 or self.count < policy.min:
            room = policy.max - self.count - stage.silent
            self.change = max(0, min(max(change, policy.min - self.count), room))

    def _by_signals(self) -> int:
        stage, policy = self.stage, self.stage.policy
        if not self.is_settled:
            return 0
        if (self.utilisation or 0) > policy.up_utilisation or self.is_queued:
            return 1
        is_known = all(
            _is_complete(load, stage.has_queue) and (load.has_utilisation or stage.has_queue)
            for load in stage.loads
        )
        is_quiet = (self.utilisation or 0) < policy.down_utilisation and not self.queue
        return -(is_known and is_quiet)

    def _by_requests(self, demand: Demand) -> int:
        stage, target = self.stage, self.stage.policy.target_requests
        self.wanted = (demand.steady if stage.loads else demand.now) / target
        self.spare = [load for load in self.spare if not self._works_unasked(load)]
        if (lacking := math.ceil(self.wanted) - self.count) > 0:
            return lacking
        if self.is_settled and self.is_queued:
            return 1
        return min(0, math.ceil(demand.lasting / target) - self.count) if self.is_settled else 0

    def _works_unasked(self, load: Load) -> bool:
        """Whether it may have work that no open request waits for, as with a queue of jobs."""
        is_busy = (load.utilisation or 0) >= self.stage.policy.down_utilisation
        is_unknown = not _is_complete(load, self.stage.has_queue)
        return is_unknown or bool(load.queue) or (is_busy and not load.requests)

    def yields_to(self, taker: _Reading) -> bool:
        """Whether one of its slots is of more use to the other stage."""
        if self.change < 0:
            return True
        if not (self.stage.demand and self.above_min and self.is_warm):
            return False
        wanted, left = self.stage.demand.recent / self.stage.policy.target_requests, self.count - 1
        if math.ceil(wanted) <= left:
            return True
        return left > 0 and (not taker.count or wanted / left < taker.wanted / (taker.count + 1))

    def give_up(self, serving: str) -> Load | None:
        """The least busy of its instances on a slot that has that type."""
        if load := next((each for each in self.spare if serving in each.slot_types), None):
            self.spare.remove(load)
            self.count, self.above_min = self.count - 1, max(0, self.above_min - 1)
            self.change = min(0, self.change + 1)
        return load

    def __str__(self) -> str:
        stage, policy = self.stage, self.stage.policy
        utilisation = "unknown" if self.utilisation is None else f"{self.utilisation:.0f}%"
        queue = "unknown" if self.queue is None else f"{self.queue:.1f}"
        signals = f"utilisation {utilisation}, queue {queue}"
        if stage.demand:
            signals = f"{stage.demand.now} requests (target {policy.target_requests:g} each)"
        count = len(stage.loads) + stage.coming
        return f"{stage.type}: {count} instances (min {policy.min}, max {policy.max}), {signals}"


def _urgency(reading: _Reading) -> tuple[object, ...]:
    has_enough = reading.count >= max(reading.stage.policy.min, bool(reading.wanted))
    backlog = reading.wanted / max(1, reading.count) + (reading.queue or 0)
    return has_enough, -backlog, -(reading.utilisation or 0)


def decide(stages: Sequence[StageState]) -> list[Decision]:
    """The most backlogged stage comes first."""
    readings = sorted(map(_Reading, stages), key=_urgency)
    decisions = []
    taken: set[str] = set()
    for reading in readings:
        while reading.change > 0 and (decision := _find_slot(reading, readings, taken)):
            decisions.append(decision)
            reading.change, reading.count = reading.change - 1, reading.count + 1
    for reading in readings:
        while reading.change < 0 and (load := reading.give_up(reading.stage.type)):
            decisions.append(Decision("remove", reading.stage.type, str(reading), load.id))
    return decisions


def _find_slot(taker: _Reading, readings: list[_Reading], taken: set[str]) -> Decision | None:
    wanted = taker.stage.type
    if free := taker.stage.free_slots - taken:
        rivals = [each.stage.free_slots for each in readings]
        taken.add(min(free, key=lambda slot: (sum(slot in each for each in rivals), slot)))
        return Decision("add", wanted, str(taker))
    for donor in reversed(readings):
        if donor is not taker and donor.yields_to(taker) and (load := donor.give_up(wanted)):
            return Decision("move", wanted, f"{taker}; from {donor}", load.id)
    return None

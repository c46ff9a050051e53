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
    utilisation: float | None = None
    queue: float | None = None
    has_utilisation: bool = True  # A MIG instance has none, and neither has a slot without a GPU.
    by_hand: bool = False  # It takes its share of the load, and is never removed.
    requests: int = 0
    is_polled: bool = False  # About one of its jobs.


@dataclass(frozen=True)
class RequestCounts:
    """A stage's requests at the front door, in flight and held."""

    now: int
    steady: int  # The fewest in the last half second,
    recent: int  # the most in the last two seconds,
    lasting: int  # and the most within `cooldown_s`.


@dataclass(frozen=True)
class StageState:
    name: str
    policy: Policy
    loads: tuple[Load, ...]
    coming: int  # Instances that are starting or restarting.
    since_change_s: float | None  # None if it has never changed.
    has_queue: bool
    backlog: float | None = None  # Its queue as read from the head, while it has no instance.
    demand: RequestCounts | None = None  # Only a stage behind the door has one.
    silent: int = 0  # Instances that have stopped answering. They count only against `max`.


def _mean(values: Sequence[float | None]) -> float | None:
    known = [value for value in values if value is not None]
    return fmean(known) if known else None


def _is_complete(load: Load, has_queue: bool) -> bool:
    """Whether each signal that it is meant to have could be read."""
    lacks_utilisation = load.has_utilisation and load.utilisation is None
    lacks_queue = has_queue and load.queue is None
    return not (lacks_utilisation or lacks_queue)


def _busyness(load: Load) -> tuple[float, ...]:
    return load.requests, load.queue or 0, load.utilisation or 0, load.age_s


class Reading:
    """`change` is how many instances the stage lacks or, below zero, has too many."""

    def __init__(self, stage: StageState) -> None:
        self.stage = stage
        policy, loads = stage.policy, stage.loads
        self.count = len(loads) + stage.coming
        self.utilisation = _mean([load.utilisation for load in loads])
        self.queue = _mean([load.queue for load in loads]) if loads else stage.backlog
        self.is_warm = all(load.age_s >= policy.warmup_s for load in loads)
        is_cooling = stage.since_change_s is not None and stage.since_change_s < policy.cooldown_s
        self.is_settled = self.is_warm and not (stage.coming or is_cooling)
        self.is_queued = (self.queue or 0) > (policy.up_queue if loads else 0)
        is_known = all(
            _is_complete(load, stage.has_queue) and (load.has_utilisation or stage.has_queue)
            for load in loads
        )
        is_low = (self.utilisation or 0) < policy.down_utilisation and not self.queue
        self.is_quiet = is_known and is_low
        own = [load for load in loads if not load.by_hand]
        self._own = {load.id for load in own}
        self.above_min = max(0, len(own) - policy.min)
        self.spare = sorted(own, key=_busyness)  # Those that could go, the least busy first.
        self.wanted = 0.0  # Instances' worth of requests.
        change = self._by_requests(stage.demand) if stage.demand else self._by_signals()
        self.change = max(change, -self.above_min)
        if len(own) > policy.max:
            self.change = min(self.change, -1)
        elif change > 0 or self.count < policy.min:
            lacking = max(change, policy.min - self.count)
            allowed = policy.max - self.count - stage.silent
            self.change = max(0, min(lacking, allowed))

    def _by_signals(self) -> int:
        if not self.is_settled:
            return 0
        if (self.utilisation or 0) > self.stage.policy.up_utilisation or self.is_queued:
            return 1
        return -1 if self.is_quiet else 0

    def _by_requests(self, demand: RequestCounts) -> int:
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
        return is_unknown or load.is_polled or bool(load.queue) or (is_busy and not load.requests)

    def yields_to(self, taker: Reading) -> bool:
        """Whether one of its slots is of more use to the other stage."""
        if self.change < 0:
            return True
        if not (self.stage.demand and self.above_min and self.is_warm):
            return False
        wanted = self.stage.demand.recent / self.stage.policy.target_requests
        left = self.count - 1
        if math.ceil(wanted) <= left:
            return True
        return left > 0 and (not taker.count or wanted / left < taker.wanted / (taker.count + 1))

    def give_up(self, instance: str) -> None:
        self.spare = [load for load in self.spare if load.id != instance]
        if instance in self._own:
            self.count -= 1
            self.above_min = max(0, self.above_min - 1)
            self.change = min(0, self.change + 1)

    def __str__(self) -> str:
        stage, policy = self.stage, self.stage.policy
        utilisation = "unknown" if self.utilisation is None else f"{self.utilisation:.0f}%"
        queue = "unknown" if self.queue is None else f"{self.queue:.1f}"
        signals = f"utilisation {utilisation}, queue {queue}"
        if stage.demand:
            signals = f"{stage.demand.now} requests (target {policy.target_requests:g} each)"
        count = len(stage.loads) + stage.coming
        return f"{stage.name}: {count} instances (min {policy.min}, max {policy.max}), {signals}"

"""How many instances each stage should have: a pure function of what was measured."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean

from ray_slots.model.measures import Measures
from ray_slots.model.spec import Policy
from ray_slots.policy import concurrency, durations

_MARGIN = 0.85  # A move must leave the giver this much less loaded than the taker was.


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
    is_polled: bool = False  # It has a job whose result is awaited.
    is_conversing: bool = False  # Within the cooldown, a client has counted on finding it again.


@dataclass(frozen=True)
class RequestCounts:
    """A stage's requests at the front door, in flight and held."""

    now: int
    steady: int  # The fewest in the last half second,
    recent: int  # the most within the time of one start,
    lasting: int  # and the most within `cooldown_s`.
    per_second: float = 0  # How many have arrived lately,
    usual_per_second: float = 0  # and over a longer time.
    short_s: float = 0  # For how long they have been too many for its running instances.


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
    measures: Measures = field(default_factory=Measures)
    cooldown_s: float = 0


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
        is_cooling = stage.since_change_s is not None and stage.since_change_s < stage.cooldown_s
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
        self.target = durations.target_requests(policy, stage.measures)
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
        self.spare = [load for load in self.spare if not self._works_unasked(load)]
        requests = demand.steady if self.stage.loads else demand.now
        if (lacking := self._needs(requests) - self.count) > 0:
            return lacking
        if self.is_queued and self._may_follow_its_queue():
            return 1
        return min(0, self._keeps(demand.lasting) - self.count) if self.is_settled else 0

    def _needs(self, requests: int) -> int:
        return math.ceil(requests / self.target)

    def _keeps(self, requests: int) -> int:
        """Two instances that are always at work have few requests, and are both needed."""
        assert self.stage.demand
        at_work = math.ceil(self._worth(self.stage.demand.per_second))
        is_by_load = at_work > 1 and not self.stage.policy.target_requests
        return max(self._needs(requests), at_work if is_by_load else 0)

    def _may_follow_its_queue(self) -> bool:
        """A long cooldown keeps a model loaded. It is no reason to wait before growing."""
        stage = self.stage
        pause_s = stage.policy.cooldown_s
        pause_s = durations.quiet_s(stage.measures) if pause_s is None else pause_s
        has_paused = stage.since_change_s is None or stage.since_change_s >= pause_s
        return self.is_warm and has_paused and not stage.coming

    @property
    def surplus(self) -> int:
        """How many of its instances have not been needed for as long as one takes to start."""
        demand = self.stage.demand
        return max(0, self.count - self._keeps(demand.recent)) if demand else 0

    @property
    def growth_pays(self) -> bool:
        """Whether another instance is worth a slot that has work.

        It is once the shortage, past and foreseen, is as long as a start.
        """
        stage, demand = self.stage, self.stage.demand
        if demand is None or self.is_queued:
            return True
        per_second = self.count * concurrency.per_second(stage.measures)
        backlog_s = demand.steady / per_second if per_second else 0
        start_s = stage.measures.start_s or 0
        return bool(stage.loads) and demand.short_s + backlog_s >= start_s

    def _works_unasked(self, load: Load) -> bool:
        """Whether it may have work that no open request waits for, as with a queue of jobs."""
        is_busy = (load.utilisation or 0) >= self.stage.policy.down_utilisation
        is_unknown = not _is_complete(load, self.stage.has_queue)
        return is_unknown or load.is_polled or bool(load.queue) or (is_busy and not load.requests)

    def yields_to(self, taker: Reading) -> bool:
        """Whether one of its slots is of more use to the other stage. Its last one is not."""
        if self.change < 0:
            return True
        if not (self.stage.demand and self.above_min and self.is_warm and self.count > 1):
            return False
        if not taker.count:
            return True
        if not taker.growth_pays:
            return False
        own, other = self.stage.demand, taker.stage.demand
        left = self.count - 1
        if self.surplus and self._worth(max(own.per_second, own.usual_per_second)) < left / 2:
            return True
        if other is None or self._has_just_grown:
            return False
        if self._is_saturated and taker._is_saturated:
            return left > taker.count
        # In a pipeline, requests queue at one stage only. What each one costs shows in its load.
        own_load = self._worth(own.usual_per_second) / left
        return own_load < _MARGIN * taker._worth(other.usual_per_second) / taker.count

    @property
    def _has_just_grown(self) -> bool:
        """Its newest instance has yet to work for as long as it took to start."""
        start_s = self.stage.measures.start_s or 0
        return bool(self.stage.coming) or any(load.age_s < start_s for load in self.stage.loads)

    def _worth(self, per_second: float) -> float:
        """How many instances it takes to keep up."""
        one_does = concurrency.per_second(self.stage.measures)
        return per_second / one_does if one_does else 0

    @property
    def _is_saturated(self) -> bool:
        """Lastingly. Clients that wait for their answers then send no more than it can do."""
        demand, start_s = self.stage.demand, self.stage.measures.start_s or 0
        assert demand
        is_short = self._needs(demand.steady) > self.count and demand.short_s >= start_s
        return (
            is_short
            and not self.stage.coming
            and self._worth(demand.per_second) > _MARGIN * self.count
        )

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
            signals = f"{stage.demand.now} requests (target {self.target:g} each)"
        count = len(stage.loads) + stage.coming
        return f"{stage.name}: {count} instances (min {policy.min}, max {policy.max}), {signals}"

"""A stage's requests over time, as the scaler needs them."""

from __future__ import annotations

import math
from typing import NamedTuple

from ray_slots.policy.scaling import RequestCounts

_STEADY_S, _RECENT_S = 0.5, 2.0
_TIMES_LONGER = 6  # So that a wave of requests, on its way through a pipeline, is averaged out.


class Sample(NamedTuple):
    at: float
    now: int
    peak: int  # Since the sample before.
    arrived: int = 0  # Likewise.
    is_short: bool = False  # There are more requests than its running instances should have.


class _Rate:
    """Of arrivals, of which the older ones count for less."""

    def __init__(self) -> None:
        self._count = 0.0
        self._seconds = _RECENT_S

    def add(self, arrived: int, passed_s: float, averaged_s: float) -> None:
        kept = math.exp(-passed_s / averaged_s)
        self._count = self._count * kept + arrived
        self._seconds = self._seconds * kept + averaged_s * (1 - kept)

    @property
    def per_second(self) -> float:
        return self._count / self._seconds


class Traffic:
    def __init__(self) -> None:
        self.samples: list[Sample] = []
        self._lately, self._usually = _Rate(), _Rate()
        self._short_s = 0.0

    def add(self, latest: Sample, remembered_s: float, averaged_s: float) -> None:
        last = self.samples[-1] if self.samples else latest
        passed_s = latest.at - last.at
        self._lately.add(latest.arrived, passed_s, averaged_s)
        self._usually.add(latest.arrived, passed_s, _TIMES_LONGER * averaged_s)
        change_s = passed_s if last.is_short else -passed_s
        self._short_s = min(max(0, self._short_s + change_s), 2 * averaged_s)
        # Of the older ones, only those matter that no later one has reached.
        kept = [latest]
        highest = latest.peak
        for sample in reversed(self.samples):
            age_s = latest.at - sample.at
            if age_s <= _RECENT_S or (age_s <= remembered_s and sample.peak > highest):
                kept.append(sample)
                highest = max(highest, sample.peak)
        self.samples = kept[::-1]

    def _within(self, seconds: float) -> list[Sample]:
        since = self.samples[-1].at - seconds
        return [sample for sample in self.samples if sample.at >= since]

    def _peak(self, seconds: float) -> int:
        return max(sample.peak for sample in self._within(max(seconds, _RECENT_S)))

    def counts(self, start_s: float, cooldown_s: float) -> RequestCounts:
        return RequestCounts(
            now=self.samples[-1].now,
            steady=min(sample.now for sample in self._within(_STEADY_S)),
            recent=self._peak(start_s),
            lasting=self._peak(cooldown_s),
            per_second=self._lately.per_second,
            usual_per_second=self._usually.per_second,
            short_s=self._short_s,
        )

"""A stage's requests over time, as the scaler needs them."""

from __future__ import annotations

from typing import NamedTuple

from ray_slots.policy.scaling import RequestCounts

_STEADY_S, _RECENT_S = 0.5, 2.0


class Sample(NamedTuple):
    at: float
    now: int
    peak: int  # Since the sample before.


def remembered(samples: list[Sample], latest: Sample, cooldown_s: float) -> list[Sample]:
    """Of the older ones, only those matter that no later one has reached."""
    kept, highest = [latest], latest.peak
    for each in reversed(samples):
        age_s = latest.at - each.at
        if age_s <= _RECENT_S or (age_s <= cooldown_s and each.peak > highest):
            kept.append(each)
            highest = max(highest, each.peak)
    return kept[::-1]


def summary(samples: list[Sample]) -> RequestCounts:
    latest = samples[-1]
    steady = min(each.now for each in samples if latest.at - each.at <= _STEADY_S)
    recent = max(each.peak for each in samples if latest.at - each.at <= _RECENT_S)
    return RequestCounts(latest.now, steady, recent, max(each.peak for each in samples))

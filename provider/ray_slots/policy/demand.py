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
    kept = [latest]
    highest = latest.peak
    for sample in reversed(samples):
        age_s = latest.at - sample.at
        if age_s <= _RECENT_S or (age_s <= cooldown_s and sample.peak > highest):
            kept.append(sample)
            highest = max(highest, sample.peak)
    return kept[::-1]


def summary(samples: list[Sample]) -> RequestCounts:
    latest = samples[-1]
    steady = min(sample.now for sample in samples if latest.at - sample.at <= _STEADY_S)
    recent = max(sample.peak for sample in samples if latest.at - sample.at <= _RECENT_S)
    lasting = max(sample.peak for sample in samples)
    return RequestCounts(now=latest.now, steady=steady, recent=recent, lasting=lasting)

"""The front door's metrics. The autoscaler's endpoint serves them from a file."""

from __future__ import annotations

import functools

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

_SECONDS = (0.005, 0.025, 0.1, 0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128, 512)
REGISTRY = CollectorRegistry()
REQUESTS = Counter(
    "ray_slots_stage_requests",
    "Requests that have ended, by status. 499 is one whose client left, and 502 one cut short.",
    ["stage", "code"],
    registry=REGISTRY,
)
SECONDS = Histogram(
    "ray_slots_stage_request_seconds",
    "From a request's arrival to the end of its reply.",
    ["stage"],
    buckets=_SECONDS,
    registry=REGISTRY,
)
IN_FLIGHT = Gauge(
    "ray_slots_stage_in_flight", "Requests that instances have.", ["stage"], registry=REGISTRY
)
QUEUE = Gauge(
    "ray_slots_stage_queue", "Requests that wait for an instance.", ["stage"], registry=REGISTRY
)
COLD_STARTS = Histogram(
    "ray_slots_stage_cold_start_seconds",
    "From a request that finds no instance to the first that is ready.",
    ["stage"],
    buckets=_SECONDS,
    registry=REGISTRY,
)


@functools.cache
def _series(stage: str, status: int) -> tuple[Counter, Histogram]:
    return REQUESTS.labels(stage, status), SECONDS.labels(stage)


def count(stage: str, status: int, seconds: float) -> None:
    requests, times = _series(stage, status)
    requests.inc()
    times.observe(seconds)

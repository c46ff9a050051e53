"""The front door's metrics. The autoscaler's endpoint serves them from a file."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ray_slots.policy.flow import Flow, bottleneck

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
_OF_A_STEP = {
    "seconds": "The measured time of one run at a step.",
    "queue": "Runs that wait for a step.",
    "instances": "A step's ready instances.",
    "bottleneck": "1 for the step that can finish fewest runs a second.",
}


class _Pipelines(Collector):
    def __init__(self) -> None:
        self.flows: list[Flow] = []

    def collect(self) -> Iterator[GaugeMetricFamily]:
        gauges = {
            key: GaugeMetricFamily(f"ray_slots_step_{key}", text, labels=["pipeline", "stage"])
            for key, text in _OF_A_STEP.items()
        }
        for flow in self.flows:
            slowest = bottleneck([lane.stage for lane in flow.lanes])
            steps = {lane.stage.name: (step, lane) for step, lane in enumerate(flow.lanes)}
            for name, (step, lane) in steps.items():
                values = {
                    "seconds": lane.stage.service_s,
                    "queue": len(lane.held) + flow.held_back(step),
                    "instances": sum(backend.is_open for backend in lane.stage.backends),
                    "bottleneck": name == slowest,
                }
                for key, value in values.items():
                    if value is not None:
                        gauges[key].add_metric([flow.name, name], float(value))
        yield from gauges.values() if self.flows else ()


PIPELINES = _Pipelines()
REGISTRY.register(PIPELINES)


@functools.cache
def _series(stage: str, status: int) -> tuple[Counter, Histogram]:
    return REQUESTS.labels(stage, status), SECONDS.labels(stage)


def count(stage: str, status: int, seconds: float) -> None:
    requests, times = _series(stage, status)
    requests.inc()
    times.observe(seconds)

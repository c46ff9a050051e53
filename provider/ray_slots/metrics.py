"""Prometheus metrics, served by the autoscaler's own endpoint."""

from __future__ import annotations

from collections.abc import Iterable

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric
from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.registry import Collector

from ray_slots.system import store

REGISTRY = CollectorRegistry(auto_describe=True)
SLOTS = Gauge(
    "ray_slots_slots",
    "Slots by state and type. A slot without a node counts under each type that it serves.",
    ["state", "type"],
    registry=REGISTRY,
)
LAUNCH_SECONDS = Histogram(
    "ray_slots_launch_seconds",
    "From the request for a node to Ray being up on it.",
    ["type"],
    buckets=(0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, 128, 512),
    registry=REGISTRY,
)
CACHE_HITS = Counter(
    "ray_slots_cache_hits", "Launches that reused a cached slot.", ["type"], registry=REGISTRY
)
WAITING_GPUS = Gauge("ray_slots_waiting_gpus", "GPUs that work waits for.", registry=REGISTRY)
WAITED = Counter("ray_slots_waited_gpu_seconds", "The same, over time.", registry=REGISTRY)
LONGEST_WAIT = Gauge(
    "ray_slots_longest_wait_seconds", "Of the work that waits now.", registry=REGISTRY
)
GAVE_WAY = Counter(
    "ray_slots_gave_way", "Nodes that gave way.", ["type", "state"], registry=REGISTRY
)
RETRIES = Counter("ray_slots_retries", "Calls that were tried again.", registry=REGISTRY)
QUARANTINES = Counter("ray_slots_quarantines", "Slots put in quarantine.", registry=REGISTRY)


class FromFile(Collector):
    """Metrics that another process on the head keeps writing."""

    def __init__(self, path: str) -> None:
        self._path = path

    def collect(self) -> Iterable[Metric]:
        return text_string_to_metric_families(store.text(self._path))

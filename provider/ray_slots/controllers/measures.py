"""Keeps the Prometheus metrics in step with the cache."""

from __future__ import annotations

import collections

from ray_slots import metrics
from ray_slots.controllers.context import Context
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Slot, SlotStatus


class MetricsController:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._version = -1
        self._quarantined: set[str] = set()

    def step(self) -> None:
        cache = self._context.cache
        if self._version == cache.version:
            return
        self._version, slots = cache.version, cache.slots_in_use()
        self._count_slots(slots)
        self._count_quarantines([status for _, status in slots])
        self._time_launches()

    def _count_slots(self, slots: list[tuple[Slot, SlotStatus]]) -> None:
        counts = collections.Counter(
            (status.state, node_type)
            for slot, status in slots
            for node_type in ([status.node.type] if status.node else slot.types)
        )
        for node_type in self._context.plan.types:
            for state in State:
                metrics.SLOTS.labels(state.value, node_type).set(counts[state, node_type])

    def _count_quarantines(self, slots: list[SlotStatus]) -> None:
        present = {slot.name for slot in slots if slot.fault or slot.state is State.QUARANTINED}
        metrics.QUARANTINES.inc(len(present - self._quarantined))
        unseen = {slot.name for slot in slots if slot.state is State.UNREACHABLE}
        self._quarantined = present | (unseen & self._quarantined)

    def _time_launches(self) -> None:
        context = self._context
        for node_id, requested_at in context.claims.requested_at.copy().items():
            view = context.cache.node(node_id)
            if view and (view.ended or view.state is State.RUNNING):
                context.claims.requested_at.pop(node_id, None)
            if view and not view.ended and view.state is State.RUNNING:
                seconds = context.runtime.now() - requested_at
                metrics.LAUNCH_SECONDS.labels(view.node.type).observe(seconds)
                metrics.CACHE_HITS.labels(view.node.type).inc(view.node.reused)

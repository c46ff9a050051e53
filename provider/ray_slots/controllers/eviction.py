"""Drains the nodes whose GPUs have a confirmed fault."""

from __future__ import annotations

from ray_slots.controllers.context import Context
from ray_slots.policy import eviction


class EvictionController:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._memory = eviction.EvictionMemory()

    def step(self) -> None:
        context = self._context
        all_tried = all(each.attempts for each in context.fleet.connections.values())
        pairs, now = context.cache.slots(), context.runtime.now()
        slots, joined = [each for _, each in pairs], {s.name for s, _ in pairs if s.is_joined}
        actions, self._memory = eviction.decide(slots, all_tried, self._memory, now, joined)
        for action in actions:
            context.act(action)

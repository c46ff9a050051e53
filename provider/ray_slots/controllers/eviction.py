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
        pairs = context.cache.slots_in_use()
        actions, self._memory = eviction.decide(
            slots=[status for _, status in pairs],
            all_hosts_tried=all(link.attempts for link in context.fleet.connections.values()),
            memory=self._memory,
            now=context.runtime.now(),
            joined={slot.name for slot, _ in pairs if slot.is_joined},
        )
        for action in actions:
            context.act(action)

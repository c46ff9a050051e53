"""Keeps idle slots warm."""

from __future__ import annotations

import logging

from ray.autoscaler.tags import STATUS_UP_TO_DATE, TAG_RAY_NODE_STATUS

from ray_slots.config.generating.recipes import Recipes
from ray_slots.controllers.context import Context
from ray_slots.errors import SlotsError
from ray_slots.fleet import sync
from ray_slots.policy import warming
from ray_slots.policy.actions import StopNode, Warm
from ray_slots.protocol import calls

logger = logging.getLogger(__name__)


class WarmingController:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._working: set[str] = set()  # The hosts with a call under way.
        self._take_on(context.recipes)

    def _take_on(self, recipes: Recipes) -> None:
        self._recipes = recipes
        self._limit = recipes.warm_limit
        self._memories: dict[str, warming.WarmingMemory] = {}
        self._fresh: dict[str, set[str]] = {}  # By host, since judging a warm node is not cheap.

    def step(self) -> None:
        context = self._context
        head = context.fleet.head_node()
        if not head or head.node.tags.get(TAG_RAY_NODE_STATUS) != STATUS_UP_TO_DATE:
            return  # `ray up` is still at work.
        if context.recipes is not self._recipes:
            self._take_on(context.recipes)
        for host in context.fleet.spec.hosts:
            if context.fleet.connections[host].up and host not in self._working:
                memory, now = (
                    self._memories.get(host, warming.WarmingMemory()),
                    context.runtime.now(),
                )
                action, self._memories[host] = warming.decide(self._observe(host), memory, now)
                if action:
                    self._working.add(host)
                    context.runtime.spawn(f"warming on host {host}", self._act, host, action)

    def _observe(self, host: str) -> warming.HostSlots:
        context, known = self._context, self._fresh.get(host, set())
        slots = context.cache.slots(host)
        fresh = self._fresh[host] = {
            status.warm.id
            for slot, status in slots
            if status.warm
            and (status.warm.id in known or context.claims.is_fresh(slot, status.warm))
        }
        types = (
            {node_type for slot, _ in slots for node_type in slot.types} if self._limit else set()
        )
        set_up = {node_type for node_type in types if self._is_set_up(host, node_type)}
        return warming.HostSlots(slots, self._limit, fresh, set_up)

    def _is_set_up(self, host: str, node_type: str) -> bool:
        awaited = self._recipes.awaited_setups(host, node_type)
        return awaited.issubset(self._context.cache.snapshot(host).setups)

    def _act(self, host: str, action: Warm | StopNode) -> None:
        context, connection = self._context, self._context.fleet.connections[host]
        try:
            if isinstance(action, StopNode):
                connection.call(calls.StopNodes({action.node_id: action.slot}, action.cause))
            else:
                sync.follow_head(connection, context.cache, context.plan)
                node = context.claims.new_node(action.slot, action.type)
                connection.call(calls.Claim(context.claims.request(action.slot, node), warm=True))
        except (SlotsError, OSError) as error:
            logger.info("Warming on host %s has to wait: %s", host, error)
        finally:
            context.runtime.sleep(0.1)
            self._working.discard(host)

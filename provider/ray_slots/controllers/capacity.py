"""Keeps each type's limit, in the autoscaler's config file, at its real capacity."""

from __future__ import annotations

import logging

from ray_slots.config.generating import autoscaler_file
from ray_slots.controllers.context import Context
from ray_slots.controllers.unreported_nodes import RayNodes, UnreportedNodes
from ray_slots.policy import capacity, placement
from ray_slots.protocol import paths
from ray_slots.protocol.plan import Plan

logger = logging.getLogger(__name__)
_REASONS_SHOWN = 8


class CapacityController:
    def __init__(self, context: Context, ray_nodes: RayNodes) -> None:
        self._context = context
        self._cache = context.cache
        self._unreported = UnreportedNodes(context, ray_nodes)
        self._memory = capacity.Memory()
        self._shown_plan: Plan | None = None
        self._shown: dict[str, capacity.Limit] = {}

    def step(self) -> None:
        plan = self._context.plan
        self._unreported.update()
        now = self._context.runtime.now()
        limits, self._memory = capacity.decide(self._observe(plan), self._memory, now)
        if plan is not self._shown_plan or limits != self._shown:
            self._publish(plan, limits)

    def _observe(self, plan: Plan) -> capacity.Observed:
        unreported = self._unreported
        with self._cache.changed:
            types = {
                name: capacity.TypeState(
                    capacity.Limit(entry["min_workers"], entry["max_workers"]),
                    plan.written_limits.get(name, 0),
                    self._cache.available(name),
                )
                for name, entry in plan.types.items()
            }
            nodes = list(self._cache.live.values())
            unknown = self._cache.unknown_slots() if unreported.doubts_silent_hosts else []
        counted = {**unreported.inherited, **self._context.claims.unlisted()}
        return capacity.Observed(types, nodes, counted, unknown, unreported.is_uninformed)

    def _publish(self, plan: Plan, limits: dict[str, capacity.Limit]) -> None:
        text = autoscaler_file.render(plan, self._context.plan_path, limits)
        self._context.write(paths.AUTOSCALER_FILE, text)
        for name, limit in limits.items():
            shown = self._shown.get(name)
            if limit.most != (shown.most if shown else plan.types[name]["max_workers"]):
                logger.info("Type %s can now have %d nodes.%s", name, limit.most, self._why(name))
        self._shown_plan, self._shown = plan, limits

    def _why(self, node_type: str) -> str:
        out = [
            f" {slot.name} is {placement.refusal(status, node_type)}."
            for slot, status in self._cache.slots()
            if node_type in slot.types and not (status.node or placement.serves(status, node_type))
        ]
        return "".join(out[:_REASONS_SHOWN])

"""Writes down what the stage controller and the next `ray up` need to know."""

from __future__ import annotations

import json

from ray_slots.controllers.context import Context
from ray_slots.model.nodes import Slot, SlotStatus, SlotSummary, gpu_keys
from ray_slots.policy import health, placement
from ray_slots.protocol import paths
from ray_slots.protocol.codec import encode
from ray_slots.protocol.plan import View


class ViewController:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._written: View | None = None
        self._has_had_stages = False  # Those that were removed have yet to leave their slots.

    def step(self) -> None:
        context = self._context
        self._has_had_stages |= bool(context.plan.fleet.stages)
        view = View(
            slots=self._summaries() if self._has_had_stages else (),
            cleaned=tuple(filter(self._is_done_with, sorted(context.cleaned))),
            edition=context.plan.edition,
        )
        if view != self._written:
            context.write(paths.VIEW_FILE, json.dumps(encode(view)))
            self._written = view

    def _is_done_with(self, host: str) -> bool:
        power = self._context.fleet.power.get(host)
        return power is None or power.vm.is_off

    def _summaries(self) -> tuple[SlotSummary, ...]:
        """The best slot first."""
        slot_map = self._context.cache.slot_map()
        fixed = [slot for slot in slot_map.slots.values() if not slot.is_on_demand]
        slots = sorted(fixed, key=lambda slot: placement.rank(slot_map, slot, ""))
        return tuple(self._summary(slot, slot_map.statuses[slot.name]) for slot in slots)

    def _summary(self, slot: Slot, status: SlotStatus) -> SlotSummary:
        node = status.node
        recipes = self._context.recipes
        return SlotSummary(
            name=slot.name,
            types=slot.types,
            state=status.state,
            node_id=node.id if node else None,
            node_type=node.type if node else None,
            refusals={node_type: _refusal(status, node_type) for node_type in slot.types},
            versions={node_type: recipes.version(slot, node_type) for node_type in slot.types},
            alike=self._alike(slot, node.type) if node else (),
            memory=self._gpu_memory(slot),
            wanted_by=self._wanted_by(slot),
            has_owner=bool(node and node.id in self._context.launches.owners),
        )

    def _alike(self, slot: Slot, node_type: str) -> tuple[str, ...]:
        """A node counts against its own type's `max_workers`, so none may have a lower one."""
        plan = self._context.plan
        if node_type not in plan.types:
            return ()
        alike = tuple(self._context.recipes.alike(slot, node_type))
        lowest_limit = min((plan.written_limits.get(other, 0) for other in alike), default=0)
        return alike if lowest_limit >= plan.ray["max_workers"] else ()

    def _gpu_memory(self, slot: Slot) -> int:
        facts = self._context.plan.facts.get(slot.host)
        gpus = [health.find_gpu(facts.gpus if facts else (), name) for name in slot.gpus]
        return sum(gpu.memory_total or 0 for gpu in gpus if gpu)

    def _wanted_by(self, slot: Slot) -> str:
        holds = self._context.launches.holds
        for gpu in gpu_keys(slot):
            if gpu in holds and holds[gpu].stage_slot != slot.name:
                return holds[gpu].who
        return ""


def _refusal(status: SlotStatus, node_type: str) -> str | None:
    return None if placement.serves(status, node_type) else placement.refusal(status, node_type)

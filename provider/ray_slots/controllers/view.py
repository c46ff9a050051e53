"""Writes down what the stage controller and the next `ray up` need to know."""

from __future__ import annotations

import json

from ray_slots.controllers.context import Context
from ray_slots.model.nodes import Slot, SlotStatus, SlotSummary
from ray_slots.policy import health, placement
from ray_slots.policy.scheduling.observed import gpu_keys
from ray_slots.protocol import paths
from ray_slots.protocol.codec import encode
from ray_slots.protocol.plan import View


class ViewController:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._written: View | None = None
        self._has_stages = False

    def step(self) -> None:
        context, power = self._context, self._context.fleet.power
        self._has_stages |= bool(context.plan.fleet.stages)  # Removed ones have yet to leave.
        slots = sorted(context.cache.slots(), key=self._preference) if self._has_stages else []
        cleaned = [h for h in sorted(context.cleaned) if h not in power or power[h].vm.is_off]
        summaries = tuple(self._summary(slot, status) for slot, status in slots)
        view = View(summaries, tuple(cleaned), context.plan.edition)
        if view != self._written:
            context.write(paths.VIEW_FILE, json.dumps(encode(view)))
            self._written = view

    def _preference(self, pair: tuple[Slot, SlotStatus]) -> placement.Preference:
        hosts = self._context.fleet.spec.hosts
        host = hosts.get(pair[0].host)
        place = list(hosts).index(host.name) if host else len(hosts)
        return placement.preference(*pair, "", place, bool(host and host.vm))

    def _alike(self, slot: Slot, node_type: str | None) -> tuple[str, ...]:
        """A node counts against its own type's `max_workers`, so none may have a lower one."""
        plan = self._context.plan
        if node_type not in plan.types:
            return ()
        alike = self._context.recipes.alike(slot, node_type)
        limits = [plan.written_limits.get(each, 0) for each in alike]
        return tuple(alike) if min(limits, default=0) >= plan.ray["max_workers"] else ()

    def _memory(self, slot: Slot) -> int:
        facts = self._context.plan.facts.get(slot.host)
        gpus = (health.find_gpu(facts.gpus if facts else (), each) for each in slot.gpus)
        return sum((gpu and gpu.memory_total) or 0 for gpu in gpus)

    def _summary(self, slot: Slot, status: SlotStatus) -> SlotSummary:
        refusals = {
            each: None if placement.serves(status, each) else placement.refusal(status, each)
            for each in slot.types
        }
        versions = {each: self._context.recipes.version(slot, each) for each in slot.types}
        node_id, node_type = (status.node.id, status.node.type) if status.node else (None, None)
        holds = filter(None, map(self._context.holds.get, gpu_keys(slot)))
        wanted_by = next((each.who for each in holds if each.stage_slot != slot.name), "")
        return SlotSummary(
            *(slot.name, slot.types, status.state, node_id, node_type, refusals, versions),
            *(self._alike(slot, node_type), self._memory(slot), wanted_by),
        )

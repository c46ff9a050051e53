"""What a round's outcome looks like from outside: who waits and why, and each host's notice."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from ray_slots.model.demand import Activity, DemandKind, Wait
from ray_slots.model.sharing import GpuNote, Notice, Use
from ray_slots.policy.scheduling import fitting, reasons
from ray_slots.policy.scheduling.choosing import STAGES, Chooser
from ray_slots.policy.scheduling.observed import Decision, Observation, SchedulerMemory
from ray_slots.policy.scheduling.tenants import Tenant
from ray_slots.policy.scheduling.waiters import Waiter


class Report:
    def __init__(
        self,
        observed: Observation,
        on: Mapping[str, Tenant],
        chooser: Chooser,
        memory: SchedulerMemory,
    ) -> None:
        self._observed, self._offers = observed, observed.offers
        self._on, self._chooser, self._memory = on, chooser, memory

    def fill_in(self, decision: Decision, every: Sequence[Waiter]) -> None:
        observed = self._observed
        totals = [each.total for each in observed.ray.nodes.values()]
        short = []
        for waiter in sorted(every, key=lambda each: each.times.since):
            never = reasons.hopeless(waiter, self._offers, totals) if waiter.lacking else None
            if not never and (waiter.lacking or waiter.unplaced):
                short.append(waiter)
            if wait := self._wait(waiter, never):
                decision.waits.append((waiter.request, wait))
        decision.wanted = self._wanted(short)
        since = min((each.times.since for each in short if each.gpus), default=None)
        for host, snapshot in observed.shared.items():
            refs = self._offers.gpus[host]
            others = (each for each in snapshot.notices if each.party != observed.party)
            has_claims = any(f"{host}/{ref}" in self._memory.claims for ref in refs)
            if decision.wanted or has_claims or any(each.wanted for each in others):
                decision.notices[host] = Notice(
                    *(observed.party, observed.share, len(decision.wanted)),
                    0 if since is None else int(since + observed.wall_offset),
                    tuple(self._note(host, ref) for ref in refs),
                )

    def _wait(self, waiter: Waiter, never: str | None) -> Wait | None:
        request = waiter.request
        is_met = request.kind is DemandKind.RESERVE and not (waiter.lacking or waiter.unplaced)
        if request.kind in STAGES or is_met:
            return None  # A stage has a line of its own.
        why = never or waiter.why
        if not never and waiter.lacking and not waiter.unplaced:
            why = reasons.blocked(waiter, self._offers, self._chooser)
        resources = dict(fitting.merged(request.bundles).resources)
        since = round(waiter.times.since + self._observed.wall_offset, 1)
        return Wait(request.kind.value, request.count, resources, since, why, not never)

    def _wanted(self, short: Sequence[Waiter]) -> list[tuple[str, str]]:
        """No more than it could use at once, however long its queue of tasks."""
        wanted: dict[str, str] = {}
        for waiter in short:
            by_host = self._offers.fitting(waiter.layouts[-1].parts[0])
            count = len(wanted) + math.ceil(waiter.gpus * (waiter.lacking + waiter.unplaced))
            for slot, node_type in (each for found in by_host.values() for each in found):
                if len(wanted) >= count:
                    break
                keys = self._offers.keys[slot.name] if slot.gpus else ()
                for gpu in [each for each in keys if each not in wanted][: count - len(wanted)]:
                    wanted[gpu] = node_type
        return list(wanted.items())

    def _note(self, host: str, ref: str) -> GpuNote:
        gpu, offset, draft = f"{host}/{ref}", self._observed.wall_offset, self._chooser.draft
        note, node = GpuNote(ref, claimed_ms=self._memory.claims.get(gpu, 0)), self._on.get(gpu)
        if not (node and node.slot):
            return note
        use = Use.ENDING if node.activity is Activity.ENDING else node.use
        is_staying = node.use is not Use.GOING and node.id not in draft.leaving
        if node.kept_by or (is_staying and self._chooser.is_minimum(node)):
            use = Use.KEPT
        elif use is Use.IDLE and node.id in draft.needed:
            use = Use.SPARE if node.id in draft.reserved else Use.BUSY
        # These are rounded, so that the note stays the same from one round to the next.
        is_idle, is_up = use in (Use.IDLE, Use.SPARE), node.id in self._memory.up_at
        used_at = int(node.used_at + offset) // 5 * 5 if is_idle else 0
        up_at = int(node.up_at + offset) if is_up else 0
        return replace(note, use=use, width=node.width, up_at=up_at, used_at=used_at)

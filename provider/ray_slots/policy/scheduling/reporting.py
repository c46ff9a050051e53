"""What a round's outcome looks like from outside: who waits and why, and each host's notice."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

from ray_slots.model.demand import DemandKind, Wait
from ray_slots.model.nodes import Snapshot, gpu_key
from ray_slots.model.sharing import GpuNote, Notice, Use
from ray_slots.policy.scheduling import fitting, reasons
from ray_slots.policy.scheduling.choosing import Chooser
from ray_slots.policy.scheduling.decision import Decision
from ray_slots.policy.scheduling.observation import Observation, SchedulerMemory
from ray_slots.policy.scheduling.tenants import OwnNode, Tenant
from ray_slots.policy.scheduling.waiters import Waiter

_LAST_EXIT_S = 10.0  # For the process of a task that has ended to leave its GPU.
_IDLE_STEP_S = 5  # Times in a note are rounded, so that it stays the same from round to round.


def _lastingly_tied(observed: Observation, memory: SchedulerMemory, now: float) -> set[str]:
    """The GPUs that no other cluster can have, because a node of ours is still near them."""
    tied = (
        gpu_key(host, holding.gpu)
        for host, snapshot in observed.shared_hosts.items()
        for holding in snapshot.holdings
        if holding.is_ours and holding.is_tied
    )
    memory.tied_since = {gpu: memory.tied_since.get(gpu, now) for gpu in tied}
    return {gpu for gpu, since in memory.tied_since.items() if now > since + _LAST_EXIT_S}


class Report:
    def __init__(
        self,
        observed: Observation,
        tenants: Mapping[str, Tenant],
        chooser: Chooser,
        memory: SchedulerMemory,
        now: float,
    ) -> None:
        """`tenants` are by GPU."""
        self._observed = observed
        self._offers = observed.offers
        self._tenants = tenants
        self._chooser = chooser
        self._memory = memory
        self._kept_gpus = _lastingly_tied(observed, memory, now)

    def fill_in(self, decision: Decision, waiters: Sequence[Waiter]) -> None:
        observed = self._observed
        running = [node.total for node in observed.ray.nodes.values()]
        short_of_gpus = []
        for waiter in sorted(waiters, key=lambda waiter: waiter.history.since):
            why_never = reasons.hopeless(waiter, self._offers, running) if waiter.lacking else None
            is_short = bool(waiter.lacking or waiter.delayed)
            if is_short and not why_never:
                short_of_gpus.append(waiter)
            is_met_reservation = waiter.kind is DemandKind.RESERVE and not is_short
            is_admitted = waiter.has_its_slot or (waiter.kind is DemandKind.JOBS and not is_short)
            # A stage has a line of its own.
            if not (waiter.is_for_a_stage or is_admitted or is_met_reservation):
                decision.waits[waiter.demand.key] = self._wait(waiter, why_never)
        decision.wanted_gpus = self._wanted_gpus(short_of_gpus)

        since = min((waiter.history.since for waiter in short_of_gpus if waiter.gpus), default=None)
        for host, snapshot in observed.shared_hosts.items():
            if decision.wanted_gpus or self._is_contested(host, snapshot):
                gpus = self._offers.gpus_by_host.get(host, ())
                decision.notices[host] = Notice(
                    party=observed.party,
                    share=observed.share,
                    wanted=len(decision.wanted_gpus),
                    waiting_since=0 if since is None else int(since + observed.wall_offset),
                    gpus=tuple(self._note(host, gpu) for gpu in gpus),
                )

    def _wait(self, waiter: Waiter, why_never: str | None) -> Wait:
        if why_never:
            why = why_never
        elif waiter.lacking and not (waiter.delayed or waiter.kind is DemandKind.JOBS):
            why = reasons.blocked(waiter, self._offers, self._chooser)
        else:
            why = waiter.why
        return Wait(
            kind=waiter.kind.value,
            count=waiter.demand.count,
            resources=fitting.total(waiter.demand.bundles),
            since=round(waiter.history.since + self._observed.wall_offset, 1),
            why=why,
            can_be_served=not why_never,
        )

    def _wanted_gpus(self, waiters: Sequence[Waiter]) -> dict[str, str]:
        """No more than the cluster could use at once, however long its queue of tasks."""
        wanted: dict[str, str] = {}
        for waiter in waiters:
            count = math.ceil(waiter.gpus * (waiter.lacking + waiter.delayed))
            for offer in self._offers.fitting(waiter.layouts[-1].parts[0]):
                if not count:
                    break
                gpus = self._offers.gpu_keys[offer.slot.name] if offer.width else ()
                new = [gpu for gpu in gpus if gpu not in wanted][:count]
                wanted.update(dict.fromkeys(new, offer.type))
                count -= len(new)
        return wanted

    def _is_contested(self, host: str, snapshot: Snapshot) -> bool:
        """Whether we have a claim there, or another cluster waits."""
        gpus = self._offers.gpus_by_host.get(host, ())
        if any(gpu_key(host, gpu) in self._memory.claims for gpu in gpus):
            return True
        party = self._observed.party
        return any(notice.wanted for notice in snapshot.notices if notice.party != party)

    def _note(self, host: str, gpu: str) -> GpuNote:
        key = gpu_key(host, gpu)
        claimed_ms = self._memory.claims.get(key, 0)
        node = self._tenants.get(key)
        if not isinstance(node, OwnNode):
            is_kept = key in self._kept_gpus
            return GpuNote(gpu, Use.KEPT if is_kept else Use.NONE, claimed_ms=claimed_ms)
        use = Use.KEPT if key in self._kept_gpus else self._use(node)
        up_at = int(node.up_at + self._observed.wall_offset)
        used_at = int(node.used_at + self._observed.wall_offset) // _IDLE_STEP_S * _IDLE_STEP_S
        return GpuNote(
            gpu=gpu,
            use=use,
            width=node.width,
            up_at=up_at if node.node_id in self._memory.up_at else 0,
            used_at=used_at if use in (Use.IDLE, Use.SPARE) else 0,
            claimed_ms=claimed_ms,
        )

    def _use(self, node: OwnNode) -> Use:
        """As other clusters are to see it."""
        draft = self._chooser.draft
        if node.kept_by or (draft.is_staying(node) and draft.is_minimum(node)):
            return Use.KEPT
        if node.is_vacating:
            return Use.ENDING
        if node.use is Use.IDLE and node.node_id in draft.needed_for_gpus:
            return Use.SPARE if node.node_id in draft.only_reserved else Use.BUSY
        return node.use

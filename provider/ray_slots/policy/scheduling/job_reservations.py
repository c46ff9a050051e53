"""The GPUs that a job is waiting for. Only later jobs are kept off them, and no other work."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from ray_slots.model.demand import Bundle
from ray_slots.model.jobs import JobNeeds, QueuedJob
from ray_slots.model.nodes import gpu_key
from ray_slots.policy.scheduling.decision import GpuHold
from ray_slots.policy.scheduling.observation import Observation
from ray_slots.policy.scheduling.offers import SlotOffer
from ray_slots.policy.scheduling.serving import Server
from ray_slots.policy.scheduling.tenants import OwnNode


class _FreeAt(NamedTuple):
    """When a GPU's work will have ended. Lower is sooner."""

    is_unknown: bool
    at: float
    is_full: bool  # Its node has no GPU to spare.


class _Reservation(NamedTuple):
    job: str
    starts_at: _FreeAt


class Reservations:
    def __init__(self, observed: Observation, server: Server, now: float) -> None:
        self._observed = observed
        self._chooser = server.chooser
        self._now = now
        admitted = (observed.jobs or JobNeeds()).admitted
        self._ends_by = {job.number: job.ends_by for job in admitted}
        self._by_gpu: dict[str, _Reservation] = {}
        self._without_room: set[Bundle] = set()

    def make(self, job: QueuedJob, size: Bundle) -> None:
        """Of the GPUs on which it could start soonest, or else of which most are free."""
        if size in self._without_room:
            return
        options = filter(None, map(self._soonest, self._observed.offers.fitting(size)))
        gpus = min(options, key=self._latest_first, default=[])
        if not gpus:
            self._without_room.add(size)
        for gpu in gpus:
            self._by_gpu[gpu] = _Reservation(job.id, self._latest_first(gpus)[0])

    def _latest_first(self, gpus: list[str]) -> tuple[_FreeAt, ...]:
        """With as many GPUs as any other choice, fewer of them busy is lower."""
        return tuple(sorted(map(self._free_at, gpus), reverse=True))

    def _soonest(self, offer: SlotOffer) -> list[str]:
        slot, statuses = offer.slot, self._observed.slot_map.statuses
        if not statuses[slot.name].usable:
            return []
        if not slot.takes_any:
            return list(offer.gpu_keys) if self._by_gpu.keys().isdisjoint(offer.gpu_keys) else []
        joined = zip(slot.gpus, self._observed.slot_map.joined_by(slot), strict=True)
        usable = [gpu_key(slot.host, gpu) for gpu, status in joined if status.usable]
        gpus = sorted((gpu for gpu in usable if gpu not in self._by_gpu), key=self._free_at)
        return gpus[: offer.width] if len(gpus) >= offer.width else []

    def _free_at(self, gpu: str) -> _FreeAt:
        draft = self._chooser.draft
        (tenant,) = self._chooser.tenants_on([gpu]) or (None,)
        node = tenant if isinstance(tenant, OwnNode) else None
        room = draft.unused.get(node.node_id) if node else None
        unused = room.resources.get("GPU", 0) if room else 0
        # A node counts as busy for a moment after its work, when Ray would fill it already.
        is_empty = node is not None and unused >= node.total.resources.get("GPU", 1)
        if gpu in draft.holds:
            return _FreeAt(is_unknown=True, at=self._now, is_full=True)
        if tenant is None or is_empty or draft.is_idle(tenant):
            return _FreeAt(is_unknown=False, at=self._now, is_full=False)
        jobs = node.jobs if node else ()
        ends = [end for number in jobs if (end := self._ends_by.get(number)) is not None]
        is_known = bool(jobs) and len(ends) == len(jobs)
        return _FreeAt(not is_known, max(ends) if is_known else self._now, is_full=unused < 1)

    @contextlib.contextmanager
    def against(self, job: QueuedJob) -> Iterator[None]:
        """Meanwhile, the GPUs that it must leave to earlier jobs are held."""
        holds = self._chooser.draft.holds
        kept = {
            gpu: GpuHold(f"job {reservation.job}, which came first")
            for gpu, reservation in self._by_gpu.items()
            if gpu not in holds and not self._is_done_by(job, reservation.starts_at)
        }
        holds.update(kept)
        if kept:
            self._chooser.forget()
        yield
        for gpu in kept:
            del holds[gpu]
        if kept:
            self._chooser.forget()

    def _is_done_by(self, job: QueuedJob, start: _FreeAt) -> bool:
        if job.longest_s is None or start.is_unknown:
            return False
        return self._now + job.longest_s <= start.at

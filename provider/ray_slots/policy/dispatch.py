"""One stage's requests at the front door: giving each an instance, or holding it until it can."""

from __future__ import annotations

import collections
from collections.abc import Hashable
from typing import NamedTuple

from ray_slots.model.door import Backend, DoorStage, LaneCounts

MOST_HELD, MOST_JOBS = 1000, 100_000
POLLED_S = 30.0  # An instance is busy for this long after one of its jobs was named.
_SHUNNED_S = 0.5  # After an instance has refused a connection.


class Unavailable(Exception):
    """Why a request gets no instance."""


class _Held(NamedTuple):
    job: str
    since: float


class Lane:
    def __init__(self, stage: DoorStage) -> None:
        self.stage = stage
        self.held: dict[Hashable, _Held] = {}  # In the order of their arrival.
        self.in_flight: dict[str, int] = {}
        self.requests = self._peak = self._turn = 0
        self._jobs: collections.OrderedDict[str, str] = collections.OrderedDict()
        self._polled_until: dict[str, float] = {}
        self._shunned_until: dict[str, float] = {}
        self._used: set[str] = set()
        self._served_at = 0.0

    @property
    def is_open(self) -> bool:
        return any(backend.is_open for backend in self.stage.backends)

    def note_job(self, job: str, backend: Backend, now: float) -> None:
        self._jobs[job] = backend.id
        self._jobs.move_to_end(job)
        self._polled_until[backend.id] = now + POLLED_S
        if len(self._jobs) > MOST_JOBS:
            self._jobs.popitem(last=False)

    def has_job(self, job: str) -> bool:
        return job in self._jobs

    def _is_busy(self, backend_id: str, now: float) -> bool:
        return backend_id in self.in_flight or self._polled_until.get(backend_id, 0) > now

    def _choose(self, job: str, now: float) -> Backend | None:
        """The job's own, or else the least busy. Those that are equally busy take turns."""
        owner = self._owner(job, now)
        if owner:
            candidates = [owner]
            limits = [self.stage.max_requests]
        else:
            candidates = [backend for backend in self.stage.backends if backend.is_open]
            limits = [self.stage.max_requests, self.stage.queue_above]
        choices = [backend for backend in candidates if self._takes_one(backend, limits, now)]
        if not choices:
            return None
        self._turn += 1
        first = self._turn % len(choices)
        best = min(choices[first:] + choices[:first], key=self._load)
        self.in_flight[best.id] = self._load(best) + 1
        self._used.add(best.id)
        if owner:
            self.note_job(job, owner, now)
        return best

    def _owner(self, job: str, now: float) -> Backend | None:
        """One that is closed and has been reported idle may be stopped at any moment."""
        owner_id = self._jobs.get(job)
        for backend in self.stage.backends if owner_id else ():
            if backend.id == owner_id and (backend.is_open or self._is_busy(backend.id, now)):
                return backend
        return None

    def _load(self, backend: Backend) -> int:
        return self.in_flight.get(backend.id, 0)

    def _takes_one(self, backend: Backend, limits: list[int], now: float) -> bool:
        """A limit of 0 is none."""
        is_shunned = now < self._shunned_until.get(backend.id, 0)
        return not is_shunned and all(self._load(backend) < limit for limit in limits if limit)

    def arrive(self, ticket: Hashable, job: str, since: float, now: float) -> Backend | None:
        """None if it is held, until `advance` gives its ticket or it is withdrawn."""
        backend = self._choose(job, now) if job or not self.held else None
        if not backend:
            if len(self.held) >= MOST_HELD:
                raise Unavailable(f"{MOST_HELD} requests are already waiting for an instance")
            if refusal := self._refusal(since, now):
                raise Unavailable(refusal)
            self.held[ticket] = _Held(job, since)
        self.requests += 1
        self._peak = max(self._peak, self.requests)
        return backend

    def withdraw(self, ticket: Hashable) -> None:
        if self.held.pop(ticket, None):
            self.requests -= 1

    def release(self, backend: Backend, now: float, was_refused: bool = False) -> None:
        self.requests -= 1
        self.in_flight[backend.id] -= 1
        if not self.in_flight[backend.id]:
            del self.in_flight[backend.id]
        if was_refused:
            self._shunned_until[backend.id] = now + _SHUNNED_S
        else:
            self._served_at = now

    def _refusal(self, since: float, now: float) -> str:
        """A request waits for as long as those before it are being served."""
        if self.in_flight:
            return ""
        if self.stage.refusal or now < max(since, self._served_at) + self.stage.hold_s:
            return self.stage.refusal
        why = self.stage.why_waiting or "its instances take no connection"
        return f"no instance was ready within start_timeout_s: {why}"

    def advance(self, now: float) -> list[tuple[Hashable, Backend | Unavailable]]:
        """The held requests whose wait is over."""
        outcomes: list[tuple[Hashable, Backend | Unavailable]] = []
        for ticket, (job, since) in self.held.items():
            if backend := self._choose(job, now):
                outcomes.append((ticket, backend))
            elif refusal := self._refusal(since, now):
                outcomes.append((ticket, Unavailable(refusal)))
                self.requests -= 1
            elif self.in_flight and not self.stage.job_id:
                break
        for ticket, _ in outcomes:
            del self.held[ticket]
        return outcomes

    def take_counts(self, now: float) -> LaneCounts:
        self._polled_until = {key: at for key, at in self._polled_until.items() if at > now}
        self._shunned_until = {key: at for key, at in self._shunned_until.items() if at > now}
        busy = {**dict.fromkeys(self._polled_until, 0), **self.in_flight}
        counts = LaneCounts(
            held=len(self.held),
            requests=self.requests,
            peak=self._peak,
            busy=busy,
            used=tuple(sorted(self._used)),
        )
        self._used = set()
        self._peak = self.requests
        return counts

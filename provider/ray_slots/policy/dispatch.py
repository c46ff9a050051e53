"""One stage's requests at the front door: giving each an instance, or holding it until it can."""

from __future__ import annotations

import collections
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import NamedTuple

from ray_slots.model.door import Backend, DoorStage, LaneCounts
from ray_slots.model.measures import Tally
from ray_slots.policy import concurrency
from ray_slots.policy.instances import LONGEST_REQUEST_S
from ray_slots.policy.pins import Pin, Pins

MOST_HELD = 1000
_SHUNNED_S = 0.5  # After an instance has refused a connection.


class Unavailable(Exception):
    """Why a request gets no instance."""


class Names(NamedTuple):
    """By which a request belongs with earlier ones."""

    known: tuple[str, ...] = ()  # It goes where the first of these is pinned.
    own: tuple[str, ...] = ()  # These are then pinned to its instance.
    is_step: bool = False  # Of a run, which has been counted as it began.


@dataclass(eq=False)
class Grant:
    """One request's place on an instance."""

    backend: Backend
    sent_at: float
    job: str = ""  # That it asks about.
    is_metered: bool = False
    was_first: bool = False  # Its instance had no other request.
    is_quiet: bool = False  # It is a connection that has long carried nothing.


class Lane:
    def __init__(
        self, stage: DoorStage, on_pin: Callable[[str, Pin], None] = lambda name, pin: None
    ) -> None:
        self.stage = stage
        self.held: dict[Hashable, Names] = {}  # In the order of their arrival.
        self.in_flight: collections.Counter[str] = collections.Counter()  # By instance.
        self.pins = Pins()
        self.requests = 0
        self._on_pin = on_pin
        self._peak = self._turn = 0
        self._quiet: collections.Counter[str] = collections.Counter()
        self._quiet_at: dict[Grant, float] = {}  # Of the connections that stay open.
        self._shunned_until: dict[str, float] = {}
        self._meters: dict[str, concurrency.Meter] = {}
        # Since the last report:
        self._used: set[str] = set()
        self._conversing: set[str] = set()
        self._tallies: dict[str, Tally] = {}
        self._firsts = Tally()
        self._arrived = 0

    @property
    def is_open(self) -> bool:
        return any(backend.is_open for backend in self.stage.backends)

    # Jobs and conversations.

    def note_conversation(self, name: str, backend: Backend) -> None:
        self._conversing.add(backend.id)
        self._pin(name, Pin(backend.slot, backend.id))

    def note_job(self, name: str, backend: Backend, is_finished: bool, now: float) -> None:
        busy_s = self.stage.quiet_s if is_finished else LONGEST_REQUEST_S
        self._pin(name, Pin(backend.slot, backend.id, busy_until=now + busy_s))

    def _pin(self, name: str, pin: Pin) -> None:
        is_news = self.pins.by_name.get(name) != pin
        self.pins.put(name, pin)
        if is_news:
            self._on_pin(name, pin)

    def _owner(self, pin: Pin, now: float) -> Backend | None:
        """One that is leaving answers for its jobs, until it has been reported idle."""
        for backend in self.stage.backends:
            is_own_job = pin.busy_until and backend.id == pin.instance
            if backend.slot == pin.slot and backend.is_open:
                return backend
            if is_own_job and backend.id in (*self.in_flight, *self.pins.busy_instances(now)):
                return backend
        return None

    # Choosing an instance.

    def _choose(self, names: Names, now: float) -> Grant | None:
        """Its own, or else the least busy. Those that are equally busy take turns."""
        name = self.pins.first_known(names.known)
        pin = self.pins.by_name.get(name)
        owner = pin and self._owner(pin, now)
        candidates = [owner] if owner else self._below_the_limit()
        choices = [backend for backend in candidates if self._takes_one(backend, now)]
        if not choices:
            return None
        self._turn += 1
        first = self._turn % len(choices)
        best = min(choices[first:] + choices[:first], key=lambda other: self.in_flight[other.id])
        for own in names.own:
            self.note_conversation(own, best)
        if pin and owner and not pin.busy_until:
            self._conversing.add(best.id)
        return self._grant(best, name if pin and pin.busy_until else "", now)

    def _below_the_limit(self) -> list[Backend]:
        limit = self.stage.queue_above
        opened = (backend for backend in self.stage.backends if backend.is_open)
        return [backend for backend in opened if not limit or self.in_flight[backend.id] < limit]

    def _takes_one(self, backend: Backend, now: float) -> bool:
        most = self.stage.max_requests
        has_room = not most or self.in_flight[backend.id] + self._quiet[backend.id] < most
        return has_room and now >= self._shunned_until.get(backend.id, 0)

    def _grant(self, backend: Backend, job: str, now: float) -> Grant:
        grant = Grant(backend, sent_at=now, job=job, is_metered=not job)
        self.in_flight[backend.id] += 1
        self._used.add(backend.id)
        if grant.is_metered:
            meter = self._meters.setdefault(backend.id, concurrency.Meter(now))
            grant.was_first = not meter.in_flight
            meter.begin()
        return grant

    # A request's life.

    def expect(self) -> None:
        """A run has begun. Counting it at each step at once shows their loads in proportion."""
        self._arrived += 1

    def arrive(self, ticket: Hashable, names: Names, now: float) -> Grant | None:
        """None if it is held, until `advance` gives its ticket or it is withdrawn."""
        may_pass = not self.held or self.pins.first_known(names.known)
        grant = self._choose(names, now) if may_pass else None
        if not grant:
            if len(self.held) >= MOST_HELD:
                raise Unavailable(f"{MOST_HELD} requests are already waiting for an instance")
            if self._is_refusing:
                raise Unavailable(self.stage.refusal)
            self.held[ticket] = names
        self._arrived += not (names.is_step or (grant and grant.job))
        self.requests += 1
        self._peak = max(self._peak, self.requests)
        return grant

    @property
    def _is_refusing(self) -> bool:
        return bool(self.stage.refusal) and not self.in_flight

    def withdraw(self, ticket: Hashable) -> None:
        if self.held.pop(ticket, None) is not None:
            self.requests -= 1

    def advance(self, now: float) -> list[tuple[Hashable, Grant | Unavailable]]:
        """The held requests whose wait is over."""
        outcomes: list[tuple[Hashable, Grant | Unavailable]] = []
        is_full = False
        for ticket, names in self.held.items():
            may_pass = not is_full or self.pins.first_known(names.known)
            if may_pass and (grant := self._choose(names, now)):
                outcomes.append((ticket, grant))
            elif self._is_refusing:
                outcomes.append((ticket, Unavailable(self.stage.refusal)))
                self.requests -= 1
            elif not self.pins.by_name:
                break
            else:
                is_full |= not self.pins.first_known(names.known)
        for ticket, _ in outcomes:
            del self.held[ticket]
        return outcomes

    def stays_open(self, grant: Grant, busy_s: float, now: float) -> None:
        """It is a connection, such as a WebSocket, that counts as a request for that much more."""
        self._stop_metering(grant, now, is_answered=False)
        self._set_quiet(grant, False)
        self._quiet_at[grant] = now + busy_s

    def _set_quiet(self, grant: Grant, is_quiet: bool) -> None:
        change = is_quiet - grant.is_quiet
        grant.is_quiet = is_quiet
        _count(self._quiet, grant.backend.id, change)
        _count(self.in_flight, grant.backend.id, -change)
        self.requests -= change

    def release(self, grant: Grant, now: float, is_answered: bool) -> None:
        self._stop_metering(grant, now, is_answered)
        if grant.is_quiet:
            self._set_quiet(grant, False)
        self._quiet_at.pop(grant, None)
        self.requests -= 1
        _count(self.in_flight, grant.backend.id, -1)

    def shun(self, backend: Backend, now: float) -> None:
        self._shunned_until[backend.id] = now + _SHUNNED_S

    def _stop_metering(self, grant: Grant, now: float, is_answered: bool) -> None:
        if not grant.is_metered:
            return
        grant.is_metered = False
        meter = self._meters[grant.backend.id]
        if is_answered and grant.was_first:
            self._firsts = self._firsts.plus(concurrency.first(now - grant.sent_at, meter.peak))
        if tally := meter.end(grant.sent_at, now, is_answered):
            level = concurrency.level(tally)
            self._tallies[level] = tally.plus(self._tallies.get(level, Tally()))
        if not meter.in_flight:
            del self._meters[grant.backend.id]

    @property
    def has_measured(self) -> bool:
        """Since the last report."""
        return bool(self._tallies)

    def take_counts(self, now: float) -> LaneCounts:
        self._shunned_until = {key: at for key, at in self._shunned_until.items() if at > now}
        for grant in [grant for grant, at in self._quiet_at.items() if at <= now]:
            del self._quiet_at[grant]
            self._set_quiet(grant, True)
        counts = LaneCounts(
            held=len(self.held),
            requests=self.requests,
            peak=self._peak,
            busy={**dict.fromkeys(self.pins.busy_instances(now), 0), **self.in_flight},
            used=tuple(sorted(self._used)),
            conversing=tuple(sorted(self._conversing | self._quiet.keys())),
            tallies=self._tallies,
            firsts=self._firsts,
            arrived=self._arrived,
        )
        self._used, self._conversing = set(), set()
        self._tallies, self._firsts, self._arrived = {}, Tally(), 0
        self._peak = self.requests
        return counts


def _count(counts: collections.Counter[str], key: str, change: int) -> None:
    counts[key] += change
    if not counts[key]:
        del counts[key]

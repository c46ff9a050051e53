"""Which instance has a job or a conversation, and which instances their jobs keep busy."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from typing import NamedTuple

MOST_PINS = 100_000


class Pin(NamedTuple):
    slot: str  # A stage has one instance there. One that has slept comes back under a new id.
    instance: str
    busy_until: float = 0  # A conversation keeps no instance busy.


class Pins:
    """One stage's, by the name that a client uses."""

    def __init__(self) -> None:
        self.by_name: collections.OrderedDict[str, Pin] = collections.OrderedDict()
        self._jobs: dict[str, collections.OrderedDict[str, float]] = {}  # By instance.

    def put(self, name: str, pin: Pin) -> None:
        self._forget(name)
        self.by_name[name] = pin
        if pin.busy_until:
            self._jobs.setdefault(pin.instance, collections.OrderedDict())[name] = pin.busy_until
        if len(self.by_name) > MOST_PINS:
            self._forget(next(iter(self.by_name)))

    def _forget(self, name: str) -> None:
        pin = self.by_name.pop(name, None)
        if pin and pin.instance in self._jobs:
            self._jobs[pin.instance].pop(name, None)

    def first_known(self, names: Iterable[str]) -> str:
        return next((name for name in names if name in self.by_name), "")

    def busy_instances(self, now: float) -> list[str]:
        for instance, jobs in list(self._jobs.items()):
            while jobs and next(iter(jobs.values())) <= now:
                jobs.popitem(last=False)
            if not jobs:
                del self._jobs[instance]
        return list(self._jobs)

"""The stages' jobs and conversations, written down for the next door. Each line is one pin."""

from __future__ import annotations

import collections
import contextlib
import json

from ray_slots.policy.pins import Pin, Pins
from ray_slots.system import log, store

_LEAST_LINES = 1000  # Before it is worth writing anew.


def _line(stage: str, name: str, pin: Pin) -> bytes:
    return json.dumps([stage, name, *pin]).encode() + b"\n"


class PinJournal:
    def __init__(self, path: str) -> None:
        self.pins: dict[str, Pins] = collections.defaultdict(Pins)  # By stage.
        self._path = path
        self._lines_left = 0  # So that a line which was cut short is not added to.
        for line in store.text(path).splitlines():
            with contextlib.suppress(ValueError, TypeError):  # The last door died writing it.
                stage, name, *pin = json.loads(line)
                self.pins[stage].put(name, Pin(*pin))

    def add(self, stage: str, name: str, pin: Pin) -> None:
        """It is in `pins` already."""
        with log.failure("write down a job or a conversation", OSError):
            if self._lines_left:
                self._lines_left -= 1
                store.append(self._path, _line(stage, name, pin))
            else:
                self._write_anew()

    def _write_anew(self) -> None:
        lines = [
            _line(stage, name, pin)
            for stage, pins in self.pins.items()
            for name, pin in pins.by_name.items()
        ]
        self._lines_left = max(_LEAST_LINES, len(lines))
        store.write_private(self._path, b"".join(lines))

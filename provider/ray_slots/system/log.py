"""A host's own log, for whatever goes wrong outside a node's commands. It never raises."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from ray_slots.system import store
from ray_slots.system.runtime import REAL, Runtime

LOG_BYTES = 1024 * 1024
_REPEAT_S = 60


class Log:
    def __init__(self, path: str = os.devnull, author: str = "") -> None:
        self.path = path
        self.author = author
        self._said: dict[str, float] = {}

    def note(self, text: str) -> None:
        """What is tried again every second is written once a minute."""
        now = time.monotonic()
        recent = {said: at for said, at in self._said.copy().items() if now - at < _REPEAT_S}
        self._said = {text: now, **recent}
        if text not in recent:
            store.trim(self.path, LOG_BYTES)
            line = f"{time.strftime('%F %T')} {self.author}: {text.rstrip()}\n"
            store.append(self.path, line.encode(errors="replace"))


_log = Log()


def begin(host_directory: str, author: str) -> None:
    """From here on, this process writes to that host's log."""
    _log.path, _log.author = os.path.join(host_directory, "log"), author
    REAL.on_crash = crash


def end() -> None:
    """For a fork that goes on to run a user's program."""
    _log.path, REAL.on_crash = os.devnull, Runtime().on_crash


def note(text: str) -> None:
    _log.note(text)


def crash(what: str, error: Any = None) -> None:
    """Note an exception with its traceback: by default, the one that is being handled."""
    import traceback  # Each node has two small processes that seldom need it.

    note(f"{what} failed:\n{''.join(traceback.format_exception(*error or sys.exc_info()))}")


@contextlib.contextmanager
def failure(what: str, *kinds: type[Exception]) -> Iterator[None]:
    """Go on after an error of these kinds, but note it."""
    try:
        yield
    except kinds as error:
        note(f"cannot {what}: {error}")

"""The autoscaler's sleep between ticks, cut short by work that an idle slot could take.

Ray's interval is in whole seconds, and asking the head for the demand is far cheaper than a tick.
"""

from __future__ import annotations

import collections
import contextlib
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

_POLL_S = 0.1
_Shape = tuple[tuple[str, float], ...]


class Pace:
    def __init__(
        self,
        demands: Iterator[list[dict[str, Any]]],
        has_room: Callable[[Collection[str]], bool],
    ) -> None:
        """`has_room` is asked about the names of the resources that some work wants."""
        self._demands = demands
        self._has_room = has_room
        self._waiting: collections.Counter[_Shape] = collections.Counter()
        self._pause_s = _POLL_S

    def sleep(self, seconds: float) -> None:
        end = time.monotonic() + seconds
        with contextlib.suppress(Exception):  # After any failure, this is a plain sleep.
            while end - time.monotonic() > self._pause_s:
                time.sleep(self._pause_s)
                began = time.thread_time()
                grown = self._grown()
                # The answer grows with the cluster, and asking must stay cheap.
                cost_s = time.thread_time() - began
                self._pause_s = min(max(_POLL_S, 50 * cost_s), 0.9 * seconds)
                if any(self._has_room(dict(shape)) for shape in grown):
                    return
        time.sleep(max(0, end - time.monotonic()))

    def _grown(self) -> Collection[_Shape]:
        """Counts matter too: a burst's first task may be reported before the rest."""
        before, self._waiting = self._waiting, collections.Counter()
        for demand in next(self._demands):
            self._waiting[tuple(demand["resources"].items())] += demand["count"]
        return self._waiting - before

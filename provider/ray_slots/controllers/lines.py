"""The scheduler's ends of its lines to the stage controller and to the queue of jobs."""

from __future__ import annotations

import logging
from collections.abc import Callable
from typing import Protocol, TypeVar

from ray_slots.protocol import control
from ray_slots.protocol.latest import Latest
from ray_slots.system import locks
from ray_slots.system.runtime import REAL

logger = logging.getLogger(__name__)
_RETRY_S = 1.0


class _Needs(Protocol):
    @property
    def basis(self) -> object: ...

    @property
    def is_waiting(self) -> bool: ...


Orders = TypeVar("Orders")
Needs = TypeVar("Needs", bound=_Needs)


class Line(Latest[Orders, Needs]):
    def __init__(self, kind: type[Needs], wake_scheduler: Callable[[], None]) -> None:
        super().__init__(kind, self.hear)
        self.needs: Needs | None = None
        self._wake_scheduler = wake_scheduler

    @property
    def is_waiting(self) -> bool:
        return self.needs is not None and self.needs.is_waiting

    def hear(self, needs: Needs | None) -> None:
        """Needs change often. That can be left to the next round while nothing waits."""
        before, self.needs = self.needs, needs
        is_alike = before and needs and before.basis == needs.basis
        if needs and (not is_alike or needs.is_waiting):
            self._wake_scheduler()

    def serve(self, name: str) -> None:
        """For ever, to one caller at a time."""
        while not (listener := locks.take(name)):
            REAL.sleep(_RETRY_S)  # The last autoscaler is still ending.
        listener.listen()
        while True:
            try:
                with listener.accept()[0] as line:
                    if control.trusted(line):
                        self.talk(line)
            except (OSError, ValueError) as error:
                logger.info("The caller at %s will connect again: %s", name, error)
                REAL.sleep(_RETRY_S)

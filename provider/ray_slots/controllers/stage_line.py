"""The scheduler's end of its line to the stage controller."""

from __future__ import annotations

import logging
from collections.abc import Callable

from ray_slots.model.placing import StageNeeds, StageOrders
from ray_slots.protocol import control
from ray_slots.protocol.latest import Latest
from ray_slots.protocol.stages import scheduler_line
from ray_slots.system import locks
from ray_slots.system.runtime import REAL

logger = logging.getLogger(__name__)
_RETRY_S = 1.0


class StageLine(Latest[StageOrders, StageNeeds]):
    def __init__(self, wake_scheduler: Callable[[], None]) -> None:
        super().__init__(StageNeeds, self.hear)
        self.needs: StageNeeds | None = None
        self._wake_scheduler = wake_scheduler

    def hear(self, needs: StageNeeds | None) -> None:
        """Each request changes the needs. That can wait for the next round if no stage waits."""
        before, self.needs = self.needs, needs
        is_alike = before and needs and before.basis == needs.basis
        if needs and (not is_alike or needs.is_waiting):
            self._wake_scheduler()

    def serve(self, epoch: str) -> None:
        """For ever. There is one stage controller at a time."""
        while not (listener := locks.take(scheduler_line(epoch))):
            REAL.sleep(_RETRY_S)  # The last autoscaler is still ending.
        listener.listen()
        while True:
            try:
                with listener.accept()[0] as line:
                    if control.trusted(line):
                        self.talk(line)
            except (OSError, ValueError) as error:
                logger.info("The stage controller will connect again: %s", error)
                REAL.sleep(_RETRY_S)

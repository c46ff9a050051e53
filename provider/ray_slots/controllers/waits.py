"""Shows what waits, and why: to `status`, in the log, and in metrics."""

from __future__ import annotations

import json
import logging
import math
from collections.abc import Sequence

from ray_slots import metrics
from ray_slots.controllers.context import Context
from ray_slots.model.demand import Demand, Wait
from ray_slots.protocol import paths
from ray_slots.protocol.codec import encode

logger = logging.getLogger(__name__)
_WRITE_S = 0.5
_WORTH_A_LINE_S, _LOG_S = 1.0, 10.0
_LISTED = 200


class Waits:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._written: tuple[list[Wait] | None, float] = None, -math.inf
        self._logged: dict[str, tuple[str, float]] = {}  # By a request's key.

    def show(self, found: Sequence[tuple[Demand, Wait]], gpus: int) -> None:
        runtime, waits = self._context.runtime, [wait for _, wait in found[:_LISTED]]
        now, wall = runtime.now(), runtime.wall_time()
        if waits != self._written[0] and now > self._written[1] + _WRITE_S:
            self._written = waits, now
            self._context.write(paths.WAITING_FILE, json.dumps(encode(waits)))
        metrics.WAITING_GPUS.set(gpus)
        metrics.LONGEST_WAIT.set(max((max(0, wall - each.since) for each in waits), default=0))
        before, self._logged = self._logged, {}
        for request, wait in found[:_LISTED]:
            why, at = self._logged[request.key] = before.get(request.key, ("", -math.inf))
            if wait.why != why and now > at + _LOG_S and wall > wait.since + _WORTH_A_LINE_S:
                logger.info("Waiting: %s: %s", wait.what, wait.why)
                self._logged[request.key] = wait.why, now

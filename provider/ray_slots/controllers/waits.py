"""Shows what waits and why, and what keeps a node: to `status`, in the log, and in metrics."""

from __future__ import annotations

import itertools
import json
import logging
from typing import NamedTuple

from ray_slots import metrics
from ray_slots.controllers.context import Context
from ray_slots.model.demand import Wait
from ray_slots.policy.scheduling.decision import Decision
from ray_slots.protocol import paths
from ray_slots.protocol.codec import encode

logger = logging.getLogger(__name__)
_WRITE_S = 0.5
_WORTH_A_LINE_S = 1.0
_LOG_S = 10.0  # Between two lines about one wait.
_MOST_LISTED = 200


class _Logged(NamedTuple):
    why: str
    at: float


class Waits:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._runtime = context.runtime
        self._written: dict[str, object] = {}  # By file.
        self._write_at = self._runtime.now()
        self._logged: dict[str, _Logged] = {}  # By a demand's key.

    def show(self, decision: Decision, remarks: dict[str, str]) -> None:
        waits = dict(itertools.islice(decision.waits.items(), _MOST_LISTED))
        self._write({paths.WAITING_FILE: list(waits.values()), paths.REMARKS_FILE: remarks})
        self._log(waits)
        wall_time = self._runtime.wall_time()
        metrics.WAITING_GPUS.set(len(decision.wanted_gpus))
        metrics.LONGEST_WAIT.set(max([0, *(wall_time - wait.since for wait in waits.values())]))

    def _write(self, files: dict[str, object]) -> None:
        now = self._runtime.now()
        for name, content in files.items() if now >= self._write_at else ():
            if content != self._written.get(name):
                self._context.write(name, json.dumps(encode(content)))
                self._written[name] = content
                self._write_at = now + _WRITE_S

    def _log(self, waits: dict[str, Wait]) -> None:
        now = self._runtime.now()
        self._logged = {key: logged for key, logged in self._logged.items() if key in waits}
        for key, wait in waits.items():
            last = self._logged.get(key)
            is_news = last is None or (wait.why != last.why and now > last.at + _LOG_S)
            if is_news and self._runtime.wall_time() > wait.since + _WORTH_A_LINE_S:
                logger.info("Waiting: %s: %s", wait.what, wait.why)
                self._logged[key] = _Logged(wait.why, now)

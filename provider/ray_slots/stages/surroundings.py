"""What the stage controller knows of the cluster: from the plan, and from its stages' queues."""

from __future__ import annotations

import os
import time
from collections.abc import Collection

from ray_slots.model.pool import Surroundings
from ray_slots.protocol import paths
from ray_slots.protocol import plan as plans
from ray_slots.stages import signals
from ray_slots.system import envvars
from ray_slots.system.runtime import REAL

_BACKLOG_S = 0.5


class Observer:
    def __init__(self) -> None:
        self._path = os.environ[envvars.PLAN]
        self._read: tuple[int, plans.Plan] | None = None
        self._backlogs: dict[str, float | None] = {}
        self._reading: set[str] = set()

    def path(self, name: str) -> str:
        return self._path.removesuffix(paths.PLAN_FILE) + name

    @property
    def plan(self) -> plans.Plan:
        stamp = os.stat(self._path).st_mtime_ns
        if not self._read or self._read[0] != stamp:
            self._read = stamp, plans.read(self._path)
        return self._read[1]

    def look(self, idle_stages: Collection[str]) -> Surroundings:
        plan = self.plan
        return Surroundings(
            stages=plan.fleet.stages,
            timing=plan.fleet.hosts[plan.fleet.head].settings.timing,
            edition=plan.edition,
            pipelines=plan.fleet.pipelines,
            backlogs={name: self._backlog(name) for name in plan.fleet.stages.keys() & idle_stages},
        )

    def _backlog(self, name: str) -> float | None:
        """It is read in the background, so that a slow source holds up no other stage."""
        stage = self.plan.fleet.stages[name]

        def read() -> None:
            try:
                self._backlogs[name] = signals.queue_depth(stage, os.environ)
                time.sleep(_BACKLOG_S)
            finally:
                self._reading.discard(name)

        if signals.is_shared(stage) and name not in self._reading:
            self._reading.add(name)
            REAL.spawn("reading a queue", read)
        return self._backlogs.get(name) if signals.is_shared(stage) else None

"""The two Ray drivers that the scheduler runs on the head. A simulator has its own."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
import threading

from ray_slots.ray_compat import adaptations, evacuation, placeholders
from ray_slots.system.programs import Program
from ray_slots.system.runtime import REAL

logger = logging.getLogger(__name__)


class Unmovable(Exception):
    """Why a node's objects cannot be moved."""


class Drivers:
    def __init__(self, ray_address: str) -> None:
        self._ray_address = ray_address
        self._maker: subprocess.Popen[str] | None = None
        self._ordering = threading.Lock()

    def _start(self, program: Program, *arguments: str) -> subprocess.Popen[str]:
        return subprocess.Popen(
            [sys.executable, *program.arguments, *arguments],
            env={**os.environ, "RAY_ADDRESS": self._ray_address},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )

    def place(self, ray_id: str, gpus: int) -> None:
        """Order placeholders. Whether they have come shows in the list of actors."""
        with self._ordering:
            if self._maker is None or self._maker.poll() is not None:
                self._maker = self._start(Program.PLACEHOLDERS)
                REAL.spawn("making placeholders", _report_failure, self._maker)
            assert self._maker.stdin
            self._maker.stdin.write(placeholders.order(ray_id, gpus))
            self._maker.stdin.flush()

    def evacuate(self, ray_id: str) -> None:
        """Returns when the node's objects have copies on the head."""
        if obstacle := adaptations.EVACUATION.obstacle():
            raise Unmovable(obstacle)
        driver = self._start(Program.EVACUATION, ray_id)
        last_line = ""
        for last_line in map(str.strip, driver.stdout or ()):
            if last_line == evacuation.MOVED:
                REAL.spawn("keeping copies", driver.communicate)
                return
        driver.communicate()
        raise Unmovable(last_line or "the driver that moves them was killed")


def _report_failure(driver: subprocess.Popen[str]) -> None:
    assert driver.stdout
    with driver.stdout as output:
        said = output.read()
    if driver.wait():
        logger.warning("The driver that makes placeholders has failed: %s", said[-2000:])

"""The controller's line to the front door. It starts that process whenever there is none."""

from __future__ import annotations

import subprocess
import sys
import time
from collections.abc import Callable

from ray_slots.model.door import DoorReport, DoorTable
from ray_slots.protocol import latest
from ray_slots.system import log
from ray_slots.system.programs import Program
from ray_slots.system.runtime import REAL


class DoorLink(latest.Latest[DoorTable, DoorReport]):
    def __init__(
        self, scope: str, directory: str, on_report: Callable[[DoorReport | None], None]
    ) -> None:
        super().__init__(DoorReport, on_report)
        self._name = f"door/{scope}"
        self._directory = directory
        REAL.spawn("following the door", self._follow)

    def _follow(self) -> None:
        while True:
            with log.failure("talk to the front door", OSError, ValueError):
                if line := latest.dial(self._name):
                    self.talk(line)
                else:
                    self._start_if_needed()
            time.sleep(0.01)

    def _start_if_needed(self) -> None:
        table = self.message
        if table and table.stages:
            command = [sys.executable, *Program.DOOR.arguments, self._name, self._directory]
            started = subprocess.run(command, stdin=subprocess.DEVNULL, start_new_session=True)
            time.sleep(5 if started.returncode else 0)
        elif table:  # No door has any request.
            self._on_message(DoorReport(table.serial))
            with self.changed:
                self.changed.wait_for(lambda: self.message != table)

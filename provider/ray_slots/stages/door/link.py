"""The controller's line to the front door. It starts that process whenever there is none."""

from __future__ import annotations

import contextlib
import json
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable

from ray_slots.model.door import DoorReport, DoorTable
from ray_slots.protocol import control
from ray_slots.protocol.codec import decode, encode
from ray_slots.system import locks, log
from ray_slots.system.programs import Program
from ray_slots.system.runtime import REAL


class DoorLink:
    def __init__(
        self, scope: str, directory: str, on_report: Callable[[DoorReport | None], None]
    ) -> None:
        """The report is None when the door has gone."""
        self._name = f"door/{scope}"
        self._directory = directory
        self._on_report = on_report
        self._changed = threading.Condition()
        self._table: DoorTable | None = None
        REAL.spawn("following the door", self._follow)

    def send(self, table: DoorTable) -> None:
        """It never waits. The door gets the latest."""
        with self._changed:
            if self._table != table:
                self._table = table
                self._changed.notify_all()

    def _connect(self) -> socket.socket | None:
        line = socket.socket(socket.AF_UNIX)
        if not line.connect_ex(locks.address(self._name)) and control.trusted(line):
            return line
        line.close()
        if self._table and self._table.stages:
            command = [sys.executable, *Program.DOOR.arguments, self._name, self._directory]
            started = subprocess.run(command, stdin=subprocess.DEVNULL, start_new_session=True)
            time.sleep(5 if started.returncode else 0)
        elif table := self._table:  # No door has any request.
            self._on_report(DoorReport(table.serial))
            with self._changed:
                self._changed.wait_for(lambda: self._table != table)
        return None

    def _follow(self) -> None:
        while True:
            with log.failure("talk to the front door", OSError, ValueError):
                if line := self._connect():
                    is_over = threading.Event()
                    REAL.spawn("telling the door", self._tell, line, is_over)
                    try:
                        with line, line.makefile("rb") as lines:
                            for report in lines:
                                self._on_report(decode(DoorReport, json.loads(report)))
                    finally:
                        is_over.set()
                        self._on_report(None)
            time.sleep(0.01)

    def _tell(self, line: socket.socket, is_over: threading.Event) -> None:
        sent = None
        with contextlib.suppress(OSError):  # Its reader sees that too.
            while not is_over.is_set():
                with self._changed:
                    self._changed.wait_for(lambda last=sent: self._table != last, 1)  # type: ignore[misc]
                    table = self._table
                if table != sent:
                    line.sendall(json.dumps(encode(table)).encode() + b"\n")
                    sent = table

"""A supervisor's children: starting them, and reaping them along with adopted orphans."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import socket
import subprocess
import threading
from collections.abc import Mapping, Sequence

from ray_slots.system import procs
from ray_slots.system.errors import HostError
from ray_slots.system.runtime import REAL

# A session's leader that opens a terminal makes it the session's controlling terminal.
_IN_TERMINAL = ["/bin/sh", "-c", 'exec "$@" <>"$0" >&0 2>&0']


class Children:
    """Make this in the main thread."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._exits: dict[int, queue.SimpleQueue[int]] = {}
        self._closed = False
        self.statuses: dict[int, int | None] = {}  # Of the PIDs that are put in, once they end.
        # A child would inherit the ignoring of a signal, as under `nohup`, but not a handler.
        for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
            if signal.getsignal(number) is signal.SIG_IGN:
                signal.signal(number, lambda *_: None)

    def start(
        self,
        command: Sequence[str],
        streams: Sequence[int] = (subprocess.DEVNULL,) * 3,
        env: Mapping[str, str] | None = None,
        terminal: str = "",
    ) -> tuple[int, queue.SimpleQueue[int]]:
        """Its PID, and where its exit code will arrive. A terminal replaces the three streams."""
        if terminal:
            command, streams = [*_IN_TERMINAL, terminal, *command], (subprocess.DEVNULL,) * 3
        with self._lock:
            if self._closed:
                raise HostError("the node is ending")
            # Not `posix_spawn`: conda's and uv's Pythons are built without its `setsid`.
            child = subprocess.Popen(
                command,
                stdin=streams[0],
                stdout=streams[1],
                stderr=streams[2],
                env=env,
                start_new_session=True,
            )
            child.returncode = 0  # So that `subprocess` leaves the waiting to `reap`.
            self._exits[child.pid] = queue.SimpleQueue()
            return child.pid, self._exits[child.pid]

    def hang_up_with(self, caller: socket.socket, pid: int) -> None:
        REAL.spawn("watching a caller", self._hang_up_when_abandoned, caller, pid)

    def _hang_up_when_abandoned(self, caller: socket.socket, pid: int) -> None:
        with contextlib.suppress(OSError):  # A reset means the same as a close.
            caller.recv(1)
        with self._lock, contextlib.suppress(ProcessLookupError):  # The group has ended.
            if pid in self._exits:  # Not reaped yet, so the number is still this child's.
                os.killpg(pid, signal.SIGHUP)

    def reap(self) -> None:
        with self._lock:
            for pid, code in procs.reap_all().items():
                if self.statuses.get(pid, 0) is None:
                    self.statuses[pid] = code
                if exits := self._exits.pop(pid, None):
                    exits.put(code if code >= 0 else 128 - code)

    def of_node(self, scope: str) -> set[procs.Process]:
        return procs.Tree().of_node(os.getpid(), scope)

    def close(self) -> None:
        with self._lock:
            self._closed = True

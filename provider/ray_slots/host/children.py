"""A supervisor's children: starting them, and reaping them along with adopted orphans."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import threading
from collections.abc import Mapping, Sequence

from ray_slots.host.boot import HostError


class Children:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._exits: dict[int, queue.SimpleQueue[int]] = {}
        self._closed = False

    def start(
        self,
        command: Sequence[str],
        streams: Sequence[int | str],
        env: Mapping[str, str] = os.environ,
    ) -> tuple[int, queue.SimpleQueue[int]]:
        """Its PID, and where its exit code will arrive. A stream is a descriptor or a path."""
        actions = [
            (os.POSIX_SPAWN_DUP2, stream, number)
            if isinstance(stream, int)
            else (os.POSIX_SPAWN_OPEN, number, stream, os.O_RDWR, 0)
            for number, stream in enumerate(streams)
        ]
        with self._lock:
            if self._closed:
                raise HostError("the node is ending")
            # A session of its own also makes a terminal that it opens its controlling terminal.
            pid = os.posix_spawnp(
                command[0],
                list(command),
                env,
                file_actions=actions,
                setsid=True,
                setsigdef=(signal.SIGPIPE, signal.SIGINT, signal.SIGQUIT, signal.SIGHUP),
            )
            self._exits[pid] = queue.SimpleQueue()
            return pid, self._exits[pid]

    def hang_up(self, pid: int) -> None:
        with self._lock, contextlib.suppress(ProcessLookupError):
            if pid in self._exits:  # Not reaped yet, so the number is still this child's.
                os.killpg(pid, signal.SIGHUP)

    def reap(self) -> None:
        with self._lock, contextlib.suppress(ChildProcessError):
            while (result := os.waitpid(-1, os.WNOHANG))[0]:
                if exits := self._exits.pop(result[0], None):
                    code = os.waitstatus_to_exitcode(result[1])
                    exits.put(code if code >= 0 else 128 - code)

    def close(self) -> None:
        with self._lock:
            self._closed = True

"""Imports Ray once for a warm node, then forks into its log monitor and its spare worker."""

from __future__ import annotations

import contextlib
import os
import runpy
import socket
import subprocess
import sys
from typing import Any

from ray_slots import ray_private
from ray_slots.host import handover, procs, store
from ray_slots.host.spare import Spare

_IMPORTS_S = 30


class Preloaded:
    """Made in `ray start`, from the command and the options that Ray has for its log monitor."""

    def __init__(
        self, directory: str, log_path: str, command: list[str], options: dict[str, Any]
    ) -> None:
        self._script = ray_private.worker_script()
        self._ours = os.path.join(directory, os.path.basename(self._script))
        call = (
            f"import sys; sys.path[0] = {procs.CODE_DIR!r}\n"
            f"from ray_slots.host.handover import main; main({self._script!r})\n"
        )
        store.write_private(self._ours, call.encode())
        arguments = directory, log_path, self._script
        run = (
            f"import sys; sys.path[0] = {os.path.dirname(self._script)!r};"
            f" from {__name__} import main; main{arguments!r}"
        )
        self._line, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", run, *(word for word in command[1:] if word != "-u")],
                stdin=theirs.fileno(),
                stdout=options.get("stdout") or subprocess.DEVNULL,
                stderr=options.get("stderr") or subprocess.DEVNULL,
                env={**ray_private.WORKER_DEFAULTS, **os.environ},
            )
        procs.readable(self._line.fileno(), _IMPORTS_S)

    def log_monitor(self) -> subprocess.Popen[bytes] | None:
        """Let it run. None if it has died."""
        with contextlib.suppress(OSError), self._line:
            self._line.recv(1, socket.MSG_DONTWAIT)
            self._line.send(b"y")
            return self._process
        self._process.kill()
        return None

    def raylet(self, command: list[str]) -> list[str]:
        return [word.replace(f" {self._script} ", f" {self._ours} ") for word in command]


def main(directory: str, log_path: str, script: str) -> None:
    del sys.argv[0]
    spare = Spare()
    ray_private.import_for_worker(script)
    if len(os.listdir("/proc/self/task")) == 1:  # With threads, a fork is not safe.
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(os.path.join(directory, handover.SOCKET))
            listener.listen()
            if not (child := os.fork()):
                if os.fork():  # A helper's children get no grace period, so it must not be one.
                    os._exit(0)
                os.dup2(1, 0)  # The line to `ray start` is the log monitor's alone.
                return spare.serve(listener, script, log_path)
            os.waitpid(child, 0)
    runpy.run_path(sys.argv[0])
    os.write(0, b"y")
    if os.read(0, 1):
        runpy.run_path(sys.argv[0], run_name="__main__")

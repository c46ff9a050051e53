"""Imports Ray once for a warm node, then forks into its log monitor and its spare worker."""

from __future__ import annotations

import gc
import os
import signal
import socket
import subprocess
import sys
from typing import Any

from ray_slots import ray_private
from ray_slots.host import handover, imports, procs, store
from ray_slots.host.spare import Spare


class Preloaded:
    """Made in `ray start`, from the arguments that Ray has for its log monitor's `Popen`."""

    def __init__(self, directory: str, log_path: str, monitor: dict[str, Any]) -> None:
        self.monitor = monitor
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
        self.process = subprocess.Popen(
            [sys.executable, "-c", run, *(word for word in monitor["args"][1:] if word != "-u")],
            stdout=monitor["stdout"],
            stderr=monitor["stderr"],
            env={**ray_private.WORKER_DEFAULTS, **os.environ},
        )
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def raylet(self, command: list[str]) -> list[str]:
        return [word.replace(f" {self._script} ", f" {self._ours} ") for word in command]


def main(directory: str, log_path: str, script: str) -> None:
    del sys.argv[0]
    spare = Spare()
    ray_private.import_for_worker(script)
    ray_private.defer_arrow(imports.after)
    gc.freeze()  # Or a collection in either process would copy the pages that they share.
    if len(os.listdir("/proc/self/task")) == 1:  # With threads, a fork is not safe.
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener:
            listener.bind(os.path.join(directory, handover.SOCKET))
            listener.listen()
            if not (child := os.fork()):
                if os.fork():  # A helper's children get no grace period, so it must not be one.
                    os._exit(0)
                return spare.serve(listener, script, log_path)
            os.waitpid(child, 0)
    ray_private.run_log_monitor(sys.argv[0], lambda: os.kill(os.getpid(), signal.SIGSTOP))

"""Imports Ray once for a warm node, then forks into its log monitor and its spare worker."""

from __future__ import annotations

import gc
import os
import signal
import subprocess
import sys
from typing import Any

from ray_slots import ray_private
from ray_slots.host import handover, imports
from ray_slots.host.spare import Spare


class Preloaded:
    """Made in `ray start`, from the arguments that Ray has for its log monitor's `Popen`."""

    def __init__(self, directory: str, log_path: str, monitor: dict[str, Any]) -> None:
        self.monitor = monitor
        self._handover, script = handover.install(directory), ray_private.worker_script()
        run = (
            f"import sys; sys.path[0] = {os.path.dirname(script)!r};"
            f" from {__name__} import main; main{(self._handover, log_path, script)!r}"
        )
        self.process = subprocess.Popen(
            [sys.executable, "-c", run, *(word for word in monitor["args"][1:] if word != "-u")],
            stdout=monitor["stdout"],
            stderr=monitor["stderr"],
            env={**ray_private.WORKER_DEFAULTS, **os.environ},
        )
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)

    def raylet(self, command: list[str]) -> list[str]:
        return ray_private.with_worker_program(command, self._handover)


def main(handover_path: str, log_path: str, script: str) -> None:
    del sys.argv[0]
    spare = Spare()
    gc.disable()
    ray_private.import_for_worker(script)
    ray_private.defer_arrow(imports.after)
    gc.freeze()  # Or a collection in either process would copy the pages that they share.
    gc.enable()
    if len(os.listdir("/proc/self/task")) == 1:  # With threads, a fork is not safe.
        if not (child := os.fork()):
            offer = handover.Offer(handover_path)
            if os.fork():  # A helper's children get no grace period, so it must not be one.
                os._exit(0)
            return spare.serve(offer, script, log_path)
        os.waitpid(child, 0)
    ray_private.run_log_monitor(sys.argv[0], lambda: os.kill(os.getpid(), signal.SIGSTOP))

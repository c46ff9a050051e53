"""Imports Ray once for a node, and forks into the spares for its raylet's agents."""

from __future__ import annotations

import gc
import importlib
import os
import subprocess
import sys

from ray_slots.host.node.start import handover
from ray_slots.host.node.start.spare import Spare
from ray_slots.ray_compat import agents, ray_node, spares, workers
from ray_slots.system import store


class Spares:
    """Made in `ray start`. By then the spares are ready, or there will be none."""

    def __init__(self, directory: str, log_path: str) -> None:
        self._scripts = {role: handover.install(directory, role) for role in agents.AGENTS}
        folder = workers.folder()
        run = (
            f"import sys; sys.path[0] = {folder!r};"
            f" from {__name__} import main; main{(self._scripts, log_path)!r}"
        )
        errors = store.open_log(log_path)
        self.process = subprocess.Popen(
            [sys.executable, "-c", run],
            stdout=subprocess.DEVNULL,
            stderr=errors,
            env={**workers.DEFAULTS, **os.environ},
        )
        os.close(errors)
        self.process.wait()

    def raylet(self, command: list[str]) -> list[str]:
        for role, script in self._scripts.items():
            command = ray_node.with_program(command, agents.AGENTS[role][0], script)
        return command


def _can_fork() -> bool:
    gc.freeze()  # Or a collection in either process would copy the pages that they share.
    return len(os.listdir("/proc/self/task")) == 1  # With threads, a fork is not safe.


def _become(spare: Spare, role: str, script: str, log_path: str) -> None:
    """In a child, which exits once its own child is ready."""
    spares.import_for(role)
    offer = handover.Offer(script)
    # A helper's children get no grace period, so a spare must not be one.
    if not _can_fork() or os.fork():
        os._exit(0)
    gc.enable()
    spare.serve(role, offer, log_path)


def main(scripts: dict[str, str], log_path: str) -> None:
    spare = Spare()
    gc.disable()
    importlib.import_module("ray")
    for role, script in scripts.items() if _can_fork() else ():
        if not (child := os.fork()):
            return _become(spare, role, script, log_path)
        os.waitpid(child, 0)
    os._exit(0)

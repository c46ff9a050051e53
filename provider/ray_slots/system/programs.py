"""Every entry point of ours but the `ray-slots` command, and the names that `ps` shows.

docs/architecture.md draws the processes.
"""

from __future__ import annotations

import contextlib
import ctypes
import enum
import gc
import importlib
import os
import sys
from collections.abc import Iterable

CODE_DIR = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
TITLE_PREFIX = "ray-slots: "
# Python's flags for our own programs. Paths and variables are UTF-8, whatever the host's locale.
ISOLATED = ("-I", "-S", "-Xutf8")


class Program(enum.Enum):
    """Each value is a module that has a `main`."""

    # With any Python, and nothing but its standard library:
    HOST = "ray_slots.host.agent.server"
    GUARD = "ray_slots.host.node.guard"
    NVML_READER = "ray_slots.host.devices.nvml_reader"
    RAY_SHIM = "ray_slots.host.node.start.shim"
    GATE = "ray_slots.host.node.start.gate"
    PRELOAD_KEEPER = "ray_slots.host.preload.keeper"
    STAND_IN = "ray_slots.host.preload.stand_in"
    ENGINE_CALL = "ray_slots.host.container.engine"
    RESIDENT = "ray_slots.host.node.inside.resident"
    IMAGE_SURVEY = "ray_slots.host.node.inside.survey"
    JOB_SWEEP = "ray_slots.jobs.sweep"
    # With Ray's Python:
    START_HOOK = "ray_slots.host.node.start.hook"  # Inside `ray start`.
    JOB_QUEUE = "ray_slots.jobs.manager"  # Inside the head's dashboard agent.
    PRELOAD = "ray_slots.host.preload.fork_server"
    STAGE_COMMAND = "ray_slots.stages.command"
    DOOR = "ray_slots.stages.door.server"
    PLACEHOLDERS = "ray_slots.ray_compat.placeholders"
    EVACUATION = "ray_slots.ray_compat.evacuation"
    REACH_CHECK = "ray_slots.launcher.checks.reach"
    SPEEDUP_TRIAL = "ray_slots.launcher.checks.speedup_trial"
    SELF_STOP = "ray_slots.launcher.self_stop"

    @property
    def arguments(self) -> list[str]:
        """For a Python that has this package on its path."""
        return ["-c", f"from {__name__} import Program, run; run(Program.{self.name})"]

    @property
    def isolated_arguments(self) -> list[str]:
        """For any Python. The user's Python settings do not reach the program."""
        flag, code = self.arguments
        return [*ISOLATED, flag, f"import sys; sys.path.insert(0, {CODE_DIR!r}); {code}"]

    @property
    def command(self) -> list[str]:
        return [sys.executable, *self.isolated_arguments]


def run(program: Program, *given: str) -> None:
    set_name(program.name.lower().replace("_", "-"))
    gc.disable()  # Modules are never garbage, and looking at them takes a tenth of the start.
    module = importlib.import_module(program.value)
    gc.freeze()
    gc.enable()
    module.main(*given)


def set_name(name: str) -> None:
    show_as([TITLE_PREFIX + name])


def show_as(words: Iterable[str]) -> None:
    """Have `ps` show this command line. It has only the room of the one that it replaces."""
    encoded = [os.fsencode(word) for word in words]
    with contextlib.suppress(OSError):  # A sandbox may forbid it, and nothing depends on it.
        with open("/proc/self/stat", "rb") as file:
            start, end = map(int, file.read().rpartition(b")")[2].split()[45:47])
        if size := end - start:
            ctypes.memmove(start, b"\0".join(encoded)[: size - 1].ljust(size, b"\0"), size)
        with open("/proc/self/comm", "wb") as file:
            file.write(encoded[0] if len(encoded) == 1 else os.path.basename(encoded[0]))

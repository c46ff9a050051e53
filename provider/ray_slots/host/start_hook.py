"""Runs inside `ray start`, as Ray's start hook.

It holds `ray start` at a gate just before its first process, until the supervisor hands over the
GPU locks. A warm node waits there with the slow part done and no raylet in existence, so no
delay on anyone's part can let it take work early.
"""

from __future__ import annotations

import contextlib
import importlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any

from ray_slots import ray_private
from ray_slots.host import control, store
from ray_slots.host.ledger import Ledger
from ray_slots.host.node_shell import NodeSpec, own_spec
from ray_slots.host.preload import Preloaded
from ray_slots.host.shim import USER_HOOK

# The first task's worker should not compete for the CPU with helpers that it does not need yet.
_AGENT_DELAY_S = {"runtime_env_agent": 0.1, "dashboard_agent": 3.0}
_YIELD_S = 1.0
# Runs a command after a delay, and after up to 3 s more in which no CPU is idle.
_LATER = b"""sleep "$1"; cpus=$2; shift 2
busy() { read -r _ _ _ running _ </proc/loadavg && [ "${running%/*}" -gt "$cpus" ]; }
for look in 1 2 3 4 5 6; do
    busy || { sleep 0.1; busy; } || break
    sleep 0.5
done
exec nice -n 15 "$@"
"""


class _Starter:
    def __init__(self, spec: NodeSpec) -> None:
        self._spec = spec
        self._locks: list[int] | None = None
        self._preloaded: Preloaded | None = None

    def pass_gate(self) -> list[int]:
        if self._locks is None:
            with control.connect(self._spec.scope, None) as connection:
                control.send(connection, {"op": "gate"})
                self._locks = control.receive(connection)[1]
        return self._locks

    def start(
        self, popen: Callable[..., subprocess.Popen[bytes]], command: list[str], **options: Any
    ) -> subprocess.Popen[bytes]:
        spec, role = self._spec, ray_private.process_role(command)
        waiting = spec.warm and self._locks is None
        if role == "log_monitor" and waiting and ray_private.can_preload():
            with contextlib.suppress(OSError):
                log_path = Ledger(spec.settings, spec.launch.slot.name).log_path
                self._preloaded = Preloaded(spec.node.directory, log_path, command, options)
        locks = self.pass_gate()
        process = None
        if role == "log_monitor" and self._preloaded:
            process = self._preloaded.log_monitor()
        elif role == "raylet":
            options["pass_fds"] = locks  # Even with its supervisor dead, its GPUs stay claimed.
            if ray_private.announce_agent_ports(command, spec.node.ports) and not spec.is_head:
                command = self._with_late_agents(command)
            if self._preloaded:
                command = self._preloaded.raylet(command)
        process = process or popen(command, **options)
        control.ask(
            self._spec.scope,
            "started",
            None,
            role=role,
            pid=process.pid,
            command=command,
            env=options.get("env") if role == "autoscaler" else None,
        )
        if role == "raylet" and not self._spec.is_head:
            time.sleep(_YIELD_S)  # What is left of `ray start` only polls and tidies up.
        return process

    def _with_late_agents(self, command: list[str]) -> list[str]:
        for agent, delay_s in _AGENT_DELAY_S.items():
            flag = f"--{agent}_command="
            prefix = f"{flag}/bin/sh {self._spec.path('later')} {delay_s} {os.cpu_count()} "
            command = [each.replace(flag, prefix, 1) for each in command]
        return command


def hook(parameters: Any, head: bool) -> None:
    del os.environ["RAY_START_HOOK"]
    spec = own_spec()
    if user_hook := os.environ.pop(USER_HOOK, ""):
        module, _, name = user_hook.rpartition(".")
        getattr(importlib.import_module(module), name)(parameters, head)
    parameters.temp_dir = spec.node.directory  # Older Ray drops the flag on workers.
    if head and parameters.ray_client_server_port:
        parameters.ray_client_server_port = spec.node.ports["client"]
    if spec.gpus:
        ray_private.name_accelerator(spec.launch.slot.accelerator)
    store.write_private(spec.path("python"), os.fsencode(sys.executable))
    store.write_private(spec.path("later"), _LATER)
    ray_private.exit_quickly()
    starter = _Starter(spec)
    if not ray_private.intercept_process_starts(starter.start):
        starter.pass_gate()

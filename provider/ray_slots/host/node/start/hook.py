"""Runs inside `ray start`, as Ray's start hook.

It holds `ray start` at a gate just before its first process, until the supervisor hands over the
GPU locks. A warm node waits there with the slow part done and no raylet in existence, so no
delay on anyone's part can let it take work early.
"""

from __future__ import annotations

import importlib
import os
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, NoReturn

from ray_slots.host.node.start import gate
from ray_slots.host.preload import provide
from ray_slots.host.state import environments
from ray_slots.protocol.codec import encode
from ray_slots.protocol.node_shell import NodeSpec, own_spec
from ray_slots.protocol.paths import host_dir
from ray_slots.ray_compat import (
    adaptations,
    agents,
    gcs_storage,
    gloo,
    installed,
    ray_node,
    variables,
    workers,
)
from ray_slots.system import envvars, log, ports, store
from ray_slots.system.errors import HostError


class _Starter:
    def __init__(self, spec: NodeSpec) -> None:
        self._spec = spec
        self._locks: list[int] | None = None
        self._log_monitor: dict[str, Any] | None = None  # For `Popen`, if it is left to the gate.
        self._stand_ins: dict[str, str] = {}  # By the raylet's flag for the command.
        recipe = spec.launch.recipe
        if recipe and recipe.preloading.all_names and adaptations.PRELOAD.applies():
            with log.failure("preload", OSError, HostError, subprocess.CalledProcessError):
                self._stand_ins = provide.provide(spec, recipe)

    def _await_preload(self) -> None:
        recipe = self._spec.launch.recipe
        if self._spec.warm and self._stand_ins and recipe:
            provide.await_ray(self._spec, recipe.preloading)

    def _pass_gate(self) -> list[int]:
        if self._locks is None:
            self._await_preload()
            self._locks = gate.await_locks(self._spec.scope)
        return self._locks

    def start(
        self, popen: Callable[..., subprocess.Popen[bytes]], command: list[str], **options: Any
    ) -> subprocess.Popen[bytes]:
        spec, role = self._spec, ray_node.process_role(command)
        if role == "log_monitor" and (stand_in := self._stand_ins.get(agents.FLAGS[0])):
            command = [stand_in, *command[1:]]
            options["env"] = agents.log_monitors_environment(options.get("env") or os.environ)
        if role == "log_monitor" and spec.warm and self._locks is None:
            self._log_monitor = gate.deferred(command, options)
            if self._log_monitor:
                return popen(["true"])  # Ray only keeps it in a list.
        if role == "raylet":
            command = workers.in_command(agents.in_command(command))
            ray_node.note_own_raylet(spec.node.directory, command)
            agents.stage_port(command, spec.node.ports["agent_http"])
            for flag, stand_in in self._stand_ins.items():
                command = ray_node.with_program(command, flag, stand_in)
            if self._log_monitor:
                self._hand_to_gate(command, options, self._log_monitor)
        locks = self._pass_gate()
        if role != "gcs_server" and options.get("env"):
            options["env"] = gcs_storage.without(options["env"], self._spec.node.directory)
        if role != "raylet":
            process = popen(command, **options)
            gate.report(spec.scope, role, process.pid, command, options.get("env"))
            return process
        # With the locks, its GPUs stay claimed even if its supervisor dies.
        options = gate.as_launched(spec.launch, {**options, "args": command, "pass_fds": locks})
        process = gate.start_raylet(spec.scope, popen, options)
        if spec.is_head:
            self._await_agent(process)
        return process

    def _await_agent(self, raylet: subprocess.Popen[bytes]) -> None:
        """A job that follows `ray up` at once needs it."""
        deadline = time.monotonic() + self._spec.settings.timing.start_timeout_s
        while raylet.poll() is None and time.monotonic() < deadline:
            if ports.listeners(self._spec.node.ports["agent_http"]):
                return
            time.sleep(0.1)

    def _hand_to_gate(
        self, command: list[str], options: dict[str, Any], log_monitor: dict[str, Any]
    ) -> NoReturn:
        raylet = gate.deferred(command, options)
        assert raylet, "Ray gives its raylet the same streams as its log monitor"
        ray_node.write_address(command)
        self._await_preload()
        spec, socket = self._spec, ray_node.raylet_socket(command)
        launch = encode(spec.launch)
        gate.take_over(gate.GateSpec(spec.scope, socket, launch, raylet, log_monitor))


def main(parameters: Any, head: bool) -> None:
    del os.environ[variables.START_HOOK]
    spec = own_spec()
    log.begin(host_dir(spec.settings), f"`ray start` of {spec.launch.slot.name}")
    if user_hook := os.environ.pop(envvars.USERS_START_HOOK, ""):
        module, _, name = user_hook.rpartition(".")
        getattr(importlib.import_module(module), name)(parameters, head)
    ray_node.correct(parameters, os.environ.pop(envvars.TEMP_FOLDER), spec.node.ports.get("client"))
    if spec.is_head:
        gcs_storage.turn_on(spec.node.directory)
        ray_node.add_system_config(parameters, variables.system_config(os.environ))
    else:
        ray_node.outlast_a_cut()
    gloo.default_to_interface_of(spec.node.ip)
    with log.failure("share runtime environments between nodes", OSError, HostError):
        os.environ[envvars.SHARED_ENVIRONMENTS] = environments.path_prefix(spec)
    os.environ[envvars.WORKING_DIRS] = environments.working_dirs_folder(spec)
    if spec.gpus:
        installed.name_accelerator([gpu.name for gpu in spec.gpus])
    store.write_private(spec.path("python"), os.fsencode(sys.executable))
    ray_node.intercept_process_starts(_Starter(spec).start)

"""A raylet's two agents, and a program that runs either with our patches.

The agent's script is the program's first argument.
"""

from __future__ import annotations

import contextlib
import importlib
import logging
import os
import runpy
import subprocess
import sys
from collections.abc import Mapping
from typing import Any

from ray_slots.ray_compat import adaptations, ray_node, runtime_envs, session
from ray_slots.ray_compat.package import package_folder
from ray_slots.system import envvars, store
from ray_slots.system.programs import Program
from ray_slots.system.runtime import REAL

# The raylet's flag for each one's command, and its script.
AGENTS = {
    "dashboard_agent": ("--dashboard_agent_command=", "dashboard/agent.py"),
    "runtime_env_agent": ("--runtime_env_agent_command=", "_private/runtime_env/agent/main.py"),
}
FLAGS = tuple(flag for flag, _ in AGENTS.values())
# What a raylet adds to each one's environment, and is read at import.
DEFAULTS = {"RAY_enable_pipe_based_agent_to_parent_health_check": "1"}
_LATE_IMPORTS = ("grpc.aio", "ray._private.grpc_utils", "ray.dashboard.http_server_agent")
_DEPENDENCIES = "ray.dashboard.optional_deps"
_LOG_MONITOR = "_private/log_monitor.py"
_PORT_PATIENCE_S = 8


def _script(role: str) -> str:
    return os.path.join(package_folder(), AGENTS[role][1])


def import_ahead() -> None:
    """In a preload: all that either agent, or the log monitor, would import as it starts."""
    importlib.import_module(_DEPENDENCIES)
    runpy.run_path(os.path.join(package_folder(), _LOG_MONITOR))
    for role in AGENTS:
        runpy.run_path(_script(role))
        patch(role)
    for name in _LATE_IMPORTS:
        with contextlib.suppress(ImportError):  # Ray too goes on without it.
            importlib.import_module(name)
    utils = importlib.import_module("ray.dashboard.utils")
    utils.logger.setLevel(logging.WARNING)  # It would list them in the host's log.
    utils.get_all_modules(utils.DashboardAgentModule)
    utils.logger.setLevel(logging.NOTSET)


def log_monitors_environment(given: Mapping[str, str]) -> dict[str, str]:
    """For one that is to be forked. Only a fresh one could have the allocator that Ray adds."""
    allocator = ("LD_PRELOAD", "MALLOC_CONF")
    plain = {name: value for name, value in given.items() if name not in allocator}
    return {
        **DEFAULTS,
        **plain,
        **{name: os.environ[name] for name in os.environ.keys() & allocator},
    }


def enter(arguments: list[str]) -> list[str]:
    """In a fork of that preload: its `sys.argv`, from what the raylet gave to Python."""
    if arguments[1].endswith(_LOG_MONITOR):
        return arguments[1:]
    _take_raylet_for_parent()
    scripts = set(map(_script, AGENTS))
    return arguments[next(place for place, word in enumerate(arguments) if word in scripts) :]


def _take_raylet_for_parent() -> None:
    """An agent finds its raylet, to watch it and to measure it, by asking psutil for its parent."""
    process = importlib.import_module("psutil").Process
    own, real_parent = os.getpid(), process.parent
    raylet = process(int(os.environ["RAY_RAYLET_PID"]))

    def parent(of: Any) -> Any:
        if of.pid != own:
            return real_parent(of)
        return raylet if raylet.is_running() else None

    process.parent = parent


def patch(role: str) -> None:
    if adaptations.QUIET_AGENT.applies():
        _accept_a_drain()
        if role == "dashboard_agent":
            _keep_off_gpus()
    if role == "runtime_env_agent":
        runtime_envs.quote_python()
        if adaptations.SHARED_ENVIRONMENTS.applies():
            runtime_envs.share_between_nodes()
        if adaptations.KEPT_WORKING_DIRS.applies():
            runtime_envs.keep_working_dirs()


def _keep_off_gpus() -> None:
    """Each node's agent would open every GPU of the host, every few seconds. That blocks the reset
    of one, and a driver that crashes on one would end the nodes of all."""
    module = importlib.import_module("ray.dashboard.modules.reporter.gpu_providers")
    module.NvidiaGpuProvider.is_available = lambda _: False
    module.NvidiaGpuProvider._initialize = lambda _: False


def _accept_a_drain() -> None:
    """An agent that outlives its raylet tells drivers of a crash, unless it was SIGTERM."""
    module = vars(importlib.import_module("ray._private.process_watcher"))
    report = module["report_raylet_error_logs"]

    def unless_in_order(log_folder: str, *rest: Any) -> None:
        said = store.tail(os.path.join(log_folder, session.RAYLET_LOG), 2**17)
        if not session.shut_down_in_order(said.decode(errors="replace")):
            report(log_folder, *rest)

    module["report_raylet_error_logs"] = unless_in_order


def in_command(raylet: list[str]) -> list[str]:
    """The raylet's command, with this program before each agent's script."""
    for flag in FLAGS:
        plain = f"{flag}{subprocess.list2cmdline([sys.executable])} -u "
        ours = f"{plain}{subprocess.list2cmdline([os.path.abspath(__file__)])} "
        raylet = [word.replace(plain, ours, 1) for word in raylet]
    return raylet


def stage_port(raylet: list[str], port: int) -> None:
    """Prepare the file in which the dashboard agent names its port. See `announce_port_if_late`."""
    if adaptations.AGENT_PORT.applies():
        core, folder = importlib.import_module("ray._raylet"), _staging(raylet)
        store.make_dirs(folder)
        name = core.DASHBOARD_AGENT_LISTEN_PORT_NAME
        core.persist_port(folder, ray_node.node_id(raylet), name, port)


def announce_port_if_late(raylet: list[str]) -> None:
    """A raylet takes no work before that file exists, and exits if it has waited for 15 s."""

    def announce() -> None:
        folder = _staging(raylet)
        for name in os.listdir(folder) if os.path.isdir(folder) else ():
            os.replace(os.path.join(folder, name), os.path.join(os.path.dirname(folder), name))

    REAL.later(_PORT_PATIENCE_S, "announcing the agent's port", announce)


def _staging(raylet: list[str]) -> str:
    return os.path.join(ray_node.flags(raylet)["--session_dir"], f"port-{ray_node.node_id(raylet)}")


if __name__ == "__main__":
    del sys.argv[0]
    sys.path[0] = os.path.dirname(sys.argv[0])
    patch(next(role for role, (_, script) in AGENTS.items() if sys.argv[0].endswith(script)))
    is_heads = envvars.PLAN in os.environ and sys.argv[0] == _script("dashboard_agent")
    if is_heads and adaptations.JOB_QUEUE.applies():
        importlib.import_module(Program.JOB_QUEUE.value).main()
    runpy.run_path(sys.argv[0], run_name="__main__")

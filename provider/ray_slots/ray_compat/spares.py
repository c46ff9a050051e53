"""What a raylet's two agents import and read as they start, so that it can be done ahead."""

from __future__ import annotations

import contextlib
import importlib
import os
import runpy
import sys
from typing import Any

from ray_slots.ray_compat import agents, variables, workers
from ray_slots.ray_compat.package import package_folder

# What a raylet adds to an agent's environment. Only the first default is read at import.
_PER_AGENT = {"RAY_NODE_ID", "RAY_RAYLET_PID", *workers.DEFAULTS}
_DEFAULTS = {
    "RAY_enable_pipe_based_agent_to_parent_health_check": "1",
    "RAY_enable_worker_fork_server": "0",
}
_LATE_IMPORTS = ("grpc.aio", "ray._private.grpc_utils", "ray.dashboard.http_server_agent")


def spare_script(role: str) -> str:
    return os.path.join(package_folder(), agents.AGENTS[role][1])


def import_for(role: str) -> None:
    """All that this agent would import as it starts."""
    script = spare_script(role)
    # The script's folder is no longer first on the path: importing Ray has put others before it.
    sys.path[sys.path.index(workers.folder())] = os.path.dirname(script)
    os.environ.update(_DEFAULTS)
    runpy.run_path(script)
    agents.mend(role)
    if role == "dashboard_agent":
        for name in _LATE_IMPORTS:
            with contextlib.suppress(ImportError):  # Ray too goes on without it.
                importlib.import_module(name)
        utils = importlib.import_module("ray.dashboard.utils")
        utils.get_all_modules(utils.DashboardAgentModule)


def take_raylet_for_parent() -> None:
    """An agent finds its raylet, to watch it and to measure it, by asking psutil for its parent."""
    process = importlib.import_module("psutil").Process
    own, real_parent, raylet = (
        os.getpid(),
        process.parent,
        process(int(os.environ["RAY_RAYLET_PID"])),
    )

    def parent(of: Any) -> Any:
        if of.pid != own:
            return real_parent(of)
        return raylet if raylet.is_running() else None

    process.parent = parent


def differences(changed: set[str], env: dict[str, str]) -> list[str]:
    """Why an agent cannot use imports that were made before these variables changed."""
    unusual = {name for name, value in _DEFAULTS.items() if env.get(name) != value}
    return sorted(changed.difference(_PER_AGENT, _DEFAULTS, variables.OF_TYPE) | unusual)

"""`ray start`, and the processes that it makes."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

from ray_slots.ray_compat import adaptations, ray_launcher
from ray_slots.system import store

UP_TO_DATE = {"ray-node-status": "up-to-date"}  # The tag of a node that Ray need not set up.
SITE_FOLDER = os.path.join(os.path.dirname(os.path.abspath(__file__)), "site")
_RAYLET, _GCS = "/src/ray/raylet/raylet ", "/src/ray/gcs/gcs_server "  # In their command lines.
_LOG_MONITOR = "/ray/_private/log_monitor.py"


def intercept_process_starts(start: Callable[..., subprocess.Popen[bytes]]) -> None:
    """Have `ray start` call `start(popen, command, **options)` for each of its processes."""
    if obstacle := adaptations.START_HOOK.obstacle():
        sys.exit(
            f"ray-slots cannot keep this Ray to one slot ({obstacle}); upgrade ray-slots, or"
            f" install Ray {adaptations.NEWEST_TESTED}"
        )
    services = vars(importlib.import_module("ray._private.services"))
    services["ConsolePopen"] = functools.partial(start, services["ConsolePopen"])


def correct(parameters: Any, temp_folder: str, client_port: int | None) -> None:
    """What no flag of `ray start` can do, in the parameters that it gives to its hook."""
    parameters.temp_dir = temp_folder  # Older Ray drops the flag on workers.
    if client_port and parameters.ray_client_server_port:  # The flag would turn the server on.
        parameters.ray_client_server_port = client_port


def add_system_config(parameters: Any, defaults: Mapping[str, int]) -> None:
    """On the head, beneath the user's own `--system-config`."""
    if adaptations.LONG_CUTS.applies():
        parameters._system_config = {**defaults, **parameters._system_config}


def outlast_a_cut() -> None:
    """A worker's `ray start` ends by asking the head about its raylet, which may have work by then.

    It would fail after five seconds without an answer. The start's own deadline is enough.
    """
    if not adaptations.LONG_CUTS.applies():
        return
    services = vars(importlib.import_module("ray._private.services"))
    unanswered = importlib.import_module("ray.exceptions").RaySystemError
    ask_once = services["get_node"]

    def get_node(*arguments: Any, **options: Any) -> Any:
        while True:
            with contextlib.suppress(unanswered):  # Ray has logged it.
                return ask_once(*arguments, **options)
            time.sleep(1)

    services["get_node"] = get_node


def node_id(raylet: list[str]) -> str:
    return flags(raylet).get("--node_id", "unknown")


def note_own_raylet(node_directory: str, raylet: list[str]) -> None:
    """For `site/sitecustomize.py`."""
    text = f"{flags(raylet)['--gcs-address']} {node_id(raylet)}"
    store.write_private(os.path.join(node_directory, "raylet"), text.encode())


def process_role(command: list[str]) -> str:
    names = {os.path.basename(word) for word in command[:4]}
    roles = {"raylet": "raylet", "gcs_server": "gcs_server", "monitor.py": "autoscaler"}
    roles.update({"log_monitor.py": "log_monitor", "ray.util.client.server": "client_server"})
    return next((role for name, role in roles.items() if name in names), "helper")


def is_agent(command_line: str) -> bool:
    """Whether a raylet's child is one of its two agents, before or after it takes its title."""
    scripts = ("/ray/dashboard/agent.py", "/ray/_private/runtime_env/agent/main.py")
    titles = ("ray::DashboardAgent", "ray::RuntimeEnvAgent")
    named = command_line.startswith(titles) or any(script in command_line for script in scripts)
    return named and _RAYLET not in command_line  # Whose command names them.


def is_daemon(command_line: str) -> bool:
    """Whether it is one of those without which a worker cannot go on."""
    return is_agent(command_line) or _RAYLET in command_line or _GCS in command_line


def is_worker(command_line: str) -> bool:
    """Before or after it takes its title."""
    named = command_line.startswith("ray::") or "/default_worker.py " in command_line
    return named and not is_daemon(command_line)


def is_rays(command_line: str) -> bool:
    """Whether it is any of the processes that Ray itself starts on a worker's node."""
    return is_daemon(command_line) or is_worker(command_line) or _LOG_MONITOR in command_line


def flags(command: list[str]) -> dict[str, str]:
    return dict(word.partition("=")[::2] for word in command)


def with_program(raylet: list[str], flag: str, program: str) -> list[str]:
    """The raylet's command, with `program` in place of Python in the command of that flag."""
    python = subprocess.list2cmdline([sys.executable])
    return [word.replace(f"{flag}{python} ", f"{flag}{program} ", 1) for word in raylet]


def write_address(raylet: list[str]) -> None:
    """All that `ray start` has left to do after a worker's raylet, other than wait for it."""
    given = flags(raylet)
    utils = importlib.import_module("ray._private.utils")
    utils.write_ray_address(given["--gcs-address"], given["--temp_dir"])


def raylet_socket(raylet: list[str]) -> str:
    return flags(raylet)["--raylet_socket_name"]


def drain_arguments(node_id: str, reason: str, deadline_s: int) -> str:
    """For `ray`, as shell text. A preemption is the only drain that Ray never declines, and
    only this hidden command announces one."""
    given = {
        "node-id": node_id,
        "reason": "DRAIN_NODE_REASON_PREEMPTION",
        "reason-message": reason,
        "deadline-remaining-seconds": deadline_s,
    }
    text = shlex.join(f"--{flag}={value}" for flag, value in given.items())
    return f'drain-node --address="$RAY_ADDRESS" {text}'


def keep_off_cloud_metadata() -> None:
    """A head that finds no file here asks the clouds' metadata addresses where it is running."""
    path = os.path.expanduser(ray_launcher.BOOTSTRAP_CONFIG)
    if not os.path.exists(path):
        note = "# ray-slots keeps each cluster's real configuration in its state_dir.\n"
        store.write_private(path, f"{note}provider: {{type: external}}\n".encode())

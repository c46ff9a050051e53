"""Ray's launcher, seen from the provider that it calls.

It tells a provider neither its file, nor `auth`, nor which command is running, so those are read
from its stack. And some of its own commands and files would act on a whole host.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
from collections.abc import Collection, Iterator
from types import FrameType
from typing import Any

from ray_slots.ray_compat import adaptations
from ray_slots.system import store

_COMMANDS = "ray.autoscaler._private.commands"
TOKEN_PATH = "~/.ray/auth_token"
BOOTSTRAP_CONFIG = "~/ray_bootstrap_config.yaml"
BOOTSTRAP_FILES = (BOOTSTRAP_CONFIG, "~/ray_bootstrap_key.pem", TOKEN_PATH)
POWER_OFF = "sudo shutdown -h now"  # The host is shared, so this must never reach a shell.
# What `--stop` appends to a command.
STOP = f"; ray stop; ray teardown {BOOTSTRAP_CONFIG} --yes --workers-only; {POWER_OFF}"
_MONITOR_LOGS = "/tmp/ray/session_latest/logs/monitor*"


def is_chore(command: str, is_syncing: bool) -> bool:
    """Ray's test of the link, and its unquoted `mkdir` before a sync, which makes its own."""
    return command == "uptime" or (is_syncing and command.startswith("mkdir -p "))


def without_multiplexer(command: str) -> str:
    """Without what `--tmux` or `--screen` has put in front."""
    return re.sub(r"^(tmux new -d|screen -L -dm.*?) (?=bash -c)", "", command)


def with_own_logs(command: str, node_directory: str) -> str:
    """`ray monitor` assumes that the head has Ray's usual temporary folder."""
    return command.replace(_MONITOR_LOGS, _MONITOR_LOGS.replace("/tmp/ray", node_directory))


def chose_autoscaler_v1() -> bool:
    return os.environ.get("RAY_UP_enable_autoscaler_v2", "1") != "1"  # noqa: SIM112


def _launcher_frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        if frame.f_globals.get("__name__") == _COMMANDS:
            yield frame
        frame = frame.f_back


def callers_auth(provider_config: dict[str, Any]) -> Any:
    """`ray get-head-ip` builds a provider without bootstrapping, so `auth` is only on its stack."""
    for frame in _launcher_frames():
        config = frame.f_locals.get("config")
        if isinstance(config, dict) and config.get("provider") is provider_config:
            return config.get("auth")
    return None


def _ray_up_frames() -> list[FrameType]:
    return [
        frame for frame in _launcher_frames() if frame.f_code.co_name == "get_or_create_head_node"
    ]


def in_ray_up() -> bool:
    return bool(_ray_up_frames())


def restarts_ray() -> bool:
    """Whether this is `ray up` without --no-restart."""
    return any(frame.f_locals.get("no_restart") is False for frame in _ray_up_frames())


def only_restarts() -> bool:
    """Whether this is `ray up --restart-only`, which runs no setup command."""
    return any(frame.f_locals.get("restart_only") for frame in _ray_up_frames())


def launched_file() -> tuple[str, dict[str, Any]] | None:
    """The file that `ray up` was given, and the keys that its flags override."""
    for frame in _launcher_frames():
        if frame.f_code.co_name == "create_or_update_cluster" and "config_file" in frame.f_locals:
            keys = ("min_workers", "max_workers", "cluster_name")
            flags = {key: frame.f_locals.get(f"override_{key}") for key in keys}
            given = {key: value for key, value in flags.items() if value is not None}
            return frame.f_locals["config_file"], given
    return None


def keep_config_cache_private() -> None:
    """Ray is about to write the cluster file, with its secrets, where every user could read it.

    It writes into a file that is there, and takes one without a version for out of date.
    """
    for frame in _launcher_frames():
        path = frame.f_code.co_name == "_bootstrap_config" and frame.f_locals.get("cache_key")
        if path and not frame.f_locals.get("no_config_cache"):
            with (
                contextlib.suppress(FileExistsError),  # Another `ray` command has made it.
                open(path, "x", opener=store.open_private) as file,
            ):
                file.write("{}")


def in_ray_down() -> bool:
    """Ray 2.52 has no `nodes_for_teardown`, so `ray down` asks for the nodes that are running."""
    return any(frame.f_code.co_name == "remaining_nodes" for frame in _launcher_frames())


def skip_teardown_pause(speedups_off: Collection[str]) -> None:
    speedup, commands = adaptations.QUICK_TEARDOWN, sys.modules.get(_COMMANDS)
    if commands and speedup.applies() and not speedup.is_off_in(speedups_off):
        vars(commands)["POLL_INTERVAL"] = 0

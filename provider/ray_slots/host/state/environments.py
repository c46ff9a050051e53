"""Where the nodes of a host keep the environments and the `working_dir`s that they share."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import shlex
import shutil
import sys

from ray_slots.model.spec import HostSettings
from ray_slots.protocol.codec import digest
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.protocol.paths import WORKING_DIRS, host_dir
from ray_slots.system import envvars, store, working_dirs
from ray_slots.system.errors import HostError

_IN_A_CONTAINER = "/var/tmp"  # Its own, which goes with it.


def _folder(settings: HostSettings, place: str) -> str:
    own = host_dir(settings)
    if not place:
        return os.path.join(own, "environments")
    place = os.path.join(os.path.expanduser("~"), os.path.expanduser(place))
    return os.path.join(place, f"ray-slots-environments-{digest(own)}")


def path_prefix(spec: NodeSpec) -> str:
    """In `ray start`. As on plain Ray, an environment serves one run of a cluster."""
    order = spec.launch.order
    folder = _folder(spec.settings, _IN_A_CONTAINER if order else spec.settings.temp_dir)
    os.makedirs(folder, 0o700, exist_ok=True)
    if os.lstat(folder).st_uid != os.getuid():
        raise HostError(f"{folder} belongs to another user; remove it, or set `temp_dir`")
    if os.statvfs(folder).f_flag & os.ST_NOEXEC:
        raise HostError(f"no program may run from {folder}; set `temp_dir`")
    if shlex.quote(folder) != folder:
        raise HostError(f"Ray cannot enter an environment in {folder}; set a plainer `temp_dir`")
    return os.path.join(folder, digest(spec.node.epoch, sys.executable, spec.node.container))


def working_dirs_folder(spec: NodeSpec) -> str:
    """Of one run of a cluster, and of one user: images may have several."""
    run = spec.launch.recipe.head.epoch if spec.launch.recipe else _heads_epoch()
    return os.path.join(host_dir(spec.settings), WORKING_DIRS, digest(run, os.getuid())[:8])


def _heads_epoch() -> str:
    return str(json.loads(store.text(os.environ[envvars.PLAN]))["epoch"])


def remove_all(settings: HostSettings) -> None:
    """But for the `working_dir`s in which something was saved."""
    with contextlib.suppress(PermissionError):  # A container's user has made it.
        working_dirs.remove_unchanged(f"{glob.escape(host_dir(settings))}/{WORKING_DIRS}/*/*")
    shutil.rmtree(_folder(settings, settings.temp_dir), ignore_errors=True)

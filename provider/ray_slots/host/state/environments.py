"""Where the nodes of a host keep the `pip` and `uv` environments that they share."""

from __future__ import annotations

import os
import shlex
import shutil
import sys

from ray_slots.model.spec import HostSettings
from ray_slots.protocol.codec import digest
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.protocol.paths import host_dir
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


def remove_all(settings: HostSettings) -> None:
    shutil.rmtree(_folder(settings, settings.temp_dir), ignore_errors=True)

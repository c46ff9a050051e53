"""The folders that a host shares with a cluster's containers, at the same paths.

The image's user need not be ours. So each is open to all, and sits in a folder that is ours alone.
A mount gets past that folder, and nobody else on the host does.
"""

from __future__ import annotations

import contextlib
import glob
import os

from ray_slots.host.boot import Unsafe, private_dir, users_folder
from ray_slots.model.spec import HostSettings
from ray_slots.protocol.codec import digest
from ray_slots.protocol.paths import host_dir
from ray_slots.system import programs, store
from ray_slots.system.errors import HostError

# What a node's processes use of the cluster's folder. The head's keys are not among it.
_FOLDERS = ("private", "slots", "slots/*", "jobs", "working-dirs")
_FILES = ("log", "private/*", "slots/*/log")


def _share_in(place: str, settings: HostSettings) -> str:
    # The paths of Ray's sockets leave room for only six characters here.
    name = digest(host_dir(settings))[:6]
    return os.path.join(users_folder(place), name)


def for_nodes(settings: HostSettings) -> str:
    return _share_in("/tmp", settings)


def for_temp_dir(settings: HostSettings) -> str:
    return _share_in(settings.temp_dir, settings) if settings.temp_dir else ""


def _own(settings: HostSettings) -> list[str]:
    return list(dict.fromkeys(filter(None, [for_nodes(settings), for_temp_dir(settings)])))


def mounted(settings: HostSettings) -> list[str]:
    return [host_dir(settings), *_own(settings)]


def open_up(settings: HostSettings) -> None:
    for folder in _own(settings):
        try:
            private_dir(os.path.dirname(folder))
        except Unsafe as error:
            raise HostError(str(error)) from None
    for folder in mounted(settings):
        os.makedirs(folder, exist_ok=True)
        store.begin_sharing(folder)
    for patterns, fits, mode in (
        (_FOLDERS, os.path.isdir, store.OPEN_TO_ALL),
        (_FILES, os.path.isfile, 0o666),
    ):
        for pattern in patterns:
            for path in glob.glob(os.path.join(glob.escape(host_dir(settings)), pattern)):
                with contextlib.suppress(OSError):  # It is a container's own, or has just gone.
                    if fits(path) and not os.path.islink(path):
                        os.chmod(path, mode)


def open_code() -> None:
    """Containers get it read-only."""
    for folder, _, names in os.walk(programs.CODE_DIR):
        os.chmod(folder, 0o755)
        for name in names:
            with contextlib.suppress(FileNotFoundError):  # Python was writing its bytecode.
                os.chmod(os.path.join(folder, name), 0o644)


def remove_if_empty(settings: HostSettings) -> None:
    for folder in _own(settings):
        with contextlib.suppress(OSError):  # It is in use, or was never made.
            store.remove_share_if_empty(folder)

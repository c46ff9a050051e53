"""Whether a node is alive, for those who cannot see its socket.

Sockets belong to a network namespace, so from a sandbox every node looks gone. A lock on a file
beside the record can be seen by all who can see the record, and lasts as long as its holders do.
"""

from __future__ import annotations

import fcntl
import glob
import os
from typing import BinaryIO

from ray_slots.system import store


def _path(slot_directory: str, scope: str) -> str:
    return os.path.join(slot_directory, f"alive-{scope.rpartition('/')[2]}")


def hold(slot_directory: str, scope: str) -> BinaryIO:
    """The file for a node's guard and supervisor to keep open."""
    store.write_private(path := _path(slot_directory, scope), b"")
    file = open(path, "rb")  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_EX)
    return file


def clear(slot_directory: str, scope: str) -> None:
    store.remove(_path(slot_directory, scope))


def _is_held(path: str) -> bool:
    try:
        with open(path, "rb") as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return True
    except FileNotFoundError:
        return False
    return False


def _paths(slot_directory: str) -> list[str]:
    found = glob.glob(_path(glob.escape(slot_directory), "*"))
    return sorted(path for path in found if not path.endswith(".tmp"))


def held(slot_directory: str) -> list[str]:
    """The last part of the id of each node that is alive."""
    return [path.rpartition("-")[2] for path in _paths(slot_directory) if _is_held(path)]


def abandoned(slot_directory: str) -> list[str]:
    """The last part of the id of each node that nobody has cleaned up after."""
    return [path.rpartition("-")[2] for path in _paths(slot_directory) if not _is_held(path)]


def is_alive(slot_directory: str, scope: str) -> bool:
    return _is_held(_path(slot_directory, scope))

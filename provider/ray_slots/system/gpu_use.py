"""Which of a node's GPUs its running work can see, and which the node has handed on.

Each GPU has a file in the node's folder. Work holds a shared lock on it while it can see the GPU,
and the file is not empty once the GPU has been handed on. Work locks and then looks, and the
supervisor writes and then tries the lock, so one of the two always notices the other.

Workers load this by its path, so it imports nothing of ours.
"""

from __future__ import annotations

import fcntl
import os
from typing import BinaryIO


def path(node_directory: str, position: int) -> str:
    """`position` is the GPU's place in the node's CUDA_VISIBLE_DEVICES."""
    return os.path.join(node_directory, f"gpu-{position}")


def begin(node_directory: str, position: int) -> BinaryIO | None:
    """The file to keep open while the GPU is in sight. None if it has been handed on."""
    file = open(path(node_directory, position), "rb", buffering=0)  # noqa: SIM115
    fcntl.flock(file, fcntl.LOCK_SH)
    if file.read(1):
        file.close()
        return None
    return file


def mark_handed_on(node_directory: str, position: int) -> None:
    os.truncate(path(node_directory, position), 1)


def is_in_sight(node_directory: str, position: int) -> bool:
    with open(path(node_directory, position), "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False

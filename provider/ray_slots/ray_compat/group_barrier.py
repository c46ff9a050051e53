"""Keeps tasks off a new node that a placement group can already be given.

Ray places a group only once all of its nodes have come, and waiting tasks would take the first.
The GCS, which places groups, knows a node as soon as it registers. Other raylets, which place
tasks, know it only from its first report. Between the two, the raylet writes a file of debugging
figures. If that file is a named pipe, the raylet waits there until the pipe is read.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

from ray_slots.ray_compat import ray_node

_FILE = "debug_state.txt"
_OPENING_S = 0.05  # For a raylet that has looked the name up, and has yet to open the pipe.


@contextlib.contextmanager
def raised(raylet: list[str]) -> Iterator[None]:
    """Enter this before the raylet starts."""
    path = os.path.join(ray_node.flags(raylet)["--log_dir"], _FILE)
    os.mkfifo(path)
    try:
        yield
    finally:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
            os.unlink(path)
            time.sleep(_OPENING_S)
            os.set_blocking(pipe.fileno(), True)
            pipe.read()

"""Why one of Ray's processes ended, from how it exited and from what it wrote."""

from __future__ import annotations

import os
import signal

from ray_slots.model.nodes import Ending
from ray_slots.ray_compat import session
from ray_slots.system import store


def of_status(code: int | None) -> str:
    """From an exit code, negative for a signal."""
    if code is None:  # It was still the child of `ray start`.
        return "exited, or was killed, as it was starting"
    if code >= 0:
        return f"exited with {code}"
    suspects = (
        " (by a person, or by the kernel for want of memory)" if code == -signal.SIGKILL else ""
    )
    return f"was killed by signal {-code}{suspects}"


def of_raylet(node_directory: str) -> Ending | None:
    path = os.path.join(session.logs(node_directory), session.RAYLET_LOG)
    return session.why_raylet_ended(store.tail(path, 2**17).decode(errors="replace"))

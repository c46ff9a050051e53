"""Ray's memory monitor, which is turned off on every node.

It reads the whole host, so when one slot fills that, every raylet would kill a worker of its own.
Only that monitor can give a caller an `OutOfMemoryError`, and Ray has no call that sets it off.
"""

from __future__ import annotations

import os
from collections.abc import Mapping

from ray_slots.ray_compat import session
from ray_slots.system import envvars, store

_THRESHOLD = "RAY_memory_usage_threshold"
_PERIOD = "RAY_memory_monitor_refresh_ms"
_KERNELS_SCORE = "RAY_worker_oom_score_adjustment"
_USUAL_THRESHOLD = "0.95"


def for_ray_start(env: Mapping[str, str], is_head: bool) -> dict[str, str]:
    """What to add to `env`. The user's settings for Ray's monitor become those of ours."""
    is_watched = not is_head and env.get(_PERIOD) != "0"
    threshold = env.get(_THRESHOLD) or _USUAL_THRESHOLD
    return {
        _PERIOD: "0",
        # With Ray's 1000, the kernel would kill every worker before whatever has filled the host.
        _KERNELS_SCORE: env.get(_KERNELS_SCORE, "0"),
        envvars.MEMORY_THRESHOLD: threshold if is_watched else "",
    }


def threshold(raylets_env: Mapping[str, str]) -> float | None:
    """The part of its memory above which the host is short. None if nothing is to be killed."""
    given = raylets_env.get(envvars.MEMORY_THRESHOLD)
    return float(given) if given else None


def tell_drivers(node_directory: str, text: str) -> None:
    """The node's log monitor sends this file to every driver, as it does Ray's own such notice."""
    path = os.path.join(session.logs(node_directory), "raylet.err")
    store.append(path, f"ray-slots: {text}\n".encode())

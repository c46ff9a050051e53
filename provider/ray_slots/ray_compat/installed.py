"""What the installed Ray takes in a cluster file, and what it calls a GPU."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import json
import os
from collections.abc import Collection
from typing import Any

from ray_slots.ray_compat import adaptations
from ray_slots.ray_compat.package import package_folder

# The node types that Ray adds to a file that has none.
PLACEHOLDER_TYPES = (
    *("ray.head.default", "ray.worker.default"),
    *("ray-legacy-head-node-type", "ray-legacy-worker-node-type"),  # With the older keys.
)


@functools.cache
def cluster_schema() -> dict[str, Any]:
    """Ray's keys are checked with Ray's own schema, so that `check` and `ray up` agree."""
    with open(os.path.join(package_folder(), "autoscaler", "ray-schema.json")) as file:
        return dict(json.load(file))


def _nvidia_manager() -> Any:
    module = importlib.import_module("ray._private.accelerators.nvidia_gpu")
    return module.NvidiaGPUAcceleratorManager


def accelerator_type(models: Collection[str | None]) -> str | None:
    """What this Ray calls these GPU models, if it has one name for all. This imports Ray."""
    if not models or None in models or not adaptations.GPU_NAMES.applies():
        return None
    names = set(map(_nvidia_manager()._gpu_name_to_accelerator_type, set(models)))
    return names.pop() if len(names) == 1 else None


def name_accelerator(models: Collection[str | None]) -> None:
    """Ray asks NVML for the name of GPU 0, whichever GPU the node has and even if 0 is lost."""
    if adaptations.GPU_NAMES.applies():
        name = accelerator_type(models)
        _nvidia_manager().get_current_node_accelerator_type = staticmethod(lambda: name)

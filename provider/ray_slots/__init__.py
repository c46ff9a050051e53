"""A Ray autoscaler node provider that shares out a fixed set of GPUs, one slot at a time."""

from __future__ import annotations

import importlib

from ray_slots.model.release import VERSION

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ray_slots.node_provider import StaticSlotNodeProvider
    from ray_slots.stages.api import (
        create_instance,
        list_instances,
        pick_instance,
        reclaim_instance,
    )

__version__ = VERSION
__all__ = [
    "StaticSlotNodeProvider",
    "create_instance",
    "list_instances",
    "pick_instance",
    "reclaim_instance",
]


def __getattr__(name: str) -> object:
    # Lazy, because hosts import this package with nothing but the standard library.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "node_provider" if name == "StaticSlotNodeProvider" else "stages.api"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)

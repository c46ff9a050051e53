"""A placement group of one bundle, for an actor of ours that waiting tasks would otherwise pass.

A raylet serves its kinds of waiting work in an order that is fixed by chance, so a stream of tasks
can keep an actor waiting for ever. A group is placed on a new node before any task hears of it.
"""

from __future__ import annotations

import contextlib
import importlib
from collections.abc import Mapping
from typing import Any

from ray_slots.model.demand import IMPLICIT_RESOURCE

OURS_LABEL = "ray-slots/reserved"  # No node has it. Such a group's selector says so, as its mark.


def _groups() -> Any:
    return importlib.import_module("ray.util.placement_group")


def options(
    name: str, resources: Mapping[str, float], selector: Mapping[str, str], is_reserved: bool
) -> dict[str, Any]:
    """For a detached actor with these resources. If it `is_reserved`, `release` it in the end."""
    custom = dict(resources)
    usual = {
        "name": name,
        "lifetime": "detached",
        "num_cpus": custom.pop("CPU", 0),
        "num_gpus": custom.pop("GPU", 0),
        "memory": custom.pop("memory", 0),
        "resources": custom,
    }
    if not is_reserved:
        return {**usual, "label_selector": dict(selector)}
    group = _find(name) or _groups().placement_group(
        [{key: n for key, n in resources.items() if not key.startswith(IMPLICIT_RESOURCE)}],
        name=name,
        lifetime="detached",
        bundle_label_selector=[{**selector, OURS_LABEL: "!any"}],
    )
    # Ray places no bundle that has an implicit resource, but any node grants one to its actor.
    with_marks = _groups().PlacementGroup(group.id, bundle_cache=[dict(resources)])
    strategies = importlib.import_module("ray.util.scheduling_strategies")
    strategy = strategies.PlacementGroupSchedulingStrategy(with_marks, 0)
    return {**usual, "scheduling_strategy": strategy}


def _find(name: str) -> Any:
    with contextlib.suppress(ValueError):  # There is none.
        return _groups().get_placement_group(name)
    return None


def names() -> list[str]:
    """Of all groups that have not been removed."""
    groups = _groups().placement_group_table().values()
    return [group["name"] for group in groups if group["state"] != "REMOVED"]


def release(name: str) -> None:
    if group := _find(name):
        _groups().remove_placement_group(group)

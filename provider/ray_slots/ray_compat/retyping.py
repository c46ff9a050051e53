"""Giving a raylet another type than the one that `ray start` has worked its command out for."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import TypeVar

from ray_slots.model.nodes import Launch
from ray_slots.ray_compat import variables
from ray_slots.system import envvars

_RESOURCES, _LABELS = "--static_resource_list=", "--labels="
_OF_THE_SLOT = ("accelerator_type:", "ray.io/")  # Ray finds these itself, whatever the type.
T = TypeVar("T")


def environment(launch: Launch) -> dict[str, str]:
    assert launch.recipe
    own = {envvars.TYPE: launch.type, envvars.NODE_ID: launch.node_id}
    offered = variables.offering(launch.recipe.offer.resources, launch.recipe.offer.labels)
    return {**own, **variables.identity(launch.node_id, launch.type), **offered}


def _swapped(has: Mapping[str, T], old: Mapping[str, object], new: Mapping[str, T]) -> dict[str, T]:
    kept = {k: v for k, v in has.items() if k not in old or k.startswith(_OF_THE_SLOT)}
    return {**kept, **new}


def raylet(command: list[str], was: Launch, now: Launch) -> list[str]:
    assert was.recipe and now.recipe
    words = []
    for word in command:
        if word.startswith(_RESOURCES):
            parts = word.removeprefix(_RESOURCES).split(",")
            has: dict[str, object] = dict(zip(parts[::2], parts[1::2]))
            amounts = _swapped(has, was.recipe.offer.resources, now.recipe.offer.resources)
            word = _RESOURCES + ",".join(f"{name},{amount}" for name, amount in amounts.items())
        elif word.startswith(_LABELS):
            labels = {"ray.io/node-group": now.type, **now.recipe.offer.labels}
            given = json.loads(word.removeprefix(_LABELS))
            word = _LABELS + json.dumps(_swapped(given, was.recipe.offer.labels, labels))
        words.append(word)
    return words

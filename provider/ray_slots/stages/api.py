"""Stage instances, for any process that is connected to the cluster."""

from __future__ import annotations

import collections
import itertools
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import ray
from ray.exceptions import RayTaskError

from ray_slots.policy.instances import PICKERS_CACHE_S

logger = logging.getLogger("ray_slots")
NAMESPACE = "ray-slots"
CONTROLLER = "stages"
_READS = ("ready", "ready_after_rollout")  # Safe to repeat if the controller restarts.
_pools: dict[str, tuple[float, list[InstanceInfo]]] = {}
_turns: dict[str, Iterator[int]] = collections.defaultdict(itertools.count)


@dataclass(frozen=True)
class InstanceInfo:
    type: str
    address: str
    slot: str
    rank: int
    version: str = ""
    age_s: float = field(default=0, compare=False)
    requests: int | None = field(default=None, compare=False)  # In flight, if it has a route.
    forked: bool = field(default=False, compare=False)  # From a preload.
    why_fresh: str = field(default="", compare=False)


def ask(method: str, *arguments: object) -> Any:
    if not ray.is_initialized():
        raise RuntimeError('this process is not connected; call ray.init(address="auto") first')
    try:
        controller = ray.get_actor(CONTROLLER, NAMESPACE)
    except ValueError:
        raise ValueError(
            "this cluster has no stage types; add `provider.stages` and run `ray up --no-restart`"
        ) from None
    call = getattr(controller, method).options(max_task_retries=3 if method in _READS else 0)
    try:
        return ray.get(call.remote(*arguments))
    except RayTaskError as error:
        raise error.cause from None


def create_instance(type: str) -> str:
    """Start the type's service on an idle slot, and return `host:port` once it accepts.

    Raises ValueError for an unknown type, and RuntimeError if no slot is idle or the start fails.
    """
    address = str(ask("create", type))
    _pools.pop(type, None)
    return address


def reclaim_instance(type: str, address: str | None = None) -> str:
    """Stop an instance, by default the newest, and give its slot back. Returns its address.

    Raises RuntimeError for a wrong type, or if there is nothing to reclaim.
    """
    reclaimed, was_there = ask("reclaim", type, address)
    if not was_there:
        logger.warning("The %s instance at %s was already reclaimed.", type, reclaimed)
    return str(reclaimed)


def list_instances(type: str | None = None) -> list[InstanceInfo]:
    """The instances that are ready for requests, oldest first."""
    return list(ask("ready", type))


def pick_instance(type: str) -> str:
    """The address of a ready instance, in turn. Cheap enough to call for every request.

    If a rollout has left the stage without one for a moment, this waits.
    """
    read_at, pool = _pools.get(type, (0, []))
    if not pool or time.monotonic() - read_at > PICKERS_CACHE_S:
        read_at, pool = _pools[type] = time.monotonic(), list_instances(type)
    if not pool:
        pool = ask("ready_after_rollout", type)
    if not pool:
        raise RuntimeError(f"no {type} instance is ready; create one, or give the stage `scale`")
    return pool[next(_turns[type]) % len(pool)].address

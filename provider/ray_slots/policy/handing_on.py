"""The next step for a node that is to give up GPUs. Nothing on it is ever ended for that.

Ray has two ways to keep work off a node's GPUs, and neither is enough alone.

A **placeholder** is an actor that takes one GPU as soon as that is free, and says which. Nothing
else notices it, and it gets the GPU before a placement group does. But a task or an actor that
waits at the node may be faster.

A **drain** stops those. But a group can start no more tasks there, Ray Serve moves its replicas,
and the raylet ends once it is idle, whatever its workers own. So a placeholder comes first, if
only one without a GPU, and stays until nothing needs the node.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ray_slots.model.demand import Actor, ActorRole, Demand, DemandKind, RayNode, Workers
from ray_slots.model.nodes import Node
from ray_slots.policy.scheduling import fitting

_RAYS_ROUNDING = 1e-3


class Contents(NamedTuple):
    """Of one node."""

    in_ray: RayNode
    actors: Sequence[Actor]
    workers: Workers

    @property
    def placeholders(self) -> list[Actor]:
        return [actor for actor in self.actors if actor.role is ActorRole.PLACEHOLDER]

    @property
    def placeholders_gpus(self) -> set[int]:
        return {position for actor in self.placeholders for position in actor.gpu_positions}

    @property
    def work(self) -> list[str]:
        """What runs there, or is about to, in words."""
        others = [actor for actor in self.actors if actor.role is not ActorRole.PLACEHOLDER]
        found = {
            "an actor": any(actor.is_alive for actor in others),
            "an actor that has yet to start": any(not actor.is_alive for actor in others),
            "a placement group": self.in_ray.has_group,
            "a task": self.workers.has_task or (self._has_a_lease and not others),
            "a driver": self.workers.has_driver,
        }
        return [what for what, is_there in found.items() if is_there]

    @property
    def _has_a_lease(self) -> bool:
        """Whose worker may still be starting, or be between two tasks."""
        in_ray = self.in_ray
        placeholders = sum(actor.uses_the_slot for actor in self.placeholders)
        is_used = in_ray.used("CPU") > 0 or in_ray.used("GPU") > placeholders or in_ray.is_fetching
        return is_used and not in_ray.has_group

    @property
    def reasons_to_stay(self) -> list[str]:
        found = {
            "a worker that owns objects, tasks or actors": self.workers.has_owner,
            "objects in its store": self.in_ray.has_objects,
        }
        return [*self.work, *(what for what, is_there in found.items() if is_there)]


class Steps(NamedTuple):
    """All of them are safe to repeat."""

    gpu_placeholders: int = 0  # How many there should be. 0 if none is missing.
    needs_anchor: bool = False  # A placeholder without a GPU.
    drain: bool = False
    hand_on: tuple[str, ...] = ()
    dismiss: tuple[str, ...] = ()  # The ids of placeholders.


def can_simply_end(contents: Contents) -> bool:
    """Its raylet is then asked to, and declines if work has come since."""
    return contents.in_ray.is_idle and not contents.reasons_to_stay


def next_steps(node: Node, contents: Contents, demands: Sequence[Demand]) -> Steps:
    """For a node that has been told how many GPUs it `keeps`."""
    in_ray = contents.in_ray
    steps = (
        _while_draining(node, contents) if in_ray.is_draining else _close(node, contents, demands)
    )
    is_about_to_end = not (contents.reasons_to_stay or (node.keeps and not in_ray.is_draining))
    has_asked_for_type = in_ray.used(node.type) > _RAYS_ROUNDING  # Such work has every GPU.
    return steps._replace(hand_on=()) if is_about_to_end or has_asked_for_type else steps


def _close(node: Node, contents: Contents, demands: Sequence[Demand]) -> Steps:
    assert node.shape and node.keeps is not None
    placeholders = contents.placeholders
    hand_on = _still_held(node, contents.placeholders_gpus)
    if node.keeps == 0 and (not contents.work or _needs_drain(node, contents, demands)):
        is_anchored = any(actor.is_alive for actor in placeholders)
        has_anchor = not all(actor.uses_the_slot for actor in placeholders)
        return Steps(
            needs_anchor=not (is_anchored or has_anchor), drain=is_anchored, hand_on=hand_on
        )
    wanted = len(node.shape.gpus) - node.keeps
    are_missing = sum(actor.uses_the_slot for actor in placeholders) < wanted
    return Steps(gpu_placeholders=wanted if are_missing else 0, hand_on=hand_on)


def _needs_drain(node: Node, contents: Contents, demands: Sequence[Demand]) -> bool:
    """Whether work waits for the GPUs that are in use, and a drain would do no harm."""
    in_ray = contents.in_ray
    if in_ray.has_group or any(actor.role.is_endless for actor in contents.actors):
        return False
    if "GPU" not in in_ray.total.resources:  # There is nothing for a placeholder to take.
        return True
    is_on_gpus = bool(contents.workers.gpu_use.keys() - contents.placeholders_gpus)
    has_queue = any(
        bundle.uses_the_slot and fitting.fits(bundle, in_ray.total)
        for demand in demands
        if demand.kind is DemandKind.TASKS
        for bundle in demand.bundles
    )
    return has_queue and (is_on_gpus or in_ray.used(node.type) > _RAYS_ROUNDING)


def _while_draining(node: Node, contents: Contents) -> Steps:
    is_needed = bool(contents.work) or contents.workers.has_owner
    dismiss = () if is_needed else tuple(actor.id for actor in contents.placeholders)
    free = contents.placeholders_gpus
    # No more are given out. But a worker between two tasks shows none, so the sums have to agree.
    gpu_use = contents.workers.gpu_use
    if node.shape and abs(contents.in_ray.used("GPU") - sum(gpu_use.values())) < _RAYS_ROUNDING:
        free |= set(range(len(node.shape.gpus))) - gpu_use.keys()
    return Steps(hand_on=_still_held(node, free), dismiss=dismiss)


def _still_held(node: Node, positions: set[int]) -> tuple[str, ...]:
    launched_with = enumerate(node.shape.gpus if node.shape else ())
    return tuple(gpu for at, gpu in launched_with if at in positions and gpu in node.gpus)

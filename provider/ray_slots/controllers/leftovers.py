"""Ends what the present plan does not include, and lets go of hosts that have left it."""

from __future__ import annotations

import functools

from ray_slots.controllers.context import Context
from ray_slots.model.nodes import Node
from ray_slots.policy import leftovers
from ray_slots.protocol import calls, paths
from ray_slots.ray_compat.cluster_state import ClusterState


class LeftoversController:
    def __init__(self, context: Context, ray: ClusterState, has_scheduler: bool) -> None:
        self._context = context
        self._ray = ray
        self._has_scheduler = has_scheduler
        self._written: list[str] | None = None

    def step(self) -> None:
        context, plan = self._context, self._context.plan
        removed = []
        for host in context.fleet.reachable():
            reported = context.cache.snapshot(host).slots
            for status in reported:
                if status.name == plan.fleet.head_slot:
                    continue
                slot = context.cache.slot(status.name)
                contents = leftovers.RemovedNode()
                if status.node and leftovers.is_removed(status, slot):
                    removed.append(status.name)
                    contents = self._contents(status.node)
                for action in leftovers.decide(status, slot, plan.epoch, contents):
                    context.act(action)
            if not (reported or host in plan.fleet.hosts or host in context.cleaned):
                context.ask(host, calls.ClearCluster(), functools.partial(self._finish, host))
        # A VM may still have to be stopped, which takes its link.
        for host in context.cleaned.copy() - context.fleet.power.keys():
            context.fleet.connections[host].close()
        if removed != self._written:
            context.write(paths.REMOVED_SLOTS_FILE, "\n".join(removed))
            self._written = removed

    def _contents(self, node: Node) -> leftovers.RemovedNode:
        in_ray = self._ray.read().nodes.get(node.id)
        if in_ray is None:
            return leftovers.RemovedNode()
        roles = {actor.role for actor in self._ray.actors() if actor.node == in_ray.id}
        needs_drain = any(role.is_endless for role in roles) or not self._has_scheduler
        return leftovers.RemovedNode(in_ray.has_group, needs_drain)

    def _finish(self, host: str) -> None:
        done = functools.partial(self._context.cleaned.add, host)
        self._context.ask(host, calls.RemoveContainers(""), done)

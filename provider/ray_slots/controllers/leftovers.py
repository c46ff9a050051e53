"""Ends what the present plan does not include, and lets go of hosts that have left it."""

from __future__ import annotations

import functools

from ray_slots.controllers.context import Context
from ray_slots.policy import leftovers
from ray_slots.protocol import calls


class LeftoversController:
    def __init__(self, context: Context) -> None:
        self._context = context

    def step(self) -> None:
        context, plan = self._context, self._context.plan
        for host in context.fleet.reachable():
            reported = context.cache.snapshot(host).slots
            for status in reported:
                if status.name == plan.fleet.head_slot:
                    continue
                for action in leftovers.decide(status, context.cache.slot(status.name), plan.epoch):
                    context.act(action)
            if not (reported or host in plan.fleet.hosts or host in context.cleaned):
                context.ask(host, calls.ClearCluster(), functools.partial(self._finish, host))
        # A VM may still have to be stopped, which takes its link.
        for host in context.cleaned.copy() - context.fleet.power.keys():
            context.fleet.connections[host].close()

    def _finish(self, host: str) -> None:
        done = functools.partial(self._context.cleaned.add, host)
        self._context.ask(host, calls.RemoveContainers(""), done)

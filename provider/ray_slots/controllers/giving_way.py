"""Has nodes give way, in the background, by the steps of `policy/handing_on.py`.

A node's host records that it has been told to, so a new autoscaler goes on where the last one was.
"""

from __future__ import annotations

import collections
import logging
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ray_slots import metrics
from ray_slots.controllers.context import Context
from ray_slots.controllers.drivers import Drivers, Unmovable
from ray_slots.model.demand import Activity, Demand, RayNode
from ray_slots.model.nodes import NodeView
from ray_slots.policy import handing_on
from ray_slots.policy.handing_on import Contents
from ray_slots.policy.scheduling.decision import Decision, GiveWay
from ray_slots.policy.scheduling.observation import Observation
from ray_slots.protocol import calls
from ray_slots.ray_compat.cluster_state import ClusterState
from ray_slots.system.errors import describe

logger = logging.getLogger(__name__)
_REPORTED_S = 0.1  # Until Ray's state shows what was done.
_LONGEST_PAUSE_S = 5.0
_UNMOVABLE_S = 60.0  # Then it is tried again.
_MOST_STORING = 8  # On one host. The results of any more are moved to the head.


class _Look(NamedTuple):
    """The last one at a node. While nothing changes, the next ones grow further apart."""

    seen: object
    unchanged_since: float
    at: float


def _too_many(nodes: Sequence[NodeView], in_ray: Mapping[str, RayNode]) -> set[str]:
    """On each host, the oldest of those that linger only for the results that they hold."""
    by_host = collections.defaultdict(list)
    for view in sorted(nodes, key=lambda view: -view.node.claimed_at):
        node = in_ray.get(view.node.id)
        if node and node.activity is Activity.STORING and not view.node.gpus:
            by_host[view.host].append(view.node.id)
    return {node_id for storing in by_host.values() for node_id in storing[_MOST_STORING:]}


class GivingWay:
    def __init__(self, context: Context, ray: ClusterState, drivers: Drivers) -> None:
        self._context = context
        self._runtime = context.runtime
        self._ray = ray
        self._drivers = drivers
        # These three are by node id.
        self._under_way: set[str] = set()
        self._looks: dict[str, _Look] = {}
        self._remarks: dict[str, str] = {}
        self._is_evacuating = False

    @property
    def remarks(self) -> dict[str, str]:
        return self._remarks.copy()

    def follow(self, decision: Decision, observed: Observation) -> None:
        for by_node in (self._looks, self._remarks):
            for ended in by_node.copy().keys() - observed.nodes.keys():
                del by_node[ended]
        for order in sorted(decision.give_way, key=lambda order: order.keeps):
            view = observed.nodes.get(order.node_id)
            in_ray = observed.ray.nodes.get(order.node_id)
            if not (view and in_ray):
                continue
            if view.node.keeps is None or order.keeps < view.node.keeps:
                self._spawn(view, self._begin, in_ray, order)

        told = [view for view in observed.nodes.values() if view.node.keeps is not None]
        too_many = _too_many(told, observed.ray.nodes)
        for view in told:
            in_ray = observed.ray.nodes.get(view.node.id)
            if in_ray and self._is_due(view, in_ray):
                is_one_too_many = view.node.id in too_many
                self._spawn(view, self._go_on, in_ray, observed.ray.demands, is_one_too_many)

    def _is_due(self, view: NodeView, in_ray: RayNode) -> bool:
        if view.node.id in self._under_way:
            return False
        now = self._runtime.now()
        seen = view.node, in_ray.available.get("GPU"), in_ray.is_draining, in_ray.has_group
        last = self._looks.get(view.node.id)
        if last and last.seen == seen:
            pause_s = min((now - last.unchanged_since) / 10, _LONGEST_PAUSE_S)
            if now < last.at + pause_s:
                return False
        since = last.unchanged_since if last and last.seen == seen else now
        self._looks[view.node.id] = _Look(seen, since, now)
        return True

    def _spawn(self, view: NodeView, step: Callable[..., None], *arguments: object) -> None:
        node_id = view.node.id

        def work() -> None:
            try:
                step(view, *arguments)
            except Exception as error:
                if node_id in self._context.cache.live:
                    logger.info(
                        "Node %s will be asked again to give way: %s", node_id, describe(error)
                    )
                self._runtime.sleep(1)
            finally:
                self._runtime.sleep(_REPORTED_S)
                self._under_way.discard(node_id)

        if node_id not in self._under_way:
            self._under_way.add(node_id)
            self._runtime.spawn("giving way", work)

    def _contents(self, view: NodeView, in_ray: RayNode) -> Contents:
        actors = [actor for actor in self._ray.actors() if actor.node == in_ray.id]
        return Contents(in_ray, actors, self._ray.workers(view.node))

    def _tell_host(self, view: NodeView, request: calls.Change[None]) -> None:
        self._context.fleet.connections[view.host].call(request)

    def _begin(self, view: NodeView, in_ray: RayNode, order: GiveWay) -> None:
        if in_ray.is_idle and handing_on.can_simply_end(self._contents(view, in_ray)):
            if self._ray.release(in_ray.id, order.reason):
                self._count(view, "idle", order)
            return
        self._tell_host(
            view, calls.NoteGivingWay(view.slot, view.node.id, order.reason, order.keeps)
        )
        self._count(view, "busy" if in_ray.used("GPU") and not order.keeps else "idle", order)

    def _count(self, view: NodeView, state: str, order: GiveWay) -> None:
        what = f"keep only {order.keeps} GPUs" if order.keeps else "end"
        logger.info("The %s node %s is to %s: %s.", state, view.node.id, what, order.reason)
        metrics.GAVE_WAY.labels(view.node.type, state).inc()

    def _go_on(
        self, view: NodeView, in_ray: RayNode, demands: Sequence[Demand], is_one_too_many: bool
    ) -> None:
        node = view.node
        if in_ray.is_draining and in_ray.activity is Activity.IDLE:  # Its raylet is ending.
            return
        contents = self._contents(view, in_ray)
        if reasons := contents.reasons_to_stay:
            self._remarks[node.id] = f"it stays for {' and '.join(reasons)}"
        status = self._context.cache.status(view.slot)
        reason = status.reason if status else ""
        if handing_on.can_simply_end(contents) and not node.keeps:
            self._ray.release(in_ray.id, reason)
            return
        steps = handing_on.next_steps(node, contents, demands)
        if steps.gpu_placeholders or steps.needs_anchor:
            self._drivers.place(in_ray.id, steps.gpu_placeholders)
        if steps.drain:
            self._ray.drain(in_ray.id, reason)
        if steps.hand_on:
            self._tell_host(view, calls.HandOnGpus(view.slot, node.id, steps.hand_on))
            logger.info("Node %s has handed on GPU %s.", node.id, ", ".join(steps.hand_on))
        for actor_id in steps.dismiss:
            self._ray.kill(actor_id)
        only_stores = in_ray.is_draining and in_ray.activity is Activity.STORING
        # A slot without a GPU cannot be handed on, so its node has to end.
        if only_stores and not node.gpus and (is_one_too_many or not node.handed_on):
            self._evacuate(view, in_ray, contents, reason)

    def _evacuate(self, view: NodeView, in_ray: RayNode, contents: Contents, reason: str) -> None:
        if self._is_evacuating or contents.workers.has_owner or contents.work:
            return
        node_id = view.node.id
        self._is_evacuating = True
        try:
            self._drivers.evacuate(in_ray.id)
            self._context.fleet.terminate([node_id], f"{reason}, and its objects are on the head")
            return
        except Unmovable as cause:
            logger.warning("The objects of node %s cannot be moved: %s", node_id, cause)
        finally:
            self._is_evacuating = False
        self._runtime.sleep(_UNMOVABLE_S)

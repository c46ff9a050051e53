"""The nodes that Ray counts and our hosts have not reported.

If Ray finds more nodes of a type than its limit allows, it chooses some to kill. So a host that has
not been heard from is not empty: what Ray has there counts as running. And a new autoscaler counts
even a node that is dead, until Ray has noticed.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable

from ray.autoscaler import tags

from ray_slots.controllers.context import Context
from ray_slots.model.nodes import Node, node_id_stem
from ray_slots.protocol import paths
from ray_slots.protocol.plan import Plan, read_view
from ray_slots.ray_compat.cluster_state import RayNode
from ray_slots.system import store

logger = logging.getLogger(__name__)
_ASK_S = 1.0
# By then, an earlier autoscaler's last nodes have joined Ray, and Ray has missed its dead ones.
_INHERITANCE_S = 120.0
RayNodes = Callable[[], dict[str, RayNode]]  # By our id for each.


class UnreportedNodes:
    def __init__(self, context: Context, ask_ray: RayNodes) -> None:
        self._is_blind = False
        self.inherited: dict[str, str] = {}  # By id, the types of the nodes from before our start.
        self._context = context
        self._cache = context.cache
        self._ask_ray = ask_ray
        self._has_answered = False
        self._next_at = -math.inf
        earlier = read_view(store.tail(context.path(paths.VIEW_FILE), 2**30).decode())
        is_successor = earlier.epoch == context.plan.epoch
        self._wary_until = context.runtime.now() + _INHERITANCE_S if is_successor else -math.inf

    @property
    def is_uninformed(self) -> bool:
        return not self._has_answered and self._context.runtime.now() < self._wary_until

    @property
    def doubts_silent_hosts(self) -> bool:
        """Whether any of their slots may have a node: Ray cannot say, or one may still join."""
        return self._is_blind or self._context.runtime.now() < self._wary_until

    def update(self) -> None:
        plan, now = self._context.plan, self._context.runtime.now()
        slots = self._cache.unknown_slots()
        is_unsure = slots or not self._has_answered or self.inherited.keys() - self._cache.live
        if not is_unsure or now < self._next_at:
            return
        self._next_at = now + _ASK_S
        try:
            in_ray = self._ask_ray()
        except Exception as error:
            if not self._is_blind:
                logger.warning("Ray cannot say which nodes it has: %r", error)
            self._is_blind = True
            return
        self.inherited = {
            node_id: node.type
            for node_id, node in in_ray.items()
            if node.type in plan.types
            and not node.is_draining
            and (node_id in self.inherited or not self._has_answered)
        }
        self._is_blind, self._has_answered = False, True
        places = {node_id_stem(slot, each): slot for slot in slots for each in slot.types}
        for node_id, node in in_ray.items():
            if slot := places.get(node_id.rpartition("-")[0]):
                self._cache.assume_running(slot, _node(node_id, node.type, node.is_draining, plan))


def _node(node_id: str, node_type: str, is_draining: bool, plan: Plan) -> Node:
    node_tags = {
        tags.TAG_RAY_CLUSTER_NAME: plan.fleet.cluster,
        tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_WORKER,
        tags.TAG_RAY_NODE_STATUS: tags.STATUS_UP_TO_DATE,
        tags.TAG_RAY_USER_NODE_TYPE: node_type,
    }
    return Node(node_id, node_type, epoch=plan.epoch, tags=node_tags, drain_announced=is_draining)

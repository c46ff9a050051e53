"""The nodes that Ray has on a host that has not been heard from. They are listed as running."""

from __future__ import annotations

import logging

from ray.autoscaler import tags

from ray_slots.controllers.context import Context
from ray_slots.model.nodes import Node, node_id_stem
from ray_slots.protocol.plan import Plan
from ray_slots.ray_compat.cluster_state import ClusterState
from ray_slots.system.errors import describe

logger = logging.getLogger(__name__)
_ASK_S = 1.0


class UnreportedNodes:
    def __init__(self, context: Context, ray: ClusterState) -> None:
        self._is_blind = False
        self._context = context
        self._ray = ray
        self._next_at = context.runtime.now()

    def update(self) -> None:
        cache, plan, now = self._context.cache, self._context.plan, self._context.runtime.now()
        if now < self._next_at or not (slots := cache.unknown_slots()):
            return
        self._next_at = now + _ASK_S
        try:
            in_ray = self._ray.read().nodes
        except Exception as error:
            if not self._is_blind:
                logger.warning("Ray cannot say which nodes it has: %s", describe(error))
            self._is_blind = True
            return
        self._is_blind = False
        by_stem = {
            node_id_stem(slot, node_type): slot for slot in slots for node_type in slot.node_types
        }
        for node_id, node in in_ray.items():
            if slot := by_stem.get(node_id.rpartition("-")[0]):
                cache.assume_running(slot, _node(node_id, node.type, plan))


def _node(node_id: str, node_type: str, plan: Plan) -> Node:
    node_tags = {
        tags.TAG_RAY_CLUSTER_NAME: plan.fleet.cluster,
        tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_WORKER,
        tags.TAG_RAY_NODE_STATUS: tags.STATUS_UP_TO_DATE,
        tags.TAG_RAY_USER_NODE_TYPE: node_type,
    }
    return Node(node_id, node_type, epoch=plan.epoch, tags=node_tags)

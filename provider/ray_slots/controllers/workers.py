"""Asks raylets, in the background, for the two things that the scheduler cannot learn from the GCS.

Ray takes a node for idle though one of its workers owns something. And it does not say that a
running task is waiting for one that it has started itself.
"""

from __future__ import annotations

import logging
from typing import NamedTuple

from ray_slots.controllers.context import Context
from ray_slots.model.demand import RayNode, RayState, Workers
from ray_slots.model.nodes import Node, is_head
from ray_slots.policy.scheduling.decision import Decision
from ray_slots.policy.scheduling.observation import Observation
from ray_slots.ray_compat.cluster_state import ClusterState

logger = logging.getLogger(__name__)
_SURELY_IDLE_S = 0.3  # Less may be the gap between two tasks.
_AWAITED_S = 1.0  # Between two readings. A task that has no node in both is really waiting.
_OWNER_S = 5.0
_LAST_SECONDS_S = 2.0
_MOST_AT_ONCE = 16


class _Reading(NamedTuple):
    began_at: float
    workers: Workers | None  # None if the raylet did not answer.
    is_blocked: bool = False


class WorkerWatch:
    def __init__(self, context: Context, ray: ClusterState) -> None:
        self._context = context
        self._runtime = context.runtime
        self._ray = ray
        self._readings: dict[str, _Reading] = {}  # By node.
        self._under_way: set[str] = set()

    @property
    def blocked_nodes(self) -> set[str]:
        return {node_id for node_id, reading in self._readings.copy().items() if reading.is_blocked}

    @property
    def _shortest_idle_timeout_s(self) -> float:
        plan = self._context.plan
        usual_s: float = 60 * plan.ray["idle_timeout_minutes"]
        return min([usual_s, *(own.get("idle_timeout_s", usual_s) for own in plan.types.values())])

    def has_owner(self, ray: RayState) -> dict[str, bool]:
        """For each idle node that has been read since it last had work."""
        return {
            node_id: workers.has_owner or workers.has_driver
            for node_id, in_ray in ray.nodes.items()
            if (workers := self._while_idle(node_id, in_ray))
        }

    def _while_idle(self, node_id: str, in_ray: RayNode) -> Workers | None:
        reading = self._readings.get(node_id)
        idle_since = self._runtime.now() - in_ray.idle_s
        is_current = in_ray.is_idle and reading is not None and reading.began_at > idle_since
        return reading.workers if reading and is_current else None

    def follow(self, decision: Decision, observed: Observation) -> None:
        for ended in self._readings.copy().keys() - observed.nodes.keys():
            del self._readings[ended]
        for node_id, in_ray in observed.ray.nodes.items():
            view = observed.nodes.get(node_id)
            if view is None or is_head(view.slot) or not view.node.ports:
                continue
            is_awaited = node_id in decision.awaited_nodes or node_id in observed.blocked_nodes
            has_room = node_id not in self._under_way and len(self._under_way) < _MOST_AT_ONCE
            if has_room and self._is_due(
                node_id, in_ray, is_awaited, node_id in decision.unneeded_nodes
            ):
                self._under_way.add(node_id)
                self._runtime.spawn("asking a raylet", self._read, view.node, not in_ray.is_idle)

    def _is_due(self, node_id: str, in_ray: RayNode, is_awaited: bool, may_end: bool) -> bool:
        last = self._readings.get(node_id)

        def is_older_than(seconds: float) -> bool:
            return last is None or self._runtime.now() > last.began_at + seconds

        if last and last.workers is None:
            return is_older_than(_OWNER_S) and (is_awaited or in_ray.is_idle)
        if not in_ray.is_idle:
            return is_awaited and is_older_than(_AWAITED_S)
        # A driver can attach to an idle node, as an older Ray's does even on the head's host.
        if may_end and in_ray.idle_s > self._shortest_idle_timeout_s - _LAST_SECONDS_S:
            return is_older_than(_SURELY_IDLE_S)
        if workers := self._while_idle(node_id, in_ray):
            return (workers.has_owner or workers.has_driver) and is_older_than(_OWNER_S)
        return in_ray.idle_s > _SURELY_IDLE_S

    def _read(self, node: Node, with_tasks: bool) -> None:
        began_at = self._runtime.now()
        try:
            workers = self._ray.workers(node, with_tasks)
            last = self._readings.get(node.id)
            before = last.workers.unplaced_tasks if last and last.workers else frozenset()
            is_blocked = not before.isdisjoint(workers.unplaced_tasks)
            self._readings[node.id] = _Reading(began_at, workers, is_blocked)
        except ConnectionError as error:  # It has most often just ended.
            logger.debug("Node %s will be asked again about its workers: %s", node.id, error)
            self._readings[node.id] = _Reading(began_at, None)
        finally:
            self._under_way.discard(node.id)

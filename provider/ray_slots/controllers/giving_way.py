"""Has nodes give way, in the background, and never at the cost of their work."""

from __future__ import annotations

import logging
import os
import subprocess
import sys

from ray_slots import metrics
from ray_slots.controllers.context import Context
from ray_slots.model.demand import Activity, RayNode
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import NodeView
from ray_slots.policy.scheduling.decision import Decision
from ray_slots.policy.scheduling.observation import Observation
from ray_slots.protocol import calls
from ray_slots.ray_compat import adaptations, evacuation
from ray_slots.ray_compat.cluster_state import ClusterState
from ray_slots.system.errors import describe
from ray_slots.system.programs import Program
from ray_slots.system.runtime import REAL

logger = logging.getLogger(__name__)
_UNMOVABLE_S = 30.0  # Then it is tried again.
_REPORTED_S = 0.15  # Until Ray's state shows what was done.
_MOST_EVACUATIONS = 4  # At once. Each is a driver on the head.


class Unmovable(Exception):
    """Why a node's objects cannot be moved."""


class Evacuator:
    """Runs the driver that copies a node's objects to the head. A simulator has its own."""

    def __init__(self, ray_address: str) -> None:
        self._ray_address = ray_address

    def evacuate(self, ray_id: str, reason: str) -> bool:
        """Whether they have been moved. False if the node turns out to have work."""
        if obstacle := adaptations.EVACUATION.obstacle():
            raise Unmovable(obstacle)
        driver = subprocess.Popen(
            [sys.executable, *Program.EVACUATION.arguments, ray_id, reason],
            env={**os.environ, "RAY_ADDRESS": self._ray_address},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        last_line = ""
        for last_line in map(str.strip, driver.stdout or ()):
            if last_line == evacuation.MOVED:
                REAL.spawn("keeping copies", driver.communicate)
                return True
        if driver.wait():
            raise Unmovable(last_line or "the driver that moves them was killed")
        return False


class GivingWay:
    def __init__(self, context: Context, ray: ClusterState, evacuator: Evacuator) -> None:
        self._context = context
        self._runtime = context.runtime
        self._ray = ray
        self._evacuator = evacuator
        # These three are by node id.
        self._under_way: set[str] = set()
        self._evacuating: set[str] = set()
        self._unmovable_until: dict[str, float] = {}

    @property
    def unmovable_nodes(self) -> set[str]:
        now = self._runtime.now()
        return {node_id for node_id, until in self._unmovable_until.copy().items() if now < until}

    def follow(self, decision: Decision, observed: Observation) -> None:
        for node_id, to in decision.give_way:
            view = observed.nodes.get(node_id)
            node = observed.ray.nodes.get(node_id)
            if not (view and node) or node_id in self._under_way:
                continue
            # The stage controller ends a stage's instances, and then gives their node back.
            if view.slot not in observed.idle_stage_slots:
                self._under_way.add(node_id)
                self._runtime.spawn(
                    "giving way", self._give_way, view, node, f"it gave way to {to}"
                )
        for node_id in self._unmovable_until.copy().keys() - observed.nodes.keys():
            del self._unmovable_until[node_id]

    def _give_way(self, view: NodeView, node: RayNode, reason: str) -> None:
        node_id = view.node.id
        try:
            if node.activity is Activity.STORING:
                self._evacuate(view, node, reason)
            elif node.is_draining:
                self._record(view, reason)
            elif node.is_idle:
                if self._ray.release(node.id, reason):
                    self._count(view, "idle", reason)
            elif self._has_only_tasks(view, node) and self._ray.drain(node.id, reason):
                self._count(view, "busy", reason)
                self._record(view, reason)
        except Unmovable as cause:
            logger.warning("The objects of node %s cannot be moved: %s", node_id, cause)
            self._unmovable_until[node_id] = self._runtime.now() + _UNMOVABLE_S
        except Exception as error:
            logger.warning("Node %s will be asked again to give way: %s", node_id, describe(error))
        finally:
            self._runtime.sleep(_REPORTED_S)
            self._under_way.discard(node_id)

    def _has_only_tasks(self, view: NodeView, node: RayNode) -> bool:
        """An actor or a group on a draining node could be moved, or never start."""
        latest = self._ray.read().nodes.get(view.node.id)
        if latest is None or latest.has_group or latest.is_draining:
            return False
        return node.id not in self._ray.nodes_with_actors()

    def _record(self, view: NodeView, reason: str) -> None:
        if view.state is not State.DRAINING:
            self._context.ask(view.host, calls.NoteGivingWay(view.slot, view.node.id, reason))

    def _count(self, view: NodeView, state: str, reason: str) -> None:
        logger.info("The %s node %s is to end: %s.", state, view.node.id, reason)
        metrics.GAVE_WAY.labels(view.node.type, state).inc()

    def _evacuate(self, view: NodeView, node: RayNode, reason: str) -> None:
        if len(self._evacuating) >= _MOST_EVACUATIONS:
            return
        node_id = view.node.id
        self._evacuating.add(node_id)
        try:
            is_moved = self._evacuator.evacuate(node.id, reason)
        finally:
            self._evacuating.discard(node_id)
        if is_moved:
            if not node.is_draining:
                self._count(view, "idle", reason)
            self._context.fleet.terminate([node_id], f"{reason}, and its objects are on the head")

"""Has nodes give way, in the background, and never at the cost of their work."""

from __future__ import annotations

import logging
import os
import subprocess
import sys
from collections.abc import Callable

from ray_slots import metrics
from ray_slots.config.reading import node_types
from ray_slots.controllers.context import Context
from ray_slots.model.demand import Activity, RayNode
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import NodeView, Slot
from ray_slots.policy.scheduling.observed import Decision, Observation
from ray_slots.protocol import calls
from ray_slots.ray_compat import adaptations, evacuation, lottery
from ray_slots.ray_compat.cluster_state import ClusterState
from ray_slots.system.programs import Program
from ray_slots.system.runtime import REAL

logger = logging.getLogger(__name__)
_UNMOVABLE_S = 30.0  # Then it is tried again.
_REPORTED_S = 0.15  # Until Ray's state shows what was done.
_LOTTERY_OPENS_S = 15.0  # At the latest.
_EVACUATIONS = 4  # At once. Each is a driver on the head.
Driver = subprocess.Popen[str]


class Helpers:
    """The two short-lived drivers that this takes. A simulator has its own."""

    def __init__(self, ray: ClusterState) -> None:
        self._address = ray.address

    def _run_until(self, word: str, program: Program, *arguments: str) -> tuple[Driver, str]:
        """The last line that it has printed is that word, unless it has ended without it."""
        process = subprocess.Popen(
            [sys.executable, *program.arguments, *arguments],
            env={**os.environ, "RAY_ADDRESS": self._address},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        line = ""
        for line in map(str.strip, process.stdout or ()):
            if line == word:
                break
        return process, line

    def draw_lots(self, slot: Slot, on_ready: Callable[[], None]) -> None:
        if not adaptations.LOTTERY.applies():
            return
        label = node_types.labels(slot, "")[node_types.SLOT_LABEL]
        arguments = str(len(slot.gpus)), node_types.SLOT_LABEL, label
        process, line = self._run_until(lottery.READY, Program.LOTTERY, *arguments)
        if line == lottery.READY:
            on_ready()
        rest = process.communicate()[0].strip()
        if process.returncode:
            logger.warning("Narrow work may take the node on %s: %s", slot.name, rest or line)

    def evacuate(self, ray_id: str, reason: str) -> str:
        """`evacuation.MOVED`, or why not. Nothing, if the node turns out to have work."""
        if obstacle := adaptations.EVACUATION.obstacle():
            return obstacle
        process, line = self._run_until(evacuation.MOVED, Program.EVACUATION, ray_id, reason)
        if line == evacuation.MOVED:
            REAL.spawn("keeping copies", process.communicate)
            return line
        return line or "it was killed" if process.wait() else ""


class GivingWay:
    def __init__(self, context: Context, ray: ClusterState, helpers: Helpers) -> None:
        self._context, self._ray, self._helpers = context, ray, helpers
        self._runtime = context.runtime
        self._under_way: set[str] = set()  # Nodes.
        self._evacuating: set[str] = set()
        self._refused_at: dict[str, float] = {}
        self._lotteries: dict[str, float] = {}  # By slot: when its node may start.

    @property
    def unmovable(self) -> set[str]:
        now = self._runtime.now()
        return {each for each, at in self._refused_at.copy().items() if now < at + _UNMOVABLE_S}

    def follow(self, decision: Decision, observed: Observation) -> None:
        for node_id, to in decision.give_way:
            view, node = observed.nodes.get(node_id), observed.ray.nodes.get(node_id)
            # The stage controller ends a stage's instances, and then gives their node back.
            is_ours = view and view.slot not in observed.idle_stages
            if view and node and is_ours and node_id not in self._under_way:
                self._under_way.add(node_id)
                self._runtime.spawn("giving way", self._give_way, view, node, to)
        for node_id in self._refused_at.keys() - observed.nodes.keys():
            del self._refused_at[node_id]

    @property
    def in_lottery(self) -> set[str]:
        return set(self._lotteries.copy())

    def enter_lottery(self, slot: Slot) -> bool:
        """Whether the slot's node may start now."""
        start_at = self._lotteries.get(slot.name)
        if start_at is None:
            self._lotteries[slot.name] = self._runtime.now() + _LOTTERY_OPENS_S
            self._runtime.spawn("drawing lots", self._draw_lots, slot)
        return start_at is not None and self._runtime.now() >= start_at

    def _draw_lots(self, slot: Slot) -> None:
        def open_up() -> None:
            self._lotteries[slot.name] = self._runtime.now()

        try:
            self._helpers.draw_lots(slot, open_up)
        finally:
            is_unopened = self._lotteries[slot.name] > self._runtime.now()
            open_up()  # If it has failed, the node starts without it.
            self._runtime.sleep(_LOTTERY_OPENS_S if is_unopened else _REPORTED_S)
            del self._lotteries[slot.name]

    def _give_way(self, view: NodeView, node: RayNode, to: str) -> None:
        reason = f"it gave way to {to}"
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
        except Exception as error:
            logger.warning("Node %s will be asked again to give way: %r", view.node.id, error)
        finally:
            self._runtime.sleep(_REPORTED_S)
            self._under_way.discard(view.node.id)

    def _has_only_tasks(self, view: NodeView, node: RayNode) -> bool:
        """An actor or a group on a draining node could be moved, or never start."""
        now = self._ray.read().nodes.get(view.node.id)
        is_open = now is not None and not (now.has_group or now.is_draining)
        return is_open and node.id not in self._ray.nodes_with_actors()

    def _record(self, view: NodeView, reason: str) -> None:
        if view.state is not State.DRAINING:
            self._context.ask(view.host, calls.NoteGivingWay(view.slot, view.node.id, reason))

    def _count(self, view: NodeView, state: str, reason: str) -> None:
        logger.info("The %s node %s is to end: %s.", state, view.node.id, reason)
        metrics.GAVE_WAY.labels(view.node.type, state).inc()

    def _evacuate(self, view: NodeView, node: RayNode, reason: str) -> None:
        if len(self._evacuating) >= _EVACUATIONS:
            return
        self._evacuating.add(node_id := view.node.id)
        try:
            outcome = self._helpers.evacuate(node.id, reason)
        finally:
            self._evacuating.discard(node_id)
        if outcome == evacuation.MOVED:
            if not node.is_draining:
                self._count(view, "idle", reason)
            self._context.fleet.terminate([node_id], f"{reason}, and its objects are on the head")
        elif outcome:
            logger.warning("The objects of node %s cannot be moved: %s", node_id, outcome)
            self._refused_at[node_id] = self._runtime.now()

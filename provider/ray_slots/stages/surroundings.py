"""What the stage controller knows of the cluster: from the plan, the autoscaler's view, and Ray."""

from __future__ import annotations

import os
import time
from collections.abc import Collection, Mapping

from ray_slots.model.demand import Bundle, RayNode
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import SlotSummary
from ray_slots.model.pool import SlotFacts, Surroundings
from ray_slots.policy.scheduling import fitting
from ray_slots.protocol import paths
from ray_slots.protocol import plan as plans
from ray_slots.protocol.stages import holders_resources
from ray_slots.ray_compat.cluster_state import ClusterState
from ray_slots.stages import signals
from ray_slots.system import envvars, store
from ray_slots.system.runtime import REAL

_BACKLOG_S = 0.5
_OUT_OF_SERVICE = (State.BUSY, State.CORDONED, State.QUARANTINED, State.DRAINING)


class Observer:
    def __init__(self, ray: ClusterState) -> None:
        self.nodes: Mapping[str, RayNode] = {}
        self._ray = ray
        self._path = os.environ[envvars.PLAN]
        self._read: tuple[int, plans.Plan] | None = None
        self._seen = b"", plans.View()
        self._backlogs: dict[str, float | None] = {}
        self._reading: set[str] = set()

    def path(self, name: str) -> str:
        return self._path.removesuffix(paths.PLAN_FILE) + name

    @property
    def plan(self) -> plans.Plan:
        stamp = os.stat(self._path).st_mtime_ns
        if not self._read or self._read[0] != stamp:
            self._read = stamp, plans.read(self._path)
        return self._read[1]

    def look(self, idle_stages: Collection[str]) -> Surroundings:
        """It has no slots until the autoscaler has taken on the plan."""
        plan = self.plan
        if (text := store.tail(self.path(paths.VIEW_FILE), 2**30)) != self._seen[0]:
            self._seen = text, plans.read_view(text.decode())
        view = self._seen[1]
        self.nodes = self._ray.read().nodes
        slots = enumerate(view.slots if view.edition == plan.edition else ())
        return Surroundings(
            plan.fleet.stages,
            plan.fleet.hosts[plan.fleet.head].settings.timing,
            plan.limits,
            {slot.name: self._facts(plan, slot, rank) for rank, slot in slots},
            {name: self._backlog(name) for name in plan.fleet.stages.keys() & set(idle_stages)},
        )

    def _facts(self, plan: plans.Plan, slot: SlotSummary, rank: int) -> SlotFacts:
        node = self.nodes.get(slot.node_id or "")
        is_running = slot.state is State.RUNNING
        is_leaving_ray = is_running and (node is None or node.is_draining)
        return SlotFacts(
            name=slot.name,
            refusals=slot.refusals,
            rank=rank,
            node_id=slot.node_id,
            node_type=slot.node_type,
            alike=slot.alike,
            versions=slot.versions,
            memory=slot.memory,
            fits_a_holder=_fits_a_holder(plan, slot, node),
            is_idle=bool(node and node.is_idle and is_running and not slot.has_owner),
            is_ending=slot.state is State.STOPPING or is_leaving_ray,
            is_unreachable=slot.state is State.UNREACHABLE,
            may_come_free=slot.state not in _OUT_OF_SERVICE,
            wanted_by=slot.wanted_by,
        )

    def _backlog(self, name: str) -> float | None:
        """It is read in the background, so that a slow source holds up no other stage."""
        stage = self.plan.fleet.stages[name]

        def read() -> None:
            try:
                self._backlogs[name] = signals.queue_depth(stage, os.environ)
                time.sleep(_BACKLOG_S)
            finally:
                self._reading.discard(name)

        if signals.is_shared(stage) and name not in self._reading:
            self._reading.add(name)
            REAL.spawn("reading a queue", read)
        return self._backlogs.get(name) if signals.is_shared(stage) else None


def _fits_a_holder(plan: plans.Plan, slot: SlotSummary, node: RayNode | None) -> bool:
    if node is None:
        return slot.state is State.STARTING
    is_up = slot.state in (State.STARTING, State.RUNNING) and not node.is_draining
    if not (is_up and slot.node_type and slot.node_type in plan.types):
        return False
    wanted = holders_resources(plan, slot.node_type)
    return not fitting.lacking(Bundle(tuple(wanted.items())), node.available)

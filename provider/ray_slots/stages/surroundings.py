"""What the stage controller knows of the cluster: from the plan, the autoscaler's view, and Ray."""

from __future__ import annotations

import collections
import math
import os
import time
from collections.abc import Collection, Mapping

from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import SlotSummary
from ray_slots.model.pool import Limits, RayWork, SlotFacts, Surroundings
from ray_slots.protocol import paths
from ray_slots.protocol import plan as plans
from ray_slots.ray_compat.cluster_state import ClusterState, RayNode
from ray_slots.stages import signals
from ray_slots.system import envvars, store
from ray_slots.system.runtime import REAL

_BACKLOG_S = 0.5
_ORDER_SHOWS_S = 3.0  # A holder that Ray has placed may be listed as waiting for this long.
_OUT_OF_SERVICE = (State.BUSY, State.CORDONED, State.QUARANTINED, State.DRAINING)


def holders_resources(plan: plans.Plan, slot_type: str) -> dict[str, float]:
    gpus = plan.types[slot_type]["resources"].get("GPU", 0)
    return {slot_type: 1, "GPU": gpus} if gpus else {slot_type: 1}


class Observer:
    def __init__(self, ray: ClusterState) -> None:
        self.nodes: dict[str, RayNode] = {}
        self._ray = ray
        self._path = os.environ[envvars.PLAN]
        self._read: tuple[int, plans.Plan] | None = None
        self._seen = b"", plans.View()
        self._waiting_since: dict[str, float] = {}  # By the shape of Ray's work.
        self._ordered_at: dict[tuple[str, str], float] = {}  # By slot and type.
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

    def look(self, orders: Mapping[str, str], idle_stages: Collection[str]) -> Surroundings:
        """It has no slots until the autoscaler has taken on the plan."""
        plan, now = self.plan, time.monotonic()
        if (text := store.tail(self.path(paths.VIEW_FILE), 2**30)) != self._seen[0]:
            self._seen = text, plans.read_view(text.decode())
        view, self.nodes = self._seen[1], self._ray.live_nodes()
        slots = enumerate(view.slots if view.edition == plan.edition else ())
        self._ordered_at.update(dict.fromkeys(orders.items(), now))
        least = {name: entry.get("min_workers", 0) for name, entry in plan.types.items()}
        most = {name: entry["max_workers"] for name, entry in plan.types.items()}
        return Surroundings(
            plan.fleet.stages,
            plan.fleet.hosts[plan.fleet.head].settings.timing,
            Limits(least, most, plan.ray["max_workers"]),
            {slot.name: self._facts(plan, slot, rank) for rank, slot in slots},
            self._ray_work(plan, now),
            {name: self._backlog(name) for name in plan.fleet.stages.keys() & set(idle_stages)},
        )

    def _facts(self, plan: plans.Plan, slot: SlotSummary, rank: int) -> SlotFacts:
        node, is_running = self.nodes.get(slot.node_id or ""), slot.state is State.RUNNING
        is_up = is_running or slot.state is State.STARTING
        has_room = is_up and not node and not is_running
        if node and is_up and not node.is_draining and slot.node_type in plan.types:
            wanted = holders_resources(plan, slot.node_type).items()
            has_room = all(node.available.get(name, 0) >= amount for name, amount in wanted)
        return SlotFacts(
            *(slot.name, slot.refusals, rank, slot.node_id, slot.node_type, slot.alike),
            *(slot.versions, slot.memory, has_room),
            is_idle=bool(node and node.is_idle and is_running),
            is_ending=slot.state is State.STOPPING
            or (is_running and (not node or node.is_draining)),
            is_unreachable=slot.state is State.UNREACHABLE,
            may_come_free=slot.state not in _OUT_OF_SERVICE,
        )

    def _ray_work(self, plan: plans.Plan, now: float) -> tuple[RayWork, ...]:
        recent = {key: at for key, at in self._ordered_at.items() if now < at + _ORDER_SHOWS_S}
        self._ordered_at, own = recent, collections.Counter(each for _, each in recent)
        found, since = [], {}
        for demand in self._ray.waiting_demand():
            shape, count = demand["resources"], demand["count"]
            count -= sum(n for each, n in own.items() if holders_resources(plan, each) == shape)
            parts = {
                name: max((amount / offered[key] for key, amount in shape.items()), default=0)
                for name, entry in plan.types.items()
                if shape.keys()
                <= (offered := {k: v for k, v in entry["resources"].items() if v}).keys()
            }
            if count > 0 and (
                parts := {name: part for name, part in parts.items() if 0 < part <= 1}
            ):
                since[str(shape)] = began = self._waiting_since.get(str(shape), now)
                found.append(RayWork(tuple(parts), math.ceil(count * min(parts.values())), began))
        self._waiting_since = since
        return tuple(found)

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

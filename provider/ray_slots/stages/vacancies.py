"""The plan, and where an instance could go, from what the autoscaler publishes on the head."""

from __future__ import annotations

import os
import time
from collections.abc import Collection

import ray

from ray_slots.policy import vacancy
from ray_slots.protocol import paths
from ray_slots.protocol import plan as plans
from ray_slots.stages import instance
from ray_slots.system import envvars, store

_RETURN_S = 120.0  # A slot that has not come back by then is not waited for.


class Vacancies:
    def __init__(self) -> None:
        self._path = os.environ[envvars.PLAN]
        self._read: tuple[int, plans.Plan] | None = None
        self._seen = b"", plans.View()
        self._given_back: dict[str, tuple[str, float]] = {}  # By slot: the node, and when.

    def path(self, name: str) -> str:
        return self._path.removesuffix(paths.PLAN_FILE) + name

    @property
    def plan(self) -> plans.Plan:
        stamp = os.stat(self._path).st_mtime_ns
        if not self._read or self._read[0] != stamp:
            self._read = stamp, plans.read(self._path)
        return self._read[1]

    @property
    def _view(self) -> plans.View:
        if (text := store.tail(self.path(paths.VIEW_FILE), 2**30)) != self._seen[0]:
            self._seen = text, plans.read_view(text.decode())
        return self._seen[1]

    def versions(self, node_type: str) -> dict[str, str]:
        """By slot: what a new instance would have. Empty until the autoscaler has the new plan."""
        plan, view = self.plan, self._view
        if not (stage := plan.fleet.stages.get(node_type)) or view.edition != plan.edition:
            return {}
        having = (slot for slot in view.slots if node_type in slot.versions)
        return {slot.name: instance.version(stage, slot.versions[node_type]) for slot in having}

    def expect_back(self, slot: str, node_id: str) -> None:
        self._given_back[slot] = node_id, time.monotonic()

    def returning(self, node_type: str, occupied: Collection[str]) -> list[str]:
        nodes = {
            slot: node_id
            for slot, (node_id, at) in self._given_back.copy().items()
            if time.monotonic() - at < _RETURN_S and node_id not in occupied
        }
        return vacancy.returning(node_type, self._view.slots, nodes)

    def expects_room(self, node_type: str, occupied: Collection[str], waited_s: float) -> bool:
        may_pass = vacancy.may_pass(node_type, self._view.slots, occupied, waited_s)
        return may_pass or bool(self.returning(node_type, occupied))

    def survey(
        self, node_type: str, occupied: Collection[str], just_taken: Collection[str]
    ) -> tuple[list[str], list[str]]:
        observed = vacancy.Observed(
            self._view.slots,
            self.plan.types[node_type]["max_workers"],
            self.plan.ray["max_workers"],
            ray.available_resources().get(node_type, 0),
            occupied,
            just_taken,
        )
        return vacancy.survey(node_type, observed)

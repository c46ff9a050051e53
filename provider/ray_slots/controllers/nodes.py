"""The provider inside the head's autoscaler, where no call waits for a slow host."""

from __future__ import annotations

from ray_slots.controllers.context import Context
from ray_slots.controllers.giving_way import Helpers
from ray_slots.controllers.loop import ControlLoop
from ray_slots.fleet.fleet import Fleet
from ray_slots.fleet.nodes import Nodes
from ray_slots.model.nodes import node_number
from ray_slots.ray_compat.cluster_state import ClusterState

_FIRST_CONTACT_S = 5.0


class AutoscalerNodes(Nodes):
    def __init__(self, fleet: Fleet, plan_path: str) -> None:
        super().__init__(fleet)
        self.context = Context(fleet, self.claims, plan_path)
        self.termination_reasons: dict[str, str] = {}  # By node id, from Ray's log.
        self._loop: ControlLoop | None = None

    def start(self, ray: ClusterState, helpers: Helpers) -> ControlLoop:
        self.fleet.await_contact(timeout_s=_FIRST_CONTACT_S)
        self._loop = ControlLoop(self.context, ray, helpers)
        self._loop.start()
        return self._loop

    def internal_ip(self, node_id: str) -> str:
        return str(node_number(node_id)) if self.context.plan.v1 else super().internal_ip(node_id)

    def terminate(self, node_ids: list[str]) -> None:
        for node_id in node_ids:
            why = self.termination_reasons.pop(node_id, "")
            cause = (
                f"terminated by the autoscaler ({why})" if why else "terminated by the autoscaler"
            )
            self.fleet.terminate([node_id], cause)

    def close(self) -> None:
        if self._loop:
            self._loop.stop()
        super().close()

"""The provider inside the head's autoscaler, where no call waits for a slow host."""

from __future__ import annotations

import logging

from ray_slots.controllers.context import Context
from ray_slots.controllers.loop import ControlLoop
from ray_slots.controllers.scheduling import SchedulingController
from ray_slots.fleet.claims import Attempt
from ray_slots.fleet.fleet import Fleet
from ray_slots.fleet.nodes import Nodes
from ray_slots.model.nodes import node_number
from ray_slots.ray_compat.cluster_state import ClusterState

logger = logging.getLogger(__name__)
_FIRST_CONTACT_S = 5.0
_ANSWER_S = 1.0  # For a host to refuse a claim. Ray then shows the launch as failed.
# A node that has ended is listed this often again, unless Ray terminates it sooner. Ray would wait
# ten minutes for one that it has never seen listed. One whose raylet has left, it terminates at the
# first tick that began after that, which may be the second to list it.
_LAST_LISTINGS = 2


class AutoscalerNodes(Nodes):
    def __init__(self, fleet: Fleet, plan_path: str) -> None:
        super().__init__(fleet)
        self.context = Context(fleet, self.claims, plan_path)
        self._loop: ControlLoop | None = None
        self._listing = fleet.runtime.lock()
        self._listings_left: dict[str, int] = {}  # By node id, for when it has ended.

    def start(self, ray: ClusterState, scheduling: SchedulingController) -> None:
        self.fleet.await_contact(timeout_s=_FIRST_CONTACT_S)
        self._loop = ControlLoop(self.context, ray, scheduling)
        self._loop.start()

    def launch(self, node_type: str, count: int, tags: dict[str, str]) -> list[Attempt]:
        """A refusal is not made up for here: the next round knows what the work needs."""
        launches = self.context.launches
        deadline = self.fleet.runtime.now() + _ANSWER_S
        with launches.lock, self._listing:
            promises = launches.take(node_type, count)
            attempts = self.claims.begin(node_type, count, tags, promises, launches.holds)
            for attempt in attempts:
                self._listings_left[attempt.view.node.id] = _LAST_LISTINGS
        for attempt in attempts:
            logger.info("create_node: %s on %s", attempt.view.node.id, attempt.view.slot)
        self.claims.await_answers(attempts, deadline)
        self._stop_listing([attempt.view.node.id for attempt in attempts if attempt.refusal])
        return attempts

    def matching(self, tag_filters: dict[str, str]) -> list[str]:
        """Each tick asks once without a filter."""
        if tag_filters:
            return super().matching(tag_filters)
        with self._listing:
            live = dict.fromkeys(self.cache.live.copy(), _LAST_LISTINGS)
            ended = {
                node_id: left - 1
                for node_id, left in self._listings_left.items()
                if left and node_id not in live
            }
            self._listings_left = {**live, **ended}
            return list(self._listings_left)

    def terminate(self, node_ids: list[str]) -> None:
        for view in filter(None, map(self.find, node_ids)):
            logger.info("terminate_node: %s on %s", view.node.id, view.slot)
        self.fleet.terminate(node_ids, "terminated by the autoscaler")
        self._stop_listing(node_ids)

    def _stop_listing(self, node_ids: list[str]) -> None:
        with self._listing:
            for node_id in node_ids:
                self._listings_left.pop(node_id, None)

    def internal_ip(self, node_id: str) -> str:
        return str(node_number(node_id)) if self.context.plan.v1 else super().internal_ip(node_id)

    def close(self) -> None:
        if self._loop:
            self._loop.stop()
        super().close()

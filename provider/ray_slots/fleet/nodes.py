"""The part of Ray's provider interface that is the same wherever the provider runs.

`launcher.nodes` adds what `ray up` and `ray down` need, and `controllers.nodes` what the
autoscaler does.
"""

from __future__ import annotations

from ray.autoscaler.node_launch_exception import NodeLaunchException
from ray.autoscaler.tags import TAG_RAY_USER_NODE_TYPE

from ray_slots.errors import SlotsError
from ray_slots.fleet import addresses
from ray_slots.fleet.claims import Attempt, Claims
from ray_slots.fleet.fleet import Fleet
from ray_slots.model.nodes import NodeView, gpu_keys
from ray_slots.protocol import calls
from ray_slots.system.users import caller

_PATIENCE_S = 60.0  # For a host's answer to a claim. After that the node stays pending.


class Nodes:
    def __init__(self, fleet: Fleet) -> None:
        self.fleet = fleet
        self.cache = fleet.cache
        self.claims = Claims(fleet)
        self.is_closed = False

    def find(self, node_id: str) -> NodeView | None:
        """Also a node that has just ended."""
        return self.cache.node(node_id)

    def require(self, node_id: str) -> NodeView:
        if view := self.find(node_id):
            return view
        raise SlotsError(f"there is no node {node_id}; `ray-slots status` lists the nodes")

    def matching(self, tag_filters: dict[str, str]) -> list[str]:
        live = self.cache.live.copy()
        wanted = tag_filters.items()
        return [node_id for node_id, view in live.items() if wanted <= view.node.tags.items()]

    def tags(self, view: NodeView) -> dict[str, str]:
        return view.node.tags.copy()

    def internal_ip(self, node_id: str) -> str:
        return self._node_ip(self.require(node_id))

    def external_ip(self, node_id: str) -> str:
        view = self.require(node_id)
        vm = self.fleet.connections[view.host].vm
        return (vm and vm.external_ip) or self._node_ip(view)

    def _node_ip(self, view: NodeView) -> str:
        return view.node.ip or addresses.node_ip(self.fleet, view.host)

    def create(self, tags: dict[str, str], count: int) -> list[str]:
        """Start those that fit. If some do not, the error has each slot's reason."""
        node_type = tags.get(TAG_RAY_USER_NODE_TYPE, "")
        if node_type not in self.fleet.spec.types:
            types = ", ".join(self.fleet.spec.types)
            reason = f"no slot has the type {node_type!r}; the types are {types}"
            raise NodeLaunchException("UnknownNodeType", reason, None)
        attempts = self.launch(node_type, count, tags)
        started = [attempt.view.node.id for attempt in attempts if not attempt.refusal]
        if len(started) < count:
            reasons = self.claims.why_too_few(node_type, attempts)
            summary = f"started {len(started)} of {count} {node_type} nodes. {reasons}"
            raise NodeLaunchException("NoFreeSlot", summary, None)
        return started

    def launch(self, node_type: str, count: int, tags: dict[str, str]) -> list[Attempt]:
        """Where a host refuses, the next best slot is tried."""
        deadline = self.fleet.runtime.now() + _PATIENCE_S
        attempts: list[Attempt] = []
        refused_gpus: set[str] = set()
        while count and (new := self.claims.begin(node_type, count, tags, held_gpus=refused_gpus)):
            self.claims.await_answers(new, deadline)
            attempts += new
            for attempt in new:
                if not attempt.refusal:
                    count -= 1
                elif slot := self.cache.slot(attempt.view.slot):
                    refused_gpus.update(gpu_keys(slot))
        return attempts

    def set_tags(self, view: NodeView, tags: dict[str, str]) -> None:
        if not self.cache.tag_pending(view, tags):
            self.fleet.connections[view.host].call(calls.SetTags(view.slot, view.node.id, tags))

    def terminate(self, node_ids: list[str]) -> None:
        hosts = self.fleet.terminate(node_ids, f"terminated by {caller()}")
        # This process may be about to exit, so the hosts must have heard.
        self.fleet.each(hosts, lambda connection: connection.flush_stops())

    def close(self) -> None:
        self.is_closed = True
        self.fleet.close()

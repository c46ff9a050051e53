"""`StaticSlotNodeProvider`: Ray's interface. The work happens behind it.

In the head's autoscaler that is `controllers.nodes`, and everywhere else `launcher.nodes`. Reads
come from a cache of what the hosts have said.
"""

from __future__ import annotations

import copy
import threading
from types import ModuleType
from typing import Any

from ray.autoscaler.node_provider import NodeProvider
from ray.autoscaler.tags import NODE_KIND_WORKER, TAG_RAY_CLUSTER_NAME, TAG_RAY_NODE_KIND

from ray_slots.command_runner import SlotCommandRunner
from ray_slots.config.reading import hooks
from ray_slots.controllers import startup
from ray_slots.errors import SlotsError
from ray_slots.fleet.fleet import Fleet
from ray_slots.fleet.nodes import Nodes
from ray_slots.launcher.nodes import LauncherNodes
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import is_head
from ray_slots.protocol.plan import PLAN_KEY
from ray_slots.retry import _retry


class StaticSlotNodeProvider(NodeProvider):
    """Turns a fixed set of GPU slots into autoscaler nodes. Thread-safe."""

    def __init__(self, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(provider_config, cluster_name)
        self._opening = threading.Lock()
        self._opened = self._open()

    def _open(self) -> Nodes:
        if plan_path := self.provider_config.get(PLAN_KEY):
            return startup.start(plan_path)
        return LauncherNodes(Fleet(), self.provider_config, self.cluster_name)

    @property
    def _nodes(self) -> Nodes:
        if self._opened.is_closed:  # Ray keeps a provider, and may use it again after `ray down`.
            with self._opening:
                self._opened = self._open() if self._opened.is_closed else self._opened
        return self._opened

    @property
    def _launcher(self) -> LauncherNodes:
        if not isinstance(nodes := self._nodes, LauncherNodes):
            raise SlotsError("only `ray up` and `ray down` can start or end the cluster")
        return nodes

    @staticmethod
    def fillout_available_node_types_resources(cluster_config: dict[str, Any]) -> dict[str, Any]:
        return hooks.fill_out(cluster_config)

    @staticmethod
    def bootstrap_config(cluster_config: dict[str, Any]) -> dict[str, Any]:
        return hooks.bootstrap(cluster_config)

    @_retry
    def prepare_for_head_node(self, cluster_config: dict[str, Any]) -> dict[str, Any]:
        self._launcher.begin_up(copy.deepcopy(cluster_config))
        return cluster_config

    @_retry
    def non_terminated_nodes(self, tag_filters: dict[str, str]) -> list[str]:
        return self._nodes.matching(tag_filters)

    @_retry
    def node_tags(self, node_id: str) -> dict[str, str]:
        view = self._nodes.find(node_id)
        return self._nodes.tags(view) if view else {}

    @_retry
    def is_running(self, node_id: str) -> bool:
        view = self._nodes.find(node_id)
        return view is not None and not view.ended and view.state is not State.STARTING

    @_retry
    def is_terminated(self, node_id: str) -> bool:
        view = self._nodes.find(node_id)
        return view is None or view.ended

    @_retry
    def internal_ip(self, node_id: str) -> str:
        return self._nodes.internal_ip(node_id)

    @_retry
    def external_ip(self, node_id: str) -> str:
        return self._nodes.external_ip(node_id)

    @_retry
    def get_node_id(self, ip_address: str, use_internal_ip: bool = False) -> str:
        """Several nodes share a host's address: the head comes first, then the lowest slot."""
        address_of = self.internal_ip if use_internal_ip else self.external_ip
        ids = [
            node_id
            for node_id in self.non_terminated_nodes({})
            if address_of(node_id) == ip_address
        ]
        if not ids:
            raise ValueError(f"no node has the address {ip_address}; see `ray-slots status`")
        views = map(self._nodes.require, ids)
        return min(views, key=lambda view: (not is_head(view.slot), view.slot)).node.id

    @_retry
    def create_node(
        self, node_config: dict[str, Any], tags: dict[str, str], count: int
    ) -> dict[str, Any]:
        tags = {TAG_RAY_NODE_KIND: NODE_KIND_WORKER, **tags}
        tags[TAG_RAY_CLUSTER_NAME] = self.cluster_name
        started = self._nodes.create(tags, count)
        return {node_id: {"slot": self._nodes.require(node_id).slot} for node_id in started}

    @_retry
    def create_node_with_resources_and_labels(
        self,
        node_config: dict[str, Any],
        tags: dict[str, str],
        count: int,
        resources: dict[str, float],
        labels: dict[str, str],
    ) -> dict[str, Any]:
        # The plan already has the type's resources and labels, and each slot's own.
        return self.create_node(node_config, tags, count)

    @_retry
    def set_node_tags(self, node_id: str, tags: dict[str, str]) -> None:
        view = self._nodes.find(node_id)
        if view and not view.ended:
            self._nodes.set_tags(view, tags)

    @_retry
    def terminate_node(self, node_id: str) -> None:
        self._nodes.terminate([node_id])

    @_retry
    def terminate_nodes(self, node_ids: list[str]) -> None:
        self._nodes.terminate(node_ids)

    @_retry
    def nodes_for_teardown(self, tag_filters: dict[str, str]) -> list[str]:
        return self._launcher.for_teardown(tag_filters)

    @_retry
    def cleanup_cluster_resources(self) -> None:
        if not self._opened.is_closed:
            self._launcher.clean_up()

    @_retry
    def get_command_runner(
        self,
        log_prefix: str,
        node_id: str,
        auth_config: dict[str, Any],
        cluster_name: str,
        process_runner: ModuleType,
        use_internal_ip: bool,
        docker_config: dict[str, Any] | None = None,
    ) -> SlotCommandRunner:
        # Each node knows its own container, so `docker_config` is not needed.
        nodes = self._nodes
        return SlotCommandRunner(
            nodes, node_id, nodes.up if isinstance(nodes, LauncherNodes) else None
        )

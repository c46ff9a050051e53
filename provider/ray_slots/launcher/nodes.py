"""The provider outside the autoscaler.

Under Ray's launcher it starts the head and takes the cluster down. Called directly, it claims slots
as empty nodes, which run whatever their command runners are given.
"""

from __future__ import annotations

from typing import Any

from ray.autoscaler import tags as ray_tags
from ray.autoscaler.tags import NODE_KIND_HEAD, TAG_RAY_NODE_KIND

from ray_slots.config.reading import cluster, file
from ray_slots.config.reading import fleet as fleet_config
from ray_slots.errors import ConfigError, TransientError
from ray_slots.fleet.fleet import Fleet
from ray_slots.fleet.nodes import Nodes
from ray_slots.launcher import head
from ray_slots.launcher.down import Down
from ray_slots.launcher.up import Up
from ray_slots.model.nodes import HEAD, HEAD_PORTS, Node, NodeView, is_head
from ray_slots.model.spec import FleetSpec
from ray_slots.ray_compat import ray_launcher
from ray_slots.transport import bundle


class LauncherNodes(Nodes):
    def __init__(self, fleet: Fleet, provider_config: dict[str, Any], cluster_name: str) -> None:
        super().__init__(fleet)
        if launched := file.launched():  # Before anything starts, refuse all that `check` would.
            spec = launched.fleet
        else:
            auth = ray_launcher.callers_auth(provider_config)
            spec = fleet_config.parse(provider_config, cluster_name, auth)
        if ray_launcher.in_ray_up() and (gone := cluster.missing_files(provider_config, spec)):
            raise ConfigError(gone)
        fleet.configure(spec)
        self._head_ports = provider_config.get(fleet_config.PORTS_KEY, HEAD_PORTS)
        self._has_contacted = False
        self._claimed_head: str | None = None  # Until an `Up` takes it on.
        # Ray keeps a provider until its process ends, so each operation has an object of its own.
        self.up: Up | None = None
        self._down: Down | None = None

    def _await_hosts(self) -> None:
        if not self._has_contacted:
            self.fleet.await_contact()
            self._has_contacted = True

    def find(self, node_id: str) -> NodeView | None:
        if node_id not in self.cache.live:
            self._await_hosts()
        return super().find(node_id)

    def matching(self, tag_filters: dict[str, str]) -> list[str]:
        wants_head = tag_filters.get(TAG_RAY_NODE_KIND) == NODE_KIND_HEAD
        if tag_filters and ray_launcher.in_ray_down():
            return self.for_teardown(tag_filters)
        if wants_head:  # Each of Ray's commands begins by asking for the head.
            self.up = self._down = None
            self._await_heads_host()
        else:
            self._await_hosts()
        return super().matching(tag_filters)

    def _await_heads_host(self) -> None:
        """Only that host can say if a head runs, and its silence must not read as "no head"."""
        host = self.fleet.spec.head
        self.fleet.await_contact([host])
        if not self.fleet.is_off(host):
            self.fleet.connections[host].link()
            status = self.cache.status(self.fleet.spec.head_slot)
            if status and not status.is_known:
                raise TransientError(f"host {host} cannot tell if a head runs: {status.reason}")

    def tags(self, view: NodeView) -> dict[str, str]:
        tags = super().tags(view)
        is_new = view.node.id in (self._claimed_head, self.up and self.up.new_head)
        if is_head(view.slot) and not is_new and _must_be_replaced(view.node, self.fleet.spec):
            tags.pop(ray_tags.TAG_RAY_LAUNCH_CONFIG, None)  # Without it, Ray replaces the head.
        return tags

    def create(self, tags: dict[str, str], count: int) -> list[str]:
        self._down = None
        if tags[TAG_RAY_NODE_KIND] != NODE_KIND_HEAD:
            self._await_hosts()
            return super().create(tags, count)
        node_type = tags.get(ray_tags.TAG_RAY_USER_NODE_TYPE, HEAD)
        self._claimed_head = head.claim(self.fleet, node_type, tags, self._head_ports)
        return [self._claimed_head]

    def begin_up(self, config: dict[str, Any]) -> None:
        self.up, self._claimed_head = Up(self.fleet, config, self._claimed_head), None
        self.up.check()

    def set_tags(self, view: NodeView, tags: dict[str, str]) -> None:
        """The head's status tag is the only word that Ray gives of how `ray up` is getting on."""
        up, status = self.up, tags.get(ray_tags.TAG_RAY_NODE_STATUS)
        if up and status and view.slot == self.fleet.spec.head_slot:
            up.is_syncing = status == ray_tags.STATUS_SYNCING_FILES
            if status == ray_tags.STATUS_UP_TO_DATE:
                up.finish()
            elif status == ray_tags.STATUS_UPDATE_FAILED and up.new_head:
                return up.roll_back()
        super().set_tags(view, tags)

    def terminate(self, node_ids: list[str]) -> None:
        if self._down:
            return self._down.terminate(node_ids)
        if not self.cache.live.keys() >= set(node_ids):
            self._await_hosts()
        super().terminate(node_ids)

    def for_teardown(self, tag_filters: dict[str, str]) -> list[str]:
        self._down = self._down or Down(self.fleet)
        return self._down.matching(tag_filters)

    def clean_up(self) -> None:
        (self._down or Down(self.fleet)).finish()
        self.close()


def _must_be_replaced(node: Node, fleet: FleetSpec) -> bool:
    if not node.ray_up:  # As an interrupted `ray up` leaves it. It is no use even to --no-restart.
        return True
    # Ray would start again in the same node, and so with the release and settings that made it.
    made_with = node.code, node.fingerprint, bool(node.image)
    wanted = bundle.version(), head.fingerprint(fleet), bool(fleet.containers)
    return made_with != wanted and ray_launcher.restarts_ray()

"""What the head's GCS knows, asked as the autoscaler asks it."""

from __future__ import annotations

import importlib
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

from ray_slots.ray_compat import adaptations

_SEEN_DEAD = "its host reports that it has ended; `ray-slots events` says why"


class RayNode(NamedTuple):
    type: str
    is_draining: bool
    id: str = ""  # Ray's own.
    is_idle: bool = False
    available: Mapping[str, float] = {}


def release_idle_node(node_id: str) -> bool:
    """From a connected process: ask Ray to give a node up. It declines if the node has work."""
    if not adaptations.IDLE_RELEASE.applies():
        return True  # It will, after the idle timeout.
    worker = importlib.import_module("ray._private.worker").global_worker
    protocol = importlib.import_module("ray.core.generated.autoscaler_pb2")
    reason = protocol.DrainNodeReason.Value("DRAIN_NODE_REASON_IDLE_TERMINATION")
    return bool(worker.gcs_client.drain_node(node_id, reason, "its instance was reclaimed", 0)[0])


class ClusterState:
    """A call that fails spoils no other."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._client: Any = None

    def _read(self) -> Any:
        raylet, sdk = map(importlib.import_module, ("ray._raylet", "ray.autoscaler.v2.sdk"))
        self._client = self._client or raylet.GcsClient(address=self._address)
        return sdk.get_cluster_resource_state(self._client)

    def waiting_demand(self) -> list[dict[str, Any]]:
        """The resource requests that no node can take yet, each with its count."""
        state = self._read()
        counted = [(each.request, each.count) for each in state.pending_resource_requests]
        counted += [(r, 1) for gang in state.pending_gang_resource_requests for r in gang.requests]
        return [
            {"resources": dict(sorted(request.resources_bundle.items())), "count": count}
            for request, count in counted
        ]

    def mark_dead(self, node_ids: Collection[str]) -> None:
        """Those of our nodes that Ray still takes for alive."""
        generated = "ray.core.generated"
        dead = importlib.import_module(f"{generated}.autoscaler_pb2").NodeStatus.DEAD
        nodes = [
            n for n in self._read().node_states if n.instance_id in node_ids and n.status != dead
        ]
        if not nodes or not adaptations.DEAD_NODES.applies():
            return
        messages = importlib.import_module(f"{generated}.gcs_service_pb2")
        services = importlib.import_module(f"{generated}.gcs_service_pb2_grpc")
        channels = importlib.import_module("ray._private.grpc_utils")
        why = {"reason": "UNEXPECTED_TERMINATION", "reason_message": _SEEN_DEAD}
        with channels.init_grpc_channel(self._address, [("grpc.enable_http_proxy", 0)]) as channel:
            for node in nodes:
                request = messages.UnregisterNodeRequest(node_id=node.node_id, node_death_info=why)
                services.NodeInfoGcsServiceStub(channel).UnregisterNode(request, timeout=10)

    def live_nodes(self) -> dict[str, RayNode]:
        """By our id for each."""
        status = importlib.import_module("ray.core.generated.autoscaler_pb2").NodeStatus
        return {
            each.instance_id: RayNode(
                each.ray_node_type_name,
                each.status == status.DRAINING,
                each.node_id.hex(),
                each.status == status.IDLE,
                dict(each.available_resources),
            )
            for each in self._read().node_states
            if each.status != status.DEAD
        }

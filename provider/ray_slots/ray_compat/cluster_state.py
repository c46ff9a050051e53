"""What the head's GCS knows, and what it can be told, as the autoscaler does both."""

from __future__ import annotations

import collections
import functools
import importlib
import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from ray_slots.model.demand import (
    Activity,
    Bundle,
    Capacity,
    Condition,
    Demand,
    DemandKind,
    RayNode,
    RayState,
)
from ray_slots.ray_compat import adaptations, lottery

_SEEN_DEAD = "its host reports that it has ended; `ray-slots events` says why"
_OF_A_GROUP = re.compile(r"_group_(\d+_)?[0-9a-f]{36}$")
_TIMEOUT_S = 10


def _generated(name: str) -> Any:
    return importlib.import_module(f"ray.core.generated.{name}")


def _drain(client: Any, node_id: str, kind: str, reason: str) -> bool:
    code = _generated("autoscaler_pb2").DrainNodeReason.Value(f"DRAIN_NODE_REASON_{kind}")
    return bool(client.drain_node(node_id, code, reason, 0)[0])


def release_idle_node(node_id: str) -> bool:
    """From a connected process: ask Ray to give a node up. It declines if the node has work."""
    if not adaptations.IDLE_RELEASE.applies():
        return True  # It will, after the idle timeout.
    client = importlib.import_module("ray._private.worker").global_worker.gcs_client
    return _drain(client, node_id, "IDLE_TERMINATION", "its instance was reclaimed")


def _bundle(request: Any) -> Bundle:
    among = _generated("common_pb2").LABEL_OPERATOR_IN
    selectors = tuple(
        tuple(
            Condition(each.label_key, tuple(sorted(each.label_values)), each.operator == among)
            for each in selector.label_constraints
        )
        for selector in request.label_selectors
    )
    resources = tuple(sorted(pair for pair in request.resources_bundle.items() if pair[1]))
    return Bundle(resources, selectors if all(selectors) else ())


def _counted(kind: DemandKind, pairs: Iterable[tuple[Bundle, int]]) -> Iterator[Demand]:
    counts: collections.Counter[Bundle] = collections.Counter()
    for bundle, count in pairs:
        if not any(_OF_A_GROUP.search(name) for name, _ in bundle.resources):
            counts[bundle] += count
    return (Demand(kind, (bundle,), count) for bundle, count in sorted(counts.items()) if count)


def _requests(state: Any) -> Iterator[Demand]:
    tasks = state.pending_resource_requests
    yield from _counted(DemandKind.TASKS, ((_bundle(each.request), each.count) for each in tasks))
    for gang in state.pending_gang_resource_requests:
        name, strategy, *_ = [*re.split("[:|]", gang.details), "PACK"]
        # `gang.requests` has the same bundles, but without their label selectors.
        asked = [e for s in gang.bundle_selectors[:1] for e in s.resource_requests]
        if asked and lottery.MARK not in str(asked[0].label_selectors):
            yield Demand(DemandKind.GROUP, tuple(map(_bundle, asked)), 1, name, strategy)
    reserves = (e for each in state.cluster_resource_constraints for e in each.resource_requests)
    yield from _counted(
        DemandKind.RESERVE, ((_bundle(each.request), each.count) for each in reserves)
    )


def _node(node: Any) -> RayNode:
    status = _generated("autoscaler_pb2").NodeStatus
    doing = {"object_store_memory" in each for each in node.node_activity}
    activity = Activity.STORING if doing == {True} else Activity.BUSY
    is_empty = node.status == status.IDLE or (node.status == status.DRAINING and not doing)
    total = dict(node.total_resources)
    return RayNode(
        node.ray_node_type_name,
        node.status == status.DRAINING,
        node.node_id.hex(),
        Activity.IDLE if is_empty else activity,
        dict(node.available_resources),
        Capacity(total, dict(node.labels)),
        node.idle_duration_ms / 1000,
        has_group=any(name.startswith("bundle_group_") for name in total),
    )


class ClusterState:
    """A call that fails spoils no other."""

    def __init__(self, address: str, v1: bool = False) -> None:
        self.address = address
        self._v1 = v1

    @functools.cached_property
    def _client(self) -> Any:
        return importlib.import_module("ray._raylet").GcsClient(address=self.address)

    def _call(self, service: str, method: str, **fields: Any) -> Any:
        stub = getattr(_generated("gcs_service_pb2_grpc"), f"{service}GcsServiceStub")
        request = getattr(_generated("gcs_service_pb2"), f"{method}Request")(**fields)
        channels = importlib.import_module("ray._private.grpc_utils")
        options = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]
        with channels.init_grpc_channel(self.address, options) as channel:
            return getattr(stub(channel), method)(request, timeout=_TIMEOUT_S)

    def read(self) -> RayState:
        sdk = importlib.import_module("ray.autoscaler.v2.sdk")
        state = sdk.get_cluster_resource_state(self._client)
        dead = _generated("autoscaler_pb2").NodeStatus.DEAD
        live = (each for each in state.node_states if each.status != dead)
        requests = (*_requests(state), *self._reserves_of_v1())
        return RayState({e.instance_id or e.node_id.hex(): _node(e) for e in live}, requests)

    def _reserves_of_v1(self) -> Iterator[Demand]:
        key = b"autoscaler_resource_request"
        shapes = json.loads((self._v1 and self._client.internal_kv_get(key)) or "[]")
        return _counted(DemandKind.RESERVE, ((Bundle(tuple(sorted(e.items()))), 1) for e in shapes))

    def nodes_with_actors(self) -> set[str]:
        """Ray's ids. An actor that waits at a node would die with it, so those count too."""
        found: set[str] = set()
        for state in ("RESTARTING", "PENDING_CREATION", "ALIVE"):  # As an actor goes through them.
            actors = self._call("ActorInfo", "GetAllActorInfo", filters={"state": state})
            found.update(each.address.node_id.hex() for each in actors.actor_table_data)
        return found

    def release(self, ray_id: str, reason: str) -> bool:
        """End a node if it is idle. Its raylet decides that, so no work can slip in."""
        return _drain(self._client, ray_id, "IDLE_TERMINATION", reason)

    def drain(self, ray_id: str, reason: str) -> bool:
        """It takes no new work, and ends when it is empty. There is no deadline and no way back."""
        return _drain(self._client, ray_id, "PREEMPTION", reason)

    def mark_dead(self, node_ids: Collection[str]) -> None:
        """Those of our nodes that Ray still takes for alive."""
        nodes = [node for each, node in self.read().nodes.items() if each in node_ids]
        for node in nodes if nodes and adaptations.DEAD_NODES.applies() else ():
            why = {"reason": "UNEXPECTED_TERMINATION", "reason_message": _SEEN_DEAD}
            ray_id = bytes.fromhex(node.id)
            self._call("NodeInfo", "UnregisterNode", node_id=ray_id, node_death_info=why)

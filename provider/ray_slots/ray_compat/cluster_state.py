"""What the head's GCS knows, and what it can be told, as the autoscaler does both."""

from __future__ import annotations

import collections
import functools
import importlib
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
from ray_slots.ray_compat import adaptations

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
    selectors = tuple(map(_conditions, request.label_selectors))
    resources = [(name, amount) for name, amount in request.resources_bundle.items() if amount]
    return Bundle(tuple(sorted(resources)), selectors if all(selectors) else ())


def _conditions(selector: Any) -> tuple[Condition, ...]:
    among = _generated("common_pb2").LABEL_OPERATOR_IN
    return tuple(
        Condition(
            label=constraint.label_key,
            values=tuple(sorted(constraint.label_values)),
            is_among=constraint.operator == among,
        )
        for constraint in selector.label_constraints
    )


def _counted(kind: DemandKind, requests: Iterable[Any]) -> list[Demand]:
    """Work inside a placement group is left out: it needs no node of its own."""
    counts: collections.Counter[Bundle] = collections.Counter()
    for counted in requests:
        bundle = _bundle(counted.request)
        if not any(_OF_A_GROUP.search(name) for name, _ in bundle.resources):
            counts[bundle] += counted.count
    return [Demand(kind, (bundle,), count) for bundle, count in sorted(counts.items()) if count]


def _group(details: str, wanted: Any) -> Demand:
    name, strategy, *_ = [*re.split("[:|]", details), "PACK"]
    bundles = tuple(map(_bundle, wanted.resource_requests))
    locality = getattr(wanted, "locality_requirement", None)  # An older Ray has none.
    if locality is None:
        return Demand(DemandKind.GROUP, bundles, name=name, strategy=strategy)
    # A group that has lost a node has to stay where its others are.
    if staying := _conditions(locality.label_selector):
        bundles = tuple(bundle.narrowed(*staying) for bundle in bundles)
    label = locality.locality_constraint.label_name
    return Demand(DemandKind.GROUP, bundles, name=name, strategy=strategy, same_label=label)


def _demands(state: Any) -> Iterator[Demand]:
    yield from _counted(DemandKind.TASKS, state.pending_resource_requests)
    for gang in state.pending_gang_resource_requests:
        # `gang.requests` has the same bundles, but without their label selectors.
        if gang.bundle_selectors and gang.bundle_selectors[0].resource_requests:
            yield _group(gang.details, gang.bundle_selectors[0])
    for constraint in state.cluster_resource_constraints:  # Ray keeps only the latest.
        yield from _counted(DemandKind.RESERVE, constraint.resource_requests)


def _activity(node: Any) -> Activity:
    status = _generated("autoscaler_pb2").NodeStatus
    if node.status == status.IDLE or (node.status == status.DRAINING and not node.node_activity):
        return Activity.IDLE
    stores = ["object_store_memory" in activity for activity in node.node_activity]
    return Activity.STORING if stores and all(stores) else Activity.BUSY


def _node(node: Any) -> RayNode:
    total = dict(node.total_resources)
    return RayNode(
        type=node.ray_node_type_name,
        is_draining=node.status == _generated("autoscaler_pb2").NodeStatus.DRAINING,
        id=node.node_id.hex(),
        activity=_activity(node),
        available=dict(node.available_resources),
        total=Capacity(total, dict(node.labels)),
        idle_s=node.idle_duration_ms / 1000,
        has_group=any(name.startswith("bundle_group_") for name in total),
    )


class ClusterState:
    """A call that fails spoils no other."""

    def __init__(self, address: str) -> None:
        self.address = address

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
        nodes = {
            node.instance_id or node.node_id.hex(): _node(node)
            for node in state.node_states
            if node.status != dead
        }
        return RayState(nodes, tuple(_demands(state)))

    def nodes_with_actors(self) -> set[str]:
        """Ray's ids. An actor that waits at a node would die with it, so those count too."""
        found: set[str] = set()
        for state in ("RESTARTING", "PENDING_CREATION", "ALIVE"):  # As an actor goes through them.
            actors = self._call("ActorInfo", "GetAllActorInfo", filters={"state": state})
            found.update(actor.address.node_id.hex() for actor in actors.actor_table_data)
        return found

    def release(self, ray_id: str, reason: str) -> bool:
        """End a node if it is idle. Its raylet decides that, so no work can slip in."""
        return _drain(self._client, ray_id, "IDLE_TERMINATION", reason)

    def drain(self, ray_id: str, reason: str) -> bool:
        """It takes no new work, and ends when it is empty. There is no deadline and no way back."""
        return _drain(self._client, ray_id, "PREEMPTION", reason)

    def mark_dead(self, node_ids: Collection[str]) -> None:
        """Those of our nodes that Ray still takes for alive."""
        if not adaptations.DEAD_NODES.applies():
            return
        live = self.read().nodes
        for node in (live[node_id] for node_id in node_ids if node_id in live):
            why = {"reason": "UNEXPECTED_TERMINATION", "reason_message": _SEEN_DEAD}
            ray_id = bytes.fromhex(node.id)
            self._call("NodeInfo", "UnregisterNode", node_id=ray_id, node_death_info=why)

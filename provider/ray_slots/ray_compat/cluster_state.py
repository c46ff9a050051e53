"""What the head's GCS knows, and what it can be told, as the autoscaler does both."""

from __future__ import annotations

import collections
import functools
import importlib
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from ray_slots.model.demand import (
    HOLDERS_MARK,
    IMPLICIT_RESOURCE,
    JOBS_MARK,
    PLACEHOLDERS_MARK,
    Activity,
    Actor,
    ActorRole,
    Bundle,
    Capacity,
    Condition,
    Demand,
    DemandKind,
    RayNode,
    RayState,
    Workers,
)
from ray_slots.model.nodes import Node
from ray_slots.ray_compat import adaptations, placeholders, raylet, reserved

_SEEN_DEAD = "its host reports that it has ended; `ray-slots events` says why"
_OF_A_GROUP = re.compile(r"_group_(\d+_)?[0-9a-f]{36}$")
_STORE, _FETCHING = "object_store_memory", "Pulling task arguments"  # In a node's activities.
_HEAD = "node:__internal_head__"
_SERVE_REPLICA = "ServeReplica"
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
    for node in importlib.import_module("ray").nodes():
        if node["NodeID"] == node_id and node["Alive"]:
            workers = raylet.workers(node["NodeManagerAddress"], node["NodeManagerPort"])
            if workers.has_owner or workers.has_driver:
                return True  # The scheduler has it hand on its GPUs, once somebody wants them.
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
    """Work inside a placement group needs no new node, and our own actors are known already."""
    counts: collections.Counter[Bundle] = collections.Counter()
    for counted in requests:
        bundle = _bundle(counted.request)
        names = dict(bundle.resources)
        is_ours = any(
            name.startswith((PLACEHOLDERS_MARK, HOLDERS_MARK, JOBS_MARK)) for name in names
        )
        if not (is_ours or any(map(_OF_A_GROUP.search, names))):
            counts[bundle] += counted.count
    return [Demand(kind, (bundle,), count) for bundle, count in sorted(counts.items()) if count]


def _group(details: str, wanted: Any) -> Demand:
    _, strategy, *_ = [*re.split("[:|]", details), "PACK"]
    bundles = tuple(map(_bundle, wanted.resource_requests))
    locality = getattr(wanted, "locality_requirement", None)  # An older Ray has none.
    if locality is None:
        return Demand(DemandKind.GROUP, bundles, strategy=strategy)
    # A group that has lost a node has to stay where its others are.
    if staying := _conditions(locality.label_selector):
        bundles = tuple(bundle.narrowed(*staying) for bundle in bundles)
    label = locality.locality_constraint.label_name
    return Demand(DemandKind.GROUP, bundles, strategy=strategy, same_label=label)


def _demands(state: Any) -> Iterator[Demand]:
    yield from _counted(DemandKind.TASKS, state.pending_resource_requests)
    for gang in state.pending_gang_resource_requests:
        # `gang.requests` has the same bundles, but without their label selectors.
        if gang.bundle_selectors and gang.bundle_selectors[0].resource_requests:
            group = _group(gang.details, gang.bundle_selectors[0])
            labels = (part.label for parts in group.bundles[0].selectors for part in parts)
            if reserved.OURS_LABEL not in labels:
                yield group
    for constraint in state.cluster_resource_constraints:  # Ray keeps only the latest.
        yield from _counted(DemandKind.RESERVE, constraint.resource_requests)


def _activity(node: Any) -> Activity:
    status = _generated("autoscaler_pb2").NodeStatus
    if node.status == status.IDLE or (node.status == status.DRAINING and not node.node_activity):
        return Activity.IDLE
    stores = [_STORE in activity for activity in node.node_activity]
    return Activity.STORING if stores and all(stores) else Activity.BUSY


def _marks(names: Iterable[str]) -> set[str]:
    """Inside a group, a resource has the group's id behind its name."""
    return {name.partition("_group_")[0] for name in names if name.startswith(IMPLICIT_RESOURCE)}


def _jobs(marks: Iterable[str]) -> tuple[int, ...]:
    numbers = (mark.removeprefix(JOBS_MARK) for mark in marks if mark.startswith(JOBS_MARK))
    return tuple(sorted(map(int, numbers)))


def _node(node: Any) -> RayNode:
    total = dict(node.total_resources)
    marks = _marks(name for name, left in node.available_resources.items() if left < 1)
    return RayNode(
        type=node.ray_node_type_name,
        is_draining=node.status == _generated("autoscaler_pb2").NodeStatus.DRAINING,
        id=node.node_id.hex(),
        activity=_activity(node),
        available=dict(node.available_resources),
        total=Capacity(total, dict(node.labels)),
        idle_s=node.idle_duration_ms / 1000,
        has_group=any(name.startswith("bundle_group_") for name in total),
        has_holder=HOLDERS_MARK in marks,
        jobs=_jobs(marks),
        has_objects=any(_STORE in activity for activity in node.node_activity),
        is_fetching=any(_FETCHING in activity for activity in node.node_activity),
    )


def _actor(actor: Any) -> Actor:
    resources = dict(actor.required_resources)
    node, role = actor.address.node_id.hex(), ActorRole.WORK
    if PLACEHOLDERS_MARK in resources:  # Until it has started, Ray may name another node.
        node, role = placeholders.node_of(actor.name), ActorRole.PLACEHOLDER
    elif HOLDERS_MARK in _marks(resources):
        role = ActorRole.HOLDER
    elif actor.class_name.startswith(_SERVE_REPLICA):
        role = ActorRole.SERVICE
    is_alive = actor.state == _generated("gcs_pb2").ActorTableData.ALIVE
    own = [(name, amount) for name, amount in resources.items() if not _OF_A_GROUP.search(name)]
    gpus = [entry for entry in actor.resource_mapping if entry.name == "GPU" and is_alive]
    return Actor(
        id=actor.actor_id.hex(),
        node=node,
        role=role,
        is_alive=is_alive,
        uses_the_slot=Bundle(tuple(own)).uses_the_slot,
        gpu_positions=tuple(gpu.index for entry in gpus for gpu in entry.resource_ids),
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
        with raylet.channel_to(self.address) as channel:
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

    def is_in_use(self) -> bool:
        """Whether a worker has work, or there is a driver that is not Ray's own or ours."""
        drivers = self._client.get_all_job_info(timeout=_TIMEOUT_S).values()
        namespaces = (driver.config.ray_namespace for driver in drivers if not driver.is_dead)
        has_driver = any(not namespace.startswith("_ray_internal_") for namespace in namespaces)
        workers = (node for node in self.read().nodes.values() if _HEAD not in node.total.resources)
        return has_driver or not all(node.is_idle for node in workers)

    def actors(self) -> list[Actor]:
        """Also those that have yet to start. One that waits at a node would die with it."""
        found = {}
        for state in ("RESTARTING", "PENDING_CREATION", "ALIVE"):  # As an actor goes through them.
            reply = self._call("ActorInfo", "GetAllActorInfo", filters={"state": state})
            found.update({actor.actor_id: _actor(actor) for actor in reply.actor_table_data})
        return list(found.values())

    def workers(self, node: Node, with_tasks: bool = False) -> Workers:
        return raylet.workers(node.ip, node.ports["node_manager"], with_tasks)

    def kill(self, actor_id: str) -> None:
        kill = {"actor_id": bytes.fromhex(actor_id), "force_kill": True, "no_restart": True}
        self._call("ActorInfo", "KillActorViaGcs", **kill)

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

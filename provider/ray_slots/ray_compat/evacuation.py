"""A program for the head: copies a node's objects there, so that the node can end without loss.

A node that holds a result never ends, and each that lingers costs memory and ports. When an
object's node ends, its owner takes any other copy for the main one. This program keeps the copies
in the head's store until then. The node has been drained, and nothing runs on it or owns anything.
"""

from __future__ import annotations

import importlib
import os
import sys
import time
from collections.abc import Iterator
from typing import Any

from ray_slots.ray_compat import cluster_state, raylet

MOVED = "moved"
_COPY_S = 3600
_NODE_ENDS_S = 86400  # The order to end it may be held up, and the copies must outlast it.
_OWNERS_LEARN_S = 30
_RAY_LEARNS_S = 30
_AT_ONCE = 1000


def _stats(node: dict[str, Any]) -> Any:
    return raylet.stats(node["NodeManagerAddress"], node["NodeManagerPort"], with_references=True)


def _workers(ray: Any, node: dict[str, Any]) -> Any:
    """Nodes give way together, and Ray lists one for a moment after it has ended."""
    try:
        return _stats(node).core_workers_stats
    except ConnectionError:
        deadline = time.monotonic() + _RAY_LEARNS_S
        while any(listed["Alive"] and listed["NodeID"] == node["NodeID"] for listed in ray.nodes()):
            if time.monotonic() > deadline:
                raise
            time.sleep(0.2)
        return ()


def results(ray: Any, nodes: list[dict[str, Any]]) -> Iterator[Any]:
    """A borrowed reference to each finished result in the cluster."""
    common = importlib.import_module("ray.core.generated.common_pb2")
    core = ray._private.worker.global_worker.core_worker
    for node in nodes:
        for worker in _workers(ray, node):
            owner = common.Address(
                node_id=bytes.fromhex(node["NodeID"]),
                ip_address=worker.ip_address,
                port=worker.port,
                worker_id=worker.worker_id,
            ).SerializeToString()
            for known in worker.object_refs:
                if known.task_status == common.TaskStatus.FINISHED and known.object_size > 0:
                    ref = ray.ObjectRef(known.object_id, owner)
                    core.deserialize_and_register_object_ref(
                        known.object_id, ray.ObjectRef.nil(), owner, b""
                    )
                    yield ref


def _held_by(ray: Any, ray_id: str) -> list[Any]:
    nodes = {listed["NodeID"]: listed for listed in ray.nodes() if listed["Alive"]}
    refs, held = list(results(ray, list(nodes.values()))), []
    for first in range(0, len(refs), _AT_ONCE):
        places = ray.experimental.get_object_locations(refs[first : first + _AT_ONCE], 60_000)
        held += [ref for ref, place in places.items() if ray_id in place["node_ids"]]
    if len(held) < _stats(nodes[ray_id]).store_stats.num_object_store_primary_copies:
        sys.exit("the owners of some of its objects were not found")
    return held


def main() -> None:
    (ray_id,) = sys.argv[1:]
    ray = importlib.import_module("ray")
    cluster = cluster_state.ClusterState(os.environ["RAY_ADDRESS"])
    ray.init(address=cluster.address, namespace="ray-slots", log_to_driver=False, logging_level=40)

    def node() -> Any:
        return next((known for known in cluster.read().nodes.values() if known.id == ray_id), None)

    refs = _held_by(ray, ray_id)
    copies = ray._private.worker.global_worker.core_worker.get_objects(refs, 1000 * _COPY_S)
    if not all(copy and copy[0] for copy in copies):
        sys.exit("some of its objects could not be copied")
    print(MOVED, flush=True)
    deadline = time.monotonic() + _NODE_ENDS_S
    while node() and time.monotonic() < deadline:
        time.sleep(1)
    time.sleep(_OWNERS_LEARN_S)

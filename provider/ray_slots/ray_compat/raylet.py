"""What a raylet knows of its workers, and the GCS does not."""

from __future__ import annotations

import collections
import importlib
from typing import Any

from ray_slots.model.demand import Workers
from ray_slots.system.ports import join_address

_TIMEOUT_S = 10
_REFERENCES_TIMEOUT_S = 30
_CHANNEL_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]


def channel_to(address: str) -> Any:
    """It carries the cluster's token."""
    channels = importlib.import_module("ray._private.grpc_utils")
    return channels.init_grpc_channel(address, _CHANNEL_OPTIONS)


def stats(ip: str, port: int, with_references: bool) -> Any:
    messages = importlib.import_module("ray.core.generated.node_manager_pb2")
    stubs = importlib.import_module("ray.core.generated.node_manager_pb2_grpc")
    request = messages.GetNodeStatsRequest(include_memory_info=with_references)
    address = join_address(ip, port)
    timeout_s = _REFERENCES_TIMEOUT_S if with_references else _TIMEOUT_S
    try:
        with channel_to(address) as channel:
            return stubs.NodeManagerServiceStub(channel).GetNodeStats(request, timeout=timeout_s)
    except importlib.import_module("grpc").RpcError as error:
        raise ConnectionError(
            f"the raylet at {address} does not answer: {error.details()}"
        ) from None


def workers(ip: str, port: int, with_tasks: bool = False) -> Workers:
    """`with_tasks` has each of them list all its references, which can be many."""
    common = importlib.import_module("ray.core.generated.common_pb2")
    every = stats(ip, port, with_references=with_tasks).core_workers_stats
    gpu_use: dict[int, float] = collections.defaultdict(float)
    for worker in every:
        for gpu in worker.used_resources["GPU"].resource_slots:
            gpu_use[gpu.slot] += gpu.allocation
    return Workers(
        gpu_use=dict(gpu_use),
        has_task=any(worker.num_running_tasks and not _is_actor(worker) for worker in every),
        has_driver=any(worker.worker_type == common.WorkerType.DRIVER for worker in every),
        has_owner=any(
            worker.num_owned_objects or worker.num_owned_actors or worker.num_pending_tasks
            for worker in every
        ),
        unplaced_tasks=frozenset(
            reference.object_id.hex()
            for worker in every
            for reference in worker.object_refs
            if reference.task_status == common.TaskStatus.PENDING_NODE_ASSIGNMENT
        ),
    )


def _is_actor(worker: Any) -> bool:
    return bool(worker.actor_id.strip(b"\xff"))  # Ray's id for none has every bit set.

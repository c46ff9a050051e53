"""The variables from which Ray takes a node's identity, resources, labels and limits."""

from __future__ import annotations

import json
import math
from collections.abc import Collection, Mapping
from typing import Any

from ray_slots.model.spec import Timing
from ray_slots.ray_compat import adaptations
from ray_slots.system import envvars

START_HOOK = "RAY_START_HOOK"
V1_NODE_RESOURCE = "NODE_ID_AS_RESOURCE"  # By which autoscaler v1 tells nodes apart.
_RESOURCES = "RAY_OVERRIDE_RESOURCES"
_LABELS = "RAY_OVERRIDE_LABELS"
_ID, _TYPE = "RAY_CLOUD_INSTANCE_ID", "RAY_NODE_TYPE_NAME"
PER_NODE = (_ID, _TYPE, _RESOURCES, _LABELS)
OF_TYPE = (*PER_NODE, envvars.TYPE, envvars.NODE_ID)  # What changes with a node's type.
NEVER_MS = 2**31 - 1  # What gRPC takes for no timeout.
# What a driver needs in order to bear a cut, wherever it was started.
_FOR_DRIVERS = (
    *("grpc_keepalive_timeout_ms", "grpc_client_keepalive_timeout_ms"),
    *("grpc_client_keepalive_time_ms", "subscriber_timeout_ms", "fetch_fail_timeout_milliseconds"),
    "gcs_rpc_server_reconnect_timeout_s",
)
_QUICK_TICKS = {
    "AUTOSCALER_UPDATE_INTERVAL_S": "1",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "100",
    "RAY_ENABLE_CLUSTER_STATUS_LOG": "0",  # Once a second, it would drown the log.
}
# All new nodes of a type come in one call of `create_node`, and 32 such calls can run at once. Ray
# would launch ten nodes a tick, and a group's first nodes would idle until its last had come.
_WHOLE_BURSTS = {
    "AUTOSCALER_MAX_LAUNCH_BATCH": str(2**16),
    "AUTOSCALER_MAX_CONCURRENT_LAUNCHES": str(32 * 2**16),
}
_HEAD_DEFAULTS = {
    # Slots start far more nodes than VMs do. Ray would keep each ended one in memory for a day, and
    # go through them all on each tick. `ray-slots events` has their history.
    "RAY_AUTOSCALER_RECONCILE_TERMINATED_INSTANCE_GC_RETENTION_S": "300",
    "RAY_maximum_gcs_dead_node_cached_count": "100",
}
# A raylet connects to its own object store while that is still starting, and on a busy host it
# comes too early. Ray would then wait a second, up to ten times. This is the same ten seconds.
_QUICK_CONNECT = {
    "RAY_raylet_client_connect_timeout_milliseconds": "20",
    "RAY_raylet_client_num_connect_attempts": "500",
}


def as_text(given: Mapping[str, object]) -> dict[str, str]:
    """Ray's launcher gives some values as objects, and means their JSON."""
    return {name: v if isinstance(v, str) else json.dumps(v) for name, v in given.items()}


def identity(node_id: str, node_type: str) -> dict[str, str]:
    return {_ID: node_id, _TYPE: node_type}


def offering(resources: Mapping[str, float], labels: Mapping[str, str]) -> dict[str, str]:
    return as_text({_RESOURCES: resources, _LABELS: labels})


def for_head(given: Mapping[str, Any], v1_number: int | None) -> dict[str, str]:
    """From those that Ray's launcher has given."""
    # A task that waits for a type with no capacity must wait, not be cancelled.
    chosen = {**given, "RAY_enable_infeasible_task_early_exit": "false", **_WHOLE_BURSTS}
    if v1_number:
        chosen[_RESOURCES] = {**given.get(_RESOURCES, {}), V1_NODE_RESOURCE: v1_number}
    return as_text(chosen)


def head_defaults(speedups: Collection[str], token_auth: bool) -> dict[str, str]:
    defaults = dict(_HEAD_DEFAULTS)
    if adaptations.QUICK_TICKS.name in speedups:
        defaults.update(_QUICK_TICKS)
    if not token_auth:  # Ray 2.60 would use any token that it finds, which workers lack.
        defaults["RAY_AUTH_MODE"] = "disabled"
    return defaults


def _longest_cut_s(timing: Timing) -> int:
    """TCP and gRPC back off as a cut goes on, so they see its end up to two minutes late."""
    return math.ceil(timing.unreachable_s + min(timing.unreachable_s, 120) + 30)


def _health_checks(timing: Timing) -> tuple[int, int, int]:
    """How many a node may fail in a row, the ms between them, and the ms that each may take."""
    cut_ms = 1000 * _longest_cut_s(timing)
    return 21, cut_ms // 20, max(1000, cut_ms // 80)


def node_is_given_up_s(timing: Timing) -> int:
    """By then the head has called a silent node dead."""
    count, period_ms, timeout_ms = _health_checks(timing)
    return count * (period_ms + timeout_ms) // 1000 + 10


def patience(timing: Timing) -> dict[str, str]:
    """For every process of a cluster: how long Ray bears with a cut network, and a busy host."""
    cut_s = _longest_cut_s(timing)
    count, period_ms, timeout_ms = _health_checks(timing)
    start_s = math.ceil(max(300, timing.start_timeout_s))
    chosen = {
        "RAY_health_check_failure_threshold": count,
        "RAY_health_check_period_ms": period_ms,
        "RAY_health_check_timeout_ms": timeout_ms,
        "RAY_gcs_rpc_server_reconnect_timeout_s": cut_s,
        # A call that is under way, such as a whole task, ends with its connection. The node's
        # supervisor gives that its deadline: see `silent_peers`.
        "RAY_grpc_keepalive_timeout_ms": NEVER_MS,
        "RAY_grpc_client_keepalive_timeout_ms": NEVER_MS,
        "RAY_grpc_client_keepalive_time_ms": 70_000,  # Ray's servers allow a ping a minute.
        "RAY_subscriber_timeout_ms": 1000 * (300 + cut_s),
        # The pauses between tries to fetch an object double.
        "RAY_fetch_fail_timeout_milliseconds": 1000 * (600 + 2 * cut_s),
        "RAY_agent_register_timeout_ms": 1000 * start_s,
        "RAY_worker_register_timeout_seconds": start_s,
        "RAY_gcs_server_port_wait_time_s": start_s,
        "RAY_DASHBOARD_STARTUP_TIMEOUT_S": start_s,
        "RAY_DASHBOARD_SUBPROCESS_MODULE_WAIT_READY_TIMEOUT": start_s,
    }
    return as_text(chosen)


def system_config(env: Mapping[str, str]) -> dict[str, int]:
    """The part of the head's `patience` that Ray is to hand to every driver."""
    return {name: int(env[f"RAY_{name}"]) for name in _FOR_DRIVERS if f"RAY_{name}" in env}


def beside_the_head() -> dict[str, str]:
    """Defaults for a worker on the head's host. Ray Serve starts a proxy on each node that has a
    replica, and all would share the head's port. One that is to stop would then go on getting
    requests, fail health checks, and keep its node from ending."""
    return {"RAY_SERVE_WORKER_PROXY_HTTP_PORT": "0", "RAY_SERVE_WORKER_PROXY_GRPC_PORT": "0"}


def metrics_ports(autoscaler: int, dashboard: int) -> dict[str, str]:
    return {"AUTOSCALER_METRIC_PORT": str(autoscaler), "DASHBOARD_METRIC_PORT": str(dashboard)}


def for_ray_start(env: Mapping[str, str]) -> dict[str, str]:
    """`env`, as every `ray start` needs it."""
    chosen = {k: v for k, v in env.items() if k not in ("RAY_ADDRESS", "RAY_API_SERVER_ADDRESS")}
    chosen["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "1"  # At 0, Ray refuses to start a second node.
    # A raylet reports the waiting tasks of only 100 functions, and the others would starve.
    chosen.setdefault("RAY_max_resource_shapes_per_load_report", "2000")
    chosen["SPT_NOENV"] = "1"  # Or an agent's title overwrites the node's mark in /proc.
    if adaptations.QUICK_CONNECT.is_on() and not env.keys() & _QUICK_CONNECT.keys():
        chosen.update(_QUICK_CONNECT)
    return chosen

"""Ray's autoscaler, seen from the provider that it calls."""

from __future__ import annotations

import dataclasses
import gc
import importlib
import logging
import re
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any, Protocol

from ray_slots.ray_compat import adaptations

_REPEAT_S = 60
# Ray only logs the error of a tick that fails, where `status` would not see it. These get it.
LOOP_LOGGERS = ("ray.autoscaler.v2.autoscaler", "ray.autoscaler._private.autoscaler")


def provider_flags(v1: bool) -> dict[str, bool]:
    """We set workers up ourselves, straight from `create_node`, and notice their deaths."""
    return {
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "worker_liveness_check": False,
        "use_node_id_as_ip": v1,  # It would take the nodes of one host for one node.
    }


class LaunchPolicy(Protocol):
    def to_launch(self, unallocated: Counter[str]) -> Counter[str]:
        """By type, how many more nodes to launch. `unallocated` are Ray's open requests."""

    def is_needed(self, node_id: str) -> bool:
        """Whether a node must not time out, though Ray may take it for idle."""

    def is_hopeless(self, resources: dict[str, float]) -> bool:
        """Whether no slot could ever serve a task or a group with these resources in all."""


def can_follow_a_policy(v1: bool) -> bool:
    """Otherwise Ray's own scheduler has to decide alone."""
    return not v1 and adaptations.LAUNCH_POLICY.applies()


def follow(policy: LaunchPolicy) -> None:
    """Have Ray's scheduler reply with the policy's launches, and with no others.

    Ray goes on ending idle nodes, and warning drivers of work that cannot run.
    """
    scheduler = importlib.import_module("ray.autoscaler.v2.scheduler").ResourceDemandScheduler
    schedule = scheduler.schedule

    def schedule_by_policy(self: Any, request: Any) -> Any:
        for instance in request.current_instances:
            if instance.ray_node and policy.is_needed(instance.ray_node.instance_id):
                instance.ray_node.idle_duration_ms = 0
        counts = scheduler.ScheduleContext.from_schedule_request(request).get_cluster_shape()
        launches = policy.to_launch(_unallocated(request.current_instances))
        node_types = {
            name: _with_launches(config, counts.get(name, 0), launches[name])
            for name, config in request.node_type_configs.items()
        }
        hopeless = [
            tasks
            for tasks in request.resource_requests
            if policy.is_hopeless(dict(tasks.request.resources_bundle))
        ]
        hopeless_groups = [
            group for group in request.gang_resource_requests if policy.is_hopeless(_total(group))
        ]
        narrowed = dataclasses.replace(
            request,
            node_type_configs=node_types,
            max_num_nodes=None,
            resource_requests=hopeless,
            gang_resource_requests=hopeless_groups,
            cluster_resource_constraints=[],
        )
        return schedule(self, narrowed)

    scheduler.schedule = schedule_by_policy


def _total(group: Any) -> dict[str, float]:
    amounts: dict[str, float] = {}
    for bundle in group.requests:
        for name, amount in bundle.resources_bundle.items():
            amounts[name] = amounts.get(name, 0) + amount
    return amounts


def _unallocated(instances: Iterable[Any]) -> Counter[str]:
    status = importlib.import_module("ray.core.generated.instance_manager_pb2").Instance
    records = [instance.im_instance for instance in instances if instance.im_instance]
    open_statuses = status.QUEUED, status.REQUESTED
    return Counter(record.instance_type for record in records if record.status in open_statuses)


def _with_launches(config: Any, count: int, launches: int) -> Any:
    """Ray launches up to a type's minimum, and kills down to its maximum. So it is given the
    limits at which it launches just these. The file's limits are the policy's to keep."""
    least = count + launches if launches else min(config.min_worker_nodes, count)
    return dataclasses.replace(config, min_worker_nodes=least, max_worker_nodes=count + launches)


def replace_sleep(sleep: Callable[[float], None]) -> None:
    """That between two ticks. The autoscaler's loop is this process's main module."""
    vars(sys.modules["__main__"])["time"] = SimpleNamespace(**{**vars(time), "sleep": sleep})


def hush_warnings() -> None:
    """Drop the one about legacy keys that Ray has itself added to the config. Let the one about
    waiting work, which goes to every driver, through once a minute."""
    config_logger = logging.getLogger("ray.autoscaler._private.util")
    config_logger.addFilter(lambda record: "empty legacy field" not in str(record.msg))
    said: dict[str, float] = {}

    def is_news(record: logging.LogRecord) -> bool:
        found = re.search(r'"No available node types[^"]*', str(record.msg))
        if not found:
            return True
        now = time.monotonic()
        for text in [text for text, at in said.items() if now - at > _REPEAT_S]:
            del said[text]
        return said.setdefault(found[0], now) == now

    logging.getLogger("_ray_event_logger").addFilter(is_news)


def serve_metrics(collector: object) -> None:
    """Ray gives a provider no way to its registry, so that is looked for among all objects."""
    module = sys.modules.get("ray.autoscaler._private.prom_metrics")
    if module and adaptations.METRICS_ENDPOINT.applies():
        for candidate in gc.get_objects():
            if type(candidate) is module.AutoscalerPrometheusMetrics:
                candidate.registry.register(collector)

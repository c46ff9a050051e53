"""Ray's autoscaler, seen from the provider that it calls."""

from __future__ import annotations

import dataclasses
import gc
import importlib
import importlib.util
import logging
import re
import sys
import time
from collections.abc import Callable
from typing import Any

from ray_slots.ray_compat import adaptations

_REPEAT_S = 60


# An exception that one of these logs has cost a whole tick.
LOOP_LOGGERS = ("ray.autoscaler.v2.autoscaler", "ray.autoscaler._private.autoscaler")


def provider_flags(v1: bool) -> dict[str, bool]:
    """We set workers up ourselves, straight from `create_node`, and notice their deaths."""
    return {
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "worker_liveness_check": False,
        "use_node_id_as_ip": v1,  # It would take the nodes of one host for one node.
    }


def leave_launches_to_us(
    v1: bool, is_hopeless: Callable[[dict[str, float]], bool], is_needed: Callable[[str], bool]
) -> None:
    """Ray still ends the idle nodes that no work is about to need. Of the demand, it is shown only
    the tasks of which it should warn drivers."""
    if not adaptations.OWN_LAUNCHES.applies():
        return
    if v1:
        autoscaler = importlib.import_module("ray.autoscaler._private.autoscaler")
        autoscaler.StandardAutoscaler.launch_required_nodes = lambda *_: None
        return
    scheduler = importlib.import_module("ray.autoscaler.v2.scheduler").ResourceDemandScheduler
    schedule = scheduler.schedule

    def without_demand(self: Any, request: Any) -> Any:
        for node in filter(None, (each.ray_node for each in request.current_instances)):
            if is_needed(node.instance_id):
                node.idle_duration_ms = 0
        waiting = request.resource_requests
        shown = [each for each in waiting if is_hopeless(dict(each.request.resources_bundle))]
        hidden: dict[str, Any] = {"gang_resource_requests": [], "cluster_resource_constraints": []}
        return schedule(self, dataclasses.replace(request, resource_requests=shown, **hidden))

    scheduler.schedule = without_demand
    scheduler.ScheduleContext.get_launch_requests = lambda _: []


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


def note_termination_reasons(reasons: dict[str, str]) -> None:
    """Ray tells a provider what to terminate, and only its log why. Fill that in, by node id."""

    def note(record: logging.LogRecord) -> bool:
        pattern = r"->TERMINATING \(.*cloud_instance_id=([^,]+),[^)]*\): (.*)"
        if found := re.search(pattern, str(record.msg)):
            reasons[found[1]] = found[2]
        return True

    logging.getLogger("ray.autoscaler.v2.instance_manager.instance_manager").addFilter(note)


def serve_metrics(collector: object) -> None:
    """Ray gives a provider no way to its registry, so that is looked for among all objects."""
    module = sys.modules.get("ray.autoscaler._private.prom_metrics")
    if module and adaptations.METRICS_ENDPOINT.applies():
        for each in gc.get_objects():
            if type(each) is module.AutoscalerPrometheusMetrics:
                each.registry.register(collector)

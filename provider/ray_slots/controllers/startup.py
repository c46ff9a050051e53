"""Fitting into the process of Ray's autoscaler, as it builds its provider."""

from __future__ import annotations

import logging

from ray_slots import metrics
from ray_slots.controllers import head_log
from ray_slots.controllers.drivers import Drivers
from ray_slots.controllers.nodes import AutoscalerNodes
from ray_slots.controllers.scheduling import SchedulingController
from ray_slots.fleet.connection import Access
from ray_slots.fleet.fleet import Fleet
from ray_slots.protocol import paths
from ray_slots.ray_compat import adaptations, ray_autoscaler
from ray_slots.ray_compat.cluster_state import ClusterState
from ray_slots.system import ports
from ray_slots.system.runtime import REAL

logger = logging.getLogger(__name__)


def start(plan_path: str) -> AutoscalerNodes:
    head_log.attach()
    nodes = AutoscalerNodes(Fleet(Access(from_head=True)), plan_path)
    context = nodes.context
    plan = context.plan
    ray = ClusterState(ports.join_address(plan.head_ip, plan.head_port))
    is_followed = ray_autoscaler.can_follow_a_policy(plan.v1)
    if is_followed:
        ray_autoscaler.follow(context.launches)
        if adaptations.EARLY_TICK.name in plan.speedups:
            ray_autoscaler.replace_sleep(context.launches.sleep)
    else:
        logger.warning("Ray's own scheduler decides alone, so no node will give way to its work.")
    scheduling = SchedulingController(context, ray, Drivers(ray.address), is_followed)
    REAL.spawn("hearing the stages", scheduling.stages.serve, paths.stages_line(plan.epoch))
    REAL.spawn("hearing the jobs", scheduling.jobs.serve, paths.jobs_line(plan.epoch))
    nodes.start(ray, scheduling)
    ray_autoscaler.hush_warnings()
    metrics.REGISTRY.register(metrics.FromFile(context.path(paths.STAGE_METRICS_FILE)))
    ray_autoscaler.serve_metrics(metrics.REGISTRY)
    return nodes

"""Fitting into the process of Ray's autoscaler, as it builds its provider."""

from __future__ import annotations

from ray_slots import metrics
from ray_slots.controllers import head_log
from ray_slots.controllers.giving_way import Helpers
from ray_slots.controllers.nodes import AutoscalerNodes
from ray_slots.fleet.connection import Access
from ray_slots.fleet.fleet import Fleet
from ray_slots.protocol import paths
from ray_slots.ray_compat import ray_autoscaler
from ray_slots.ray_compat.cluster_state import ClusterState
from ray_slots.system import ports


def start(plan_path: str) -> AutoscalerNodes:
    head_log.attach()
    nodes = AutoscalerNodes(Fleet(Access(from_head=True)), plan_path)
    plan = nodes.context.plan
    state = ClusterState(ports.join_address(plan.head_ip, plan.head_port), plan.v1)
    scheduling = nodes.start(state, Helpers(state)).scheduling
    ray_autoscaler.leave_launches_to_us(plan.v1, scheduling.is_hopeless, scheduling.is_needed)
    ray_autoscaler.hush_warnings()
    metrics.REGISTRY.register(metrics.FromFile(nodes.context.path(paths.STAGE_METRICS_FILE)))
    ray_autoscaler.serve_metrics(metrics.REGISTRY)
    if not plan.v1:
        ray_autoscaler.note_termination_reasons(nodes.termination_reasons)
    return nodes

"""Fitting into the process of Ray's autoscaler, as it builds its provider."""

from __future__ import annotations

from ray_slots import metrics
from ray_slots.controllers import head_log
from ray_slots.controllers.early_tick import EarlyTick
from ray_slots.controllers.nodes import AutoscalerNodes
from ray_slots.fleet.connection import Access
from ray_slots.fleet.fleet import Fleet
from ray_slots.protocol import paths
from ray_slots.ray_compat import ray_autoscaler
from ray_slots.ray_compat.cluster_state import ClusterState
from ray_slots.system import ports
from ray_slots.system.runtime import REAL


def start(plan_path: str) -> AutoscalerNodes:
    head_log.attach()
    nodes = AutoscalerNodes(Fleet(Access(from_head=True)), plan_path)
    plan = nodes.context.plan
    state = ClusterState(ports.join_address(plan.head_ip, plan.head_port))
    nodes.start(state)
    ray_autoscaler.hush_warnings()
    metrics.REGISTRY.register(metrics.FromFile(nodes.context.path(paths.STAGE_METRICS_FILE)))
    ray_autoscaler.serve_metrics(metrics.REGISTRY)
    if not plan.v1:
        ray_autoscaler.meet_requests_in_part()
        ray_autoscaler.note_termination_reasons(nodes.termination_reasons)
        ray_autoscaler.replace_sleep(EarlyTick(state.waiting_demand, nodes.has_room, REAL).sleep)
    return nodes

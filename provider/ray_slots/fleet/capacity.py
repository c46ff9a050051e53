"""The autoscaler's private config file, in which each type's limit is its real capacity."""

from __future__ import annotations

import collections
import logging

import yaml

from ray_slots.config.cluster import MODULE, SETUP_KEYS
from ray_slots.core import placement
from ray_slots.fleet.board import Board
from ray_slots.fleet.plan import PLAN_KEY, Plan
from ray_slots.host import store

logger = logging.getLogger(__name__)
Limits = dict[str, tuple[int, int]]


def autoscaler_config(plan: Plan, plan_path: str, limits: Limits) -> str:
    """Ray parses and hashes this on every tick, so it holds only what Ray acts on."""
    types = {name: dict(entry) for name, entry in plan.ray["available_node_types"].items()}
    for name, (least, most) in limits.items():
        types[name].update(min_workers=least, max_workers=most)
    config: dict[str, object] = {
        key: [] for key in (*SETUP_KEYS, "cluster_synced_files", "worker_start_ray_commands")
    }
    kept = ("cluster_name", "max_workers", "upscaling_speed", "idle_timeout_minutes")
    provider = {
        "type": "external",
        "module": MODULE,
        PLAN_KEY: plan_path,
        # We set workers up ourselves, straight from `create_node`, and notice their deaths.
        "disable_node_updaters": True,
        "disable_launch_config_check": True,
        "worker_liveness_check": False,
        "use_node_id_as_ip": plan.v1,
    }
    return yaml.safe_dump(
        {
            **config,
            **{key: plan.ray[key] for key in (*kept, "head_node_type")},
            "available_node_types": types,
            "provider": provider,
            "auth": {},
            "file_mounts": {},
        }
    )


def limits(plan: Plan, board: Board) -> Limits:
    with board.changed:
        # Ray stops counting a node once it knows of its drain.
        counted = (view.node for view in board.live.values() if not view.node.drain_announced)
        nodes = collections.Counter(node.type for node in counted)
        found = {}
        for name, entry in plan.types.items():
            # Nodes on slots that left the file are drained by us, not killed by Ray's limit.
            most = max(entry["max_workers"], min(nodes[name], plan.written_limits.get(name, 0)))
            found[name] = placement.worker_limits(
                entry["min_workers"], most, nodes[name], board.available(name)
            )
        return found


class Capacity:
    def __init__(self, board: Board, plan_path: str, config_path: str) -> None:
        self._board = board
        self._plan_path = plan_path
        self._config_path = config_path
        self._shown: tuple[Plan | None, Limits] = (None, {})

    def publish(self, plan: Plan) -> None:
        now = limits(plan, self._board)
        shown_plan, before = self._shown
        if plan is shown_plan and now == before:
            return
        text = autoscaler_config(plan, self._plan_path, now)
        store.write_private(self._config_path, text.encode())
        self._shown = plan, now
        for name, (_, most) in now.items():
            if most != before.get(name, (0, plan.types[name]["max_workers"]))[1]:
                logger.info("Type %s can now have %d nodes.%s", name, most, self._why(name))

    def _why(self, node_type: str) -> str:
        out = [
            f" {slot.name} is {placement.refusal(status, node_type)}."
            for slot, status in self._board.slots()
            if node_type in slot.types and not (status.node or placement.serves(status, node_type))
        ]
        return "".join(out[:8])

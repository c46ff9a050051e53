"""The config file that Ray's autoscaler gets."""

from __future__ import annotations

import yaml

from ray_slots.config.reading import values
from ray_slots.config.reading.cluster import MODULE, SETUP_KEYS
from ray_slots.protocol.plan import PLAN_KEY, Plan
from ray_slots.ray_compat import ray_autoscaler


def render(plan: Plan, plan_path: str) -> str:
    """Ray parses and hashes this on every tick, so it holds only what Ray acts on."""
    types = {name: dict(entry) for name, entry in plan.ray["available_node_types"].items()}
    for name in plan.types:
        # Deciding alone, Ray kills nodes to get under a limit. Those on slots that have left the
        # file are drained by us.
        types[name]["max_workers"] = max(plan.written_limits.get(name, 0), plan.limits.most[name])
    config: dict[str, object] = {
        key: [] for key in (*SETUP_KEYS, "cluster_synced_files", "worker_start_ray_commands")
    }
    kept = ("cluster_name", "max_workers", "idle_timeout_minutes")
    provider = {
        "type": "external",
        "module": MODULE,
        PLAN_KEY: plan_path,
        **ray_autoscaler.provider_flags(plan.v1),
    }
    return yaml.safe_dump(
        {
            **config,
            **{key: plan.ray[key] for key in (*kept, "head_node_type")},
            "upscaling_speed": values.MOST_SLOTS,  # A burst is launched together.
            "available_node_types": types,
            "provider": provider,
            "auth": {},
            "file_mounts": {},
        }
    )

"""The uses of Ray's internals that are switched off where they do not apply to the installed Ray.

Any other use has its reason in a comment, where it is made.

`doctor` shows what does not apply. Each has a test against the real Ray that is marked `contract`
with its name, so `pytest -m contract` says whether a new Ray can be added to the tested releases.
"""

from __future__ import annotations

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from ray_slots.ray_compat.package import installed_version, package_folder, release
from ray_slots.system import envvars

Release = tuple[int, int]
OLDEST, NEWEST = (2, 52), (2, 61)  # Those that have been tested. An earlier one has no token.
NEWEST_TESTED = f"{NEWEST[0]}.{NEWEST[1]}"
EVERY = "all"  # In `speedups_off`.


@dataclass(frozen=True)
class Adaptation:
    name: str
    reason: str
    marks: dict[str, list[str]]  # By file in Ray's package: text that has to be there.
    since: Release | None = None  # Only a speed-up has this: the oldest release that it suits.
    is_optional: bool = False  # An older Ray lacks what it is for, which is no cause for a warning.

    @property
    def is_speedup(self) -> bool:
        return self.since is not None

    def obstacle(self) -> str | None:
        """Why it does not apply to the installed Ray. This reads Ray's files, and imports none."""
        if self.since and release(installed_version()) < self.since:
            return "it needs Ray {}.{}".format(*self.since)
        for name, marks in self.marks.items():
            text = _source(name)
            if missing := [mark for mark in marks if mark not in text]:
                return f"ray/{name} has no `{missing[0]}`"
        return None

    def applies(self) -> bool:
        return self.obstacle() is None

    def is_on(self) -> bool:
        """For a speed-up, in a process of a node: whether `ray up` chose it."""
        return self.name in os.environ.get(envvars.SPEEDUPS, "").split(",")

    def is_off_in(self, speedups_off: Collection[str]) -> bool:
        return self.name in speedups_off or EVERY in speedups_off


def _source(name: str) -> str:
    path = Path(package_folder(), name)
    return path.read_text(encoding="utf-8") if path.exists() else ""


ALL: list[Adaptation] = []


def _add(
    name: str,
    reason: str,
    marks: dict[str, list[str]],
    since: Release | None = None,
    is_optional: bool = False,
) -> Adaptation:
    ALL.append(Adaptation(name, reason, marks, since, is_optional))
    return ALL[-1]


# GPUs: `installed.py`.
GPU_NAMES = _add(
    "gpu-names",
    "Each node gets the `accelerator_type` of its own GPUs, where Ray would give it that of GPU 0.",
    {
        "_private/accelerators/nvidia_gpu.py": [
            "def _gpu_name_to_accelerator_type",
            "def get_current_node_accelerator_type",
        ]
    },
)

# Ray's autoscaler: `ray_autoscaler.py` and `cluster_state.py`.
LAUNCH_POLICY = _add(
    "launch-policy",
    "Ray cannot tell which slots exclude each other, so our policy tells it which types to launch.",
    {
        "autoscaler/v2/scheduler.py": [
            "class ResourceDemandScheduler",
            "def from_schedule_request",
            "def get_cluster_shape",
            "min_worker_nodes",
            "max_worker_nodes",
            "request.resource_requests",
            "idle_duration_ms",
        ],
        "autoscaler/v2/sdk.py": ["def get_cluster_resource_state"],
        "core/generated/gcs_service_pb2_grpc.py": ["GetAllActorInfo", "KillActorViaGcs"],
        "core/generated/common_pb2.py": ["num_owned_objects", "num_running_tasks"],
        "core/generated/gcs_pb2.py": ["resource_mapping"],
        "_private/utils.py": [
            "def set_visible_accelerator_ids",
            "def reset_visible_accelerator_env_vars",
        ],
    },
)
EVACUATION = _add(
    "evacuation",
    "Where many nodes linger only for the results that they hold, those are moved to the head.",
    {"_private/serialization.py": ["deserialize_and_register_object_ref"]},
)
DEAD_NODES = _add(
    "dead-nodes",
    "Ray waits for a silent node as for one that is cut off, even if its host has seen it die.",
    {
        "core/generated/gcs_service_pb2_grpc.py": ["UnregisterNode"],
        "_private/grpc_utils.py": ["def init_grpc_channel"],
    },
)
METRICS_ENDPOINT = _add(
    "metrics-endpoint",
    "Our metrics are served with the autoscaler's, so that we open no port.",
    {"autoscaler/_private/prom_metrics.py": ["class AutoscalerPrometheusMetrics", "self.registry"]},
)
IDLE_RELEASE = _add(
    "idle-release",
    "A reclaimed instance gives its slot back at once, not after the idle timeout.",
    {
        "autoscaler/v2/instance_manager/subscribers/ray_stopper.py": [
            "drain_node(",
            "DRAIN_NODE_REASON_IDLE_TERMINATION",
        ]
    },
)

# Nodes: `ray_node.py`, `gcs_storage.py`, `agents.py` and `runtime_envs.py`.
START_HOOK = _add(
    "start-hook",
    "A raylet must not start before its GPUs are locked, and its supervisor has to know it.",
    {
        "_private/ray_constants.py": ["RAY_START_HOOK"],
        "_private/services.py": ["process = ConsolePopen(", "--node_id="],
    },
)
LONG_CUTS = _add(
    "long-cuts",
    "Ray would end a call after a minute without a network, in any driver that is not told better.",
    {
        "_private/parameter.py": ["self._system_config = _system_config or {}"],
        "_private/services.py": ["def get_node("],
    },
)
GCS_STORAGE = _add(
    "gcs-storage",
    "A GCS that has kept its state on disk can be started again without ending any work.",
    {"_private/node.py": ['"rocksdb"', "gcs_storage_path"]},
    is_optional=True,
)
AGENT_PORT = _add(
    "agent-port",
    "A raylet exits unless its agent names its port within 15 s, which a busy host can exceed.",
    {"dashboard/agent.py": ["persist_port(", "DASHBOARD_AGENT_LISTEN_PORT_NAME"]},
    is_optional=True,
)
QUIET_AGENT = _add(
    "quiet-agent",
    "A dashboard agent opens every GPU of its host, and can report a drain as a crash.",
    {
        "dashboard/modules/reporter/gpu_providers.py": ["class NvidiaGpuProvider", "is_available"],
        "_private/process_watcher.py": ["def report_raylet_error_logs"],
    },
)
_PLUGIN_MARKS = ["def _get_path_from_hash", "_created_hash_bytes", "def delete_uri"]
SHARED_ENVIRONMENTS = _add(
    "shared-environments",
    "A `pip` or `uv` environment is built once for each host, where Ray would for each node.",
    {"_private/runtime_env/pip.py": _PLUGIN_MARKS, "_private/runtime_env/uv.py": _PLUGIN_MARKS},
)
KEPT_WORKING_DIRS = _add(
    "kept-working-dirs",
    "What work saves in its `working_dir` would be deleted with its node.",
    {
        "_private/runtime_env/working_dir.py": [
            "await download_and_unpack_package(",
            "get_local_dir_from_uri",
        ]
    },
)
OWN_RAYLET = _add(
    "own-raylet",
    "A driver on a node would attach to any raylet of its host, and end with that one's node.",
    {"_private/services.py": ["def get_node_to_connect_for_driver", "def find_gcs_addresses"]},
)
PACKED_GROUPS = _add(
    "packed-groups",
    "A `PACK` group would be spread over the idle narrow nodes of one host, where vLLM fails.",
    {"util/placement_group.py": ["def validate_placement_group", "bundle_label_selector"]},
)

# Jobs: `jobs.py`.
JOB_QUEUE = _add(
    "job-queue",
    "Ray's jobs have no order, fail after a long wait, and lose their output with their node.",
    {
        "dashboard/modules/job/job_agent.py": [
            "def get_job_manager",
            "async def run(self, server)",
        ],
        "dashboard/modules/job/common.py": ["class JobInfoStorageClient", "jobinfo_replace_kwargs"],
    },
)

# Speed-ups. Without them, Ray does what it always does.
QUICK_TICKS = _add(
    "quick-ticks",
    "The autoscaler ticks every second, and hears of demand ten times a second.",
    {"autoscaler/_private/constants.py": ["AUTOSCALER_UPDATE_INTERVAL_S"]},
    OLDEST,
)
EARLY_TICK = _add(
    "early-tick",
    "The scheduler looks for work ten times a second, and wakes the autoscaler for a launch.",
    {"autoscaler/v2/monitor.py": ["time.sleep(AUTOSCALER_UPDATE_INTERVAL_S)"]},
    OLDEST,
)
QUICK_TEARDOWN = _add(
    "quick-teardown",
    "`ray down` does not sleep for 5 s after nodes that are already gone.",
    {"autoscaler/_private/commands.py": ["time.sleep(POLL_INTERVAL)"]},
    OLDEST,
)
QUICK_CONNECT = _add(
    "quick-connect",
    "A raylet that is ahead of its own object store tries again after 20 ms, not a second.",
    {},
    OLDEST,
)
WARM_NODES = _add(
    "warm-nodes",
    "An idle slot runs `ray start` ahead, up to the moment before its first process.",
    {
        "_private/services.py": ["process = ConsolePopen("],
        "_private/utils.py": ["def write_ray_address"],
    },
    OLDEST,
)
RETYPING = _add(
    "retyping",
    "A warm node can take another of its slot's types, up to the moment when its raylet starts.",
    {
        "_private/services.py": ["--static_resource_list=", "--labels="],
        "_private/resource_and_label_spec.py": ["NODE_TYPE_NAME_ENV"],
    },
    OLDEST,
)
PRELOAD = _add(
    "preload",
    "Workers are forked from a process that has imported the modules in `preload`.",
    {
        "_private/services.py": ["--python_worker_command=", "default_worker.py"],
        "_private/workers/setup_worker.py": ["--serialized-runtime-env-context", "exec_worker"],
        "_private/runtime_env/context.py": ["update_envs(self.env_vars)", "command_prefix"],
        "_private/worker.py": ["_py_driver_sys_path"],
        "_private/utils.py": ["os.path.expandvars(value)", r"\$\{[A-Z0-9_]+\}"],
    },
    OLDEST,
)
PRELOAD_RAY = _add(
    "preload-ray",
    "That process has imported Ray too. An older Ray fixes its job's id as it is imported.",
    {"_private/worker.py": ["original_visible_accelerator_ids"]},
    (2, 61),
)
PRELOAD_AGENTS = _add(
    "preload-agents",
    "A node's two agents and its log monitor are forked too, from a preload of their own.",
    {"_private/services.py": ["--dashboard_agent_command=", "--runtime_env_agent_command="]},
    (2, 61),
)
LAZY_ARROW = _add(
    "lazy-arrow",
    "A forked worker imports Arrow and NumPy only when its task does.",
    {"_private/arrow_serialization.py": ["def _register_custom_datasets_serializers"]},
    (2, 61),
)
SPEEDUPS = [adaptation for adaptation in ALL if adaptation.is_speedup]
_NEEDS = {
    RETYPING.name: WARM_NODES.name,
    PRELOAD_RAY.name: PRELOAD.name,
    PRELOAD_AGENTS.name: PRELOAD_RAY.name,
    LAZY_ARROW.name: PRELOAD_RAY.name,
}


def needs_trial(version: str) -> bool:
    """Whether only a trial can tell that the speed-ups work. Marks show just that they might."""
    return release(version) > NEWEST and envvars.ON_TRIAL not in os.environ


def obstacles() -> dict[str, str]:
    found = {adaptation.name: adaptation.obstacle() for adaptation in ALL}
    return {name: obstacle for name, obstacle in found.items() if obstacle}


def reasons_off(
    speedups_off: Collection[str], obstacles: dict[str, str], v1: bool
) -> dict[str, str]:
    """Why each speed-up is off, by its name. The reason is empty for one that is on."""
    reasons = {}
    for speedup in SPEEDUPS:
        if speedup.is_off_in(speedups_off):
            reasons[speedup.name] = "`speedups_off` says so"
        elif v1 and speedup in (WARM_NODES, EARLY_TICK):
            reasons[speedup.name] = "not with autoscaler v1"
        elif (needed := _NEEDS.get(speedup.name)) and reasons[needed]:
            reasons[speedup.name] = f"it needs {needed}"
        else:
            reasons[speedup.name] = obstacles.get(speedup.name, "")
    return reasons

"""Where things are in a host's `state_dir`. Later releases look in the same places."""

from __future__ import annotations

import os

from ray_slots.model.nodes import home_slot
from ray_slots.model.spec import HostSettings

# In a host's folder for one cluster. Only the head has the private ones.
LOG = "log"
SETUP_DIR = "setup"
SYNCED = "synced"
PLAN_FILE = "private/plan.json"
AUTOSCALER_FILE = "private/autoscaler.yaml"
TOKEN_FILE = "private/auth_token"
VIEW_FILE = "private/view.json"
HTTP_TOKEN_FILE = "private/http_token"
STAGES_FILE = "private/stages.json"
WAITING_FILE = "private/waiting.json"
REMOVED_SLOTS_FILE = "private/removed-slots"  # Those that have left the file, and still have work.
POOL_FILE = "private/pool.json"
PINS_FILE = "private/pins.jsonl"  # Which instance has each job and conversation.
KEPT_REPLIES = "private/replies"  # On any host: those of steps, until the next step is done.
VIDEOS = "private/videos"
STAGE_METRICS_FILE = "private/stage-metrics.txt"
REMARKS_FILE = "private/remarks.json"  # What the scheduler has to say of each node.
QUEUE_ADDRESS_FILE = "private/queue-address"  # Has the path of the socket of the queue of jobs.
JOB_COMMANDS = "private/jobs"
JOBS = "jobs"
WORKING_DIRS = "working-dirs"
LINGERING = "lingering"  # The records of nodes that have handed on GPUs.
CONTAINERS = "containers"
PRELOADS = "preloads"
# Where mounted files wait to be copied into containers.
HEADS_FILES, WORKERS_FILES = "files/head", "files/workers"
# In a slot's folder.
RAY_LOGS = "ray-logs"


def stages_line(epoch: str) -> str:
    """The name of one of the scheduler's two sockets."""
    return f"stages/{epoch}"


def jobs_line(epoch: str) -> str:
    return f"jobs/{epoch}"


def host_dir(settings: HostSettings) -> str:
    return os.path.join(settings.state_dir, "clusters", settings.cluster, settings.name)


def slot_dir(settings: HostSettings, slot: str) -> str:
    return os.path.join(host_dir(settings), "slots", home_slot(slot).rpartition("/")[2])


def stage_log(settings: HostSettings, stage: str) -> str:
    return os.path.join(host_dir(settings), f"stage-{stage}.log")


def staged(cluster_directory: str, whose: str, target: str) -> str:
    """Where a file waits that is to be at `target` in a container. A last `/` is kept."""
    name = os.path.normpath(os.path.join("/~", target.removeprefix("~/")))
    path = os.path.join(cluster_directory, whose) + name
    return f"{path}/" if target.endswith("/") else path

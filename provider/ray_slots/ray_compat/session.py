"""Ray's temporary folder, and the logs in it.

Why a raylet ended, and what its jobs printed, are only there.
"""

from __future__ import annotations

import glob
import os
import re

from ray_slots.model.nodes import Ending

LATEST = "session_latest"  # A link to the folder of the newest run.
CURRENT_CLUSTER = "ray_current_cluster"  # While this file is there, Ray thinks that it is running.
LONGEST_TEMP_PATH = 43  # Ray's sockets go below the folder, and a socket's path holds 107 bytes.
RAYLET_LOG = "raylet.out"
AUTOSCALER_ERRORS = "monitor.err"
JOB_LOGS = "job-driver-*.log"


def logs(temp_folder: str) -> str:
    return os.path.join(temp_folder, LATEST, "logs")


def every_runs_logs(temp_folder: str) -> str:
    """A pattern for `glob`. The folder may be a stand-in that has only the link."""
    real = os.path.dirname(os.path.realpath(os.path.join(temp_folder, LATEST)))
    return f"{glob.escape(real)}/session_2*/logs"


def job_id(path: str) -> str:
    before, after = JOB_LOGS.split("*")
    return os.path.basename(path).removeprefix(before).removesuffix(after)


def shut_down_in_order(log: str) -> bool:
    """From the end of `raylet.out`."""
    return re.search(r"with death info: reason: (AUTOSCALER_DRAIN|EXPECTED)", log) is not None


def why_raylet_ended(log: str) -> Ending | None:
    """From the end of `raylet.out`."""
    if found := re.search(r'with death info: reason: (\w+)\s+(?:reason_message: "(.*)")?', log):
        is_drained, why = "AUTOSCALER" in found[1], (found[2] or found[1]).replace("\\", "")
        who = "the autoscaler drained it" if is_drained else "its raylet shut down"
        return Ending(f"{who}: {why}", is_drained)
    if "Failed to connect to GCS within" in log:
        return Ending("its raylet gave up on the head, which had stopped answering")
    if "marked as dead by the GCS" in log:
        return Ending("the head gave up on its raylet, which had missed its health checks")
    found = re.search(r"(?m)^\[\S+ \S+ [CF] .*?: (.*)", log)
    return Ending(f"its raylet crashed: {found[1][:300]}") if found else None

"""What Ray shows of launches, and a Ray whose scheduler has to decide alone."""

import contextlib
import os
import re
import shutil
import socket
from pathlib import Path

import pytest

from testbed.cluster import HEAD_WITH_LOGS, LEAN_HEAD, next_result
from testbed.system import until

pytestmark = pytest.mark.cluster
TASK = "result(ray.get(where.options(**on('t')).remote()))"


@pytest.mark.contract("launch-policy", "early-tick")
@pytest.mark.capability
def test_ray_status_shows_failed_and_pending_launches_and_drivers_hear_of_them(bed):
    hosts = {
        "localhost": {},
        "a": {"address": "localhost", "ports": "31200-31259", "slots": [{"gpus": 0, "types": "t"}]},
    }
    top = {
        "head_start_ray_commands": HEAD_WITH_LOGS,
        "worker_start_ray_commands": ["until [ -e ~/go ]; do sleep 0.1; done", "ray start"],
    }
    cluster = bed.cluster(hosts, top, warm_slots_per_host=0)
    cluster.up()

    def ray_status():
        script = "from ray.scripts.scripts import status; status.main([], standalone_mode=False)"
        cluster.drive(f"{script}; result(None)")
        return cluster.output

    with contextlib.ExitStack() as in_the_way, contextlib.ExitStack() as stack:
        for port in range(31201, 31260, 20):
            in_the_way.enter_context(socket.create_server(("", port)))
        driver = stack.enter_context(cluster.driver(TASK))
        until(lambda: "t: LaunchFailed" in ray_status(), what=cluster.story)
        assert "widen or move `ports`" in cluster.cli("logs", "head")
        in_the_way.close()
        until(lambda: re.search(r"Pending:\n [\w-]+: t,", ray_status()), what=ray_status)
        (bed.home / "go").touch()
        lines = driver.stdout.readlines()
    assert next_result(lines)["RAY_SLOTS_SLOT"] == "a/0"
    assert any("Adding 1 node(s) of type t" in line for line in lines), lines
    cluster.assert_every_worker_was_launched()


def ray_with_another_scheduler(bed):
    """The variables under which Ray is the same but for one name that `launch-policy` needs."""
    (installed,) = bed.prefix.glob("lib/*/site-packages/ray")
    copy = shutil.copytree(installed, bed.folder / "other/ray", copy_function=os.symlink)
    scheduler = Path(copy, "autoscaler/v2/scheduler.py")
    text = scheduler.read_text().replace("get_cluster_shape", "count_nodes")
    scheduler.unlink()
    scheduler.write_text(text)
    return {"PYTHONPATH": str(bed.folder / "other")}


@pytest.mark.contract("launch-policy")
def test_where_our_policy_does_not_apply_ray_decides_alone_and_the_main_job_works(bed):
    hosts = {"localhost": {"slots": [{"gpus": 0, "types": "t"}]}}
    top = {"head_start_ray_commands": LEAN_HEAD, "idle_timeout_minutes": 0.03}
    cluster = bed.cluster(hosts, top, env=ray_with_another_scheduler(bed), warm_slots_per_host=1)
    assert "`launch-policy` is off" in cluster.up()
    used = set()
    for _ in range(2):
        used.add(cluster.drive(TASK)["RAY_SLOTS_NODE_ID"])
        cluster.await_slot("localhost/0", state="cached")
    log = cluster.cli("logs", "head")
    # Alone, Ray may launch one more, for a task that its last report still shows as waiting.
    launched = set(re.findall(r"create_node: (\S+)", log))
    assert "decides alone" in log and len(used) == 2 and used <= launched
    cluster.assert_every_worker_was_launched()

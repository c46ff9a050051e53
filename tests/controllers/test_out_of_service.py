"""Slots that are busy, cordoned, drained or faulty, under a real autoscaler."""

import json
import os
import re
import signal
import time
from itertools import pairwise
from pathlib import Path

import pytest

from testbed.cluster import LEAN_HEAD, next_result
from testbed.system import alive, kill, until

pytestmark = pytest.mark.cluster
SLOTS = ["localhost/0", "localhost/1", "localhost/2"]


@pytest.fixture(scope="module")
def running(shared_bed):
    gpus = shared_bed.gpus(3)
    slots = [{"gpus": "0-1", "types": "big"}, {"gpus": 2, "types": "small"}]
    top = {
        "idle_timeout_minutes": 0.05,
        "head_start_ray_commands": LEAN_HEAD,
        "worker_start_ray_commands": [
            "ray start",
            "while [ -e ~/slow-start ]; do sleep 0.1; done",
        ],
    }
    options = {"check_gpus": True, "env": gpus.env, "warm_slots_per_host": 1}
    cluster = shared_bed.cluster({"localhost": {"slots": slots}}, top, **options)
    cluster.gpus = gpus
    cluster.up()
    return cluster


@pytest.fixture
def cluster(running):
    """With every slot idle and in service."""
    running.await_workers()
    running.gpus.show(0)
    running.cli("uncordon", "localhost")
    return running


@pytest.mark.contract
def test_work_goes_to_another_type_or_waits_for_its_own(cluster):
    cluster.gpus.show(0, compute={1: 0})
    cluster.cli("cordon", SLOTS[1], "--reason", "fan <noise>")
    until(lambda: re.search(r'ray_slots_slots\{state="busy".*\} 1', cluster.metrics()))
    script = """
        needs_big, hopeless = (where.options(**on("big", gpus)).remote() for gpus in (1, 2))
        result(ray.get(where.options(num_gpus=1, accelerator_type="H100").remote()))
        result(ray.get(needs_big))
    """
    folder = Path(f"/tmp/ray-slots-{os.getuid()}", cluster.status()["head"]["node_id"][-10:])
    rays_events = folder / "session_latest/logs/events/event_AUTOSCALER.log"
    watching = cluster.start("ray-slots", "status", cluster.path, "--watch")
    with cluster.driver(script) as driver, watching:
        assert next_result(driver.stdout)["RAY_SLOTS_TYPE"] == "small"
        assert any(line.startswith("Waiting: 1 x") and "fan" in line for line in watching.stdout)
        watching.kill()
        until(lambda: "localhost/1 is cordoned: fan" in cluster.cli("logs", "head"))
        until(lambda: "No available node types" in rays_events.read_text())
        assert "fan <noise> (by " in cluster.slots()[SLOTS[1]]["reason"]
        cluster.cli("uncordon", "localhost")
        assert next_result(driver.stdout)["RAY_SLOTS_SLOT"] == SLOTS[1]
    log = cluster.ray("exec", "cat /tmp/ray/session_latest/logs/monitor*")
    assert "localhost/1 is cordoned: fan" in log
    assert log.count("empty legacy field") < 9  # From before the provider was made, not each tick.
    assert "Failed to launch" not in log
    events = map(json.loads, rays_events.read_text().splitlines())
    said = sorted((e["message"], int(e["timestamp"])) for e in events if "No avail" in e["message"])
    assert said and all(a != b or later - at > 50 for (a, at), (b, later) in pairwise(said))


@pytest.mark.contract
@pytest.mark.capability
def test_a_drain_lets_work_finish_admits_none_and_keeps_its_deadline(cluster):
    script = """
        def wait():
            while not os.path.exists(os.path.expanduser("~/finish")): time.sleep(0.1)
            return "finished"
        patient, stubborn = (Holder.options(**on("big")).remote() for _ in range(2))
        result(ray.get([patient.run.remote(), stubborn.run.remote()]))
        result(ray.get(patient.run.remote(wait)))
        result(max(ray._private.state.state.get_draining_nodes().values()) / 1000)
        ray.kill(patient)
        result(ray.get(where.options(num_gpus=1).remote()))
    """
    (cluster.home / "slow-start").touch()
    with cluster.driver(script) as driver:
        patient, stubborn = next_result(driver.stdout)
        assert cluster.in_state("starting") == SLOTS[:2]  # They have work all the same.
        cluster.cli("drain", patient["RAY_SLOTS_SLOT"], "--deadline", 3600)
        deadline = time.time() + 3600
        (cluster.home / "slow-start").unlink()
        gcs = cluster.pids("gcs/gcs_server")
        until(lambda: cluster.records()[patient["RAY_SLOTS_SLOT"]]["node"]["drain_announced"])
        kill(gcs, signal.SIGSTOP)  # The deadline must hold without the head.
        try:
            cluster.cli("drain", stubborn["RAY_SLOTS_SLOT"], "--deadline", 1)
            until(lambda: not alive(stubborn["pid"]))
        finally:
            kill(gcs, signal.SIGCONT)
        (cluster.home / "finish").touch()
        assert next_result(driver.stdout) == "finished"
        assert next_result(driver.stdout) < deadline  # Or Ray would take a retry from each task.
        assert next_result(driver.stdout)["RAY_SLOTS_TYPE"] == "small"
    until(lambda: cluster.in_state("cordoned") == SLOTS[:2])


def test_a_critical_xid_drains_its_node_alone(cluster):
    nodes = cluster.drive("result(ray.get([hold('big', name).run.remote() for name in 'ab']))")
    cluster.gpus.raise_xid(int(nodes[0]["CUDA_VISIBLE_DEVICES"]), 79)
    assert "XID 79" in cluster.await_slot(nodes[0]["RAY_SLOTS_SLOT"], state="draining")["reason"]
    kill([nodes[0]["pid"]])  # With its work gone, the node need not wait for the deadline.
    cluster.await_slot(nodes[0]["RAY_SLOTS_SLOT"], state="quarantined")
    assert alive(nodes[1]["pid"])
    kill([nodes[1]["pid"]])

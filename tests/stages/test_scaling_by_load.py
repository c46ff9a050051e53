"""Stages that follow the stand-in GPUs' utilisation and a queue command."""

import pytest

from testbed.cluster import LEAN_HEAD
from testbed.system import until

pytestmark = pytest.mark.cluster
SERVE = "python -m http.server --bind 127.0.0.1 $RAY_SLOTS_PORT"


@pytest.fixture(scope="module")
def cluster(shared_bed):
    gpus, folder = shared_bed.gpus(4), shared_bed.folder
    (instance,) = gpus.split(3, 1)

    def queued(name, **more):
        (folder / name).write_text("0")
        scale = {"cooldown_s": 2, "queue_command": f"cat {folder / name}", **more}
        return {"command": SERVE, "scale": scale}

    stages = {
        "hot": {"command": SERVE, "scale": {"cooldown_s": 2, "max": 2}},
        "starved": queued("starved"),
        "mig": queued("mig", min=0),
    }
    slots = [
        {"gpus": 0, "types": "starved"},
        {"gpus": "1-2", "types": ["hot", "starved"]},
        {"gpus": instance, "types": "mig"},
    ]
    options = {"stages": stages, "check_gpus": True, "env": gpus.env}
    top = {"head_start_ray_commands": LEAN_HEAD}
    cluster = shared_bed.cluster({"localhost": {"slots": slots}}, top, **options)
    cluster.gpus, cluster.mig_slot = gpus, f"localhost/{instance[:12]}"
    for gpu in (1, 2):
        gpus.set(gpu, utilisation=95)
    cluster.up()
    return cluster


def test_a_hot_stage_grows_and_then_gives_its_slot_to_a_starved_one(cluster):
    def logged(words, times=1):
        until(lambda: cluster.stage_log().count(words) >= times, what=cluster.stage_log)

    logged("add hot, because hot: 1 instances (min 1, max 2), utilisation 95%")
    logged("created a hot", 2)
    logged("created a starved")
    (cluster.folder / "starved").write_text("7")
    for gpu in (1, 2):
        cluster.gpus.set(gpu, utilisation=0)
    logged("starved, because starved: 1 instances")
    logged("created a starved", 2)
    assert sorted(e["type"] for e in cluster.status()["instances"]) == ["hot", "starved", "starved"]


@pytest.mark.capability
def test_a_stage_on_mig_leaves_zero_for_a_queue_and_returns_to_it(cluster):
    cluster.await_warm(slot := cluster.mig_slot)
    assert "starting" not in cluster.cli("events", slot)
    (cluster.folder / "mig").write_text("5")
    assert until(lambda: cluster.instances("mig"))[0]["slot"] == slot
    (cluster.folder / "mig").write_text("0")
    cluster.await_slot(slot, state="cached")

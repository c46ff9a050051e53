"""Stages that follow the stand-in GPUs' utilisation and a queue command."""

import pytest

from testbed.cluster import LEAN_HEAD
from testbed.namespaces import GATEWAY, make_lan
from testbed.system import need_root, until

pytestmark = pytest.mark.cluster
SERVE = "python -m http.server --bind 127.0.0.1 $RAY_SLOTS_PORT"
TOP = {"head_start_ray_commands": LEAN_HEAD}


def test_a_hot_stage_grows_and_then_gives_its_slot_to_a_starved_one(bed):
    gpus, queue = bed.gpus(3), bed.folder / "queue"
    queue.write_text("0")
    stages = {
        "hot": {"command": SERVE, "scale": {"cooldown_s": 2, "max": 2}},
        "starved": {"command": SERVE, "scale": {"cooldown_s": 2, "queue_command": f"cat {queue}"}},
    }
    slots = [{"gpus": 0, "types": "starved"}, {"gpus": "1-2", "types": ["hot", "starved"]}]
    options = {"stages": stages, "check_gpus": True, "env": gpus.env}
    cluster = bed.cluster({"localhost": {"slots": slots}}, TOP, **options)
    log = bed.folder / "state/clusters/test/localhost/slots/head/log"

    def logged(words, times=1):
        until(lambda: log.read_text().count(words) >= times, what=log.read_text)

    for gpu in (1, 2):
        gpus.set(gpu, utilisation=95)
    cluster.up()
    logged("add hot, because hot: 1 instances (min 1, max 2), utilisation 95%")
    logged("created a hot", 2)
    logged("created a starved")
    queue.write_text("7")
    for gpu in (1, 2):
        gpus.set(gpu, utilisation=0)
    logged("move starved, because starved: 1 instances")
    logged("created a starved", 2)
    assert sorted(e["type"] for e in cluster.status()["instances"]) == ["hot", "starved", "starved"]


def test_a_stage_on_mig_leaves_zero_for_a_queue_and_returns_to_it(bed):
    gpus = bed.gpus(1)
    (instance,) = gpus.split(0, 1)
    queue = bed.folder / "queue"
    queue.write_text("0")
    scale = {"min": 0, "cooldown_s": 2, "queue_command": f"cat {queue}"}
    stages = {"t": {"command": SERVE, "scale": scale}}
    hosts = {"localhost": {"slots": [{"gpus": instance, "types": "t"}]}}
    cluster = bed.cluster(hosts, TOP, stages=stages, check_gpus=True, env=gpus.env)
    slot = f"localhost/{instance[:12]}"
    cluster.up()
    cluster.await_slot(slot, warm=True)
    assert "starting" not in cluster.cli("events", slot)
    queue.write_text("5")
    until(lambda: slot in cluster.cli("instance list"))
    queue.write_text("0")
    cluster.await_slot(slot, state="cached")


def test_a_service_that_other_hosts_could_not_reach_is_not_advertised(bed):
    need_root()
    make_lan()
    hosts = {"localhost": {"node_ip": GATEWAY, "slots": [{"gpus": 0, "types": "t"}]}}
    cluster = bed.cluster(hosts, TOP, stages={"t": {"command": SERVE}}, warm_slots_per_host=0)
    cluster.up()
    assert "listens on 127.0.0.1 alone" in cluster.cli("instance create", "t", code=1)

"""What works in another way on the oldest Ray. `tests/test_main_job.py` runs the main job on it."""

import json

import pytest

from testbed import door, grace, memory
from testbed.cluster import WITHOUT_DASHBOARD
from testbed.system import environment, find, free_port, kill, until

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def cluster(shared_bed):
    bed, port = shared_bed, free_port()
    bed.use(environment("conda/3.10"))
    cluster = bed.cluster(
        {"localhost": {"slots": [*memory.SLOTS, {"gpus": 2, "types": "web"}]}},
        {
            "head_start_ray_commands": WITHOUT_DASHBOARD,
            "available_node_types": {"quiet": {"min_workers": 1}},
            "idle_timeout_minutes": 0.1,
        },
        stages={"web": door.stage(bed.folder, route="/web", scale={"min": 1})},
        http={"listen": port},
        env=memory.SHORT,
        warm_slots_per_host=0,
        terminate_grace_s=10,
    )
    cluster.client = door.Client(port)
    cluster.up()
    return cluster


def test_as_it_cannot_store_its_state_the_head_comes_back_empty_and_says_so(cluster):
    def nodes():
        slots = cluster.slots()
        kept = slots["localhost/1"], slots["localhost/2"]
        return {slot["node_id"] for slot in kept if slot["state"] == "running"}

    before = until(lambda: len(found := nodes()) == 2 and found, what=cluster.story)
    kill(cluster.pids("gcs/gcs_server", RAY_SLOTS_TYPE="head"))
    until(lambda: len(nodes() - before) == 2, what=cluster.story)
    assert cluster.client.echo("/web/x")["slot"] == "localhost/2"
    assert any("starts again empty" in each for each in cluster.status()["notices"])


def test_a_job_runs_and_its_driver_attaches_to_its_own_node(cluster):
    script = "import ray; ray.init(); print(ray.get_runtime_context().get_node_id())"
    printed = cluster.cli("run", "--type", "quiet", "--", cluster.binaries / "python", "-c", script)
    node = json.loads(find(cluster.folder, "jobs/1/record.json")[0].read_text())["place"]
    assert node["ray_node_id"] in printed.split()


def test_only_the_slot_over_its_share_loses_a_worker_and_its_driver_is_told_why(cluster):
    memory.check_only_the_greedy_lose(cluster)


def test_work_gets_its_grace_period_when_its_node_is_ended(cluster):
    with_room = {"label_selector": {"ray-slots/type": "quiet"}}
    grace.check_a_drain_saves_work(cluster, "localhost/1", with_room)

"""A host that is short of memory. With a threshold of 1%, it always is."""

import json

import pytest

from testbed.cluster import LEAN_HEAD
from testbed.system import alive, environment, until

pytestmark = pytest.mark.cluster
SHORT = {
    "RAY_memory_usage_threshold": "0.01",
    "RAY_timeout_ms_task_wait_for_death_info": 60000,  # After 1 s, Ray calls an actor unavailable.
}
SMALL = {"memory": "600MiB", "object_store_memory": "100MiB"}
FILL = """
    def fill():
        sys.kept = b"x" * 800 * 2**20
        time.sleep(LINGER_S)
        return "survived"
    def outcome(reference):
        try: return ray.get(reference)
        except Exception as error: return type(error).__name__
"""


def start(bed):
    slots = [
        {"gpus": 0, "types": "greedy", **SMALL},
        {"gpus": 1, "types": "quiet", "memory": "4GiB"},
        {"gpus": 2, "types": "roomy", **SMALL, "env": {"RAY_memory_usage_threshold": "0.999"}},
    ]
    top = {"head_start_ray_commands": LEAN_HEAD}
    cluster = bed.cluster({"localhost": {"slots": slots}}, top, env=SHORT, warm_slots_per_host=0)
    cluster.up()
    cluster.spared = cluster.drive("""
        on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.01}}
        actor = Holder.options(name="head", lifetime="detached", **on_head).remote()
        result([ray.get(actor.run.remote())["pid"], keep_busy("quiet", "quiet")["pid"]])
    """)
    return cluster


@pytest.fixture(scope="module")
def cluster(shared_bed):
    return start(shared_bed)


def kills(cluster):
    events = json.loads(cluster.cli("events", "--json"))["events"]
    return [(e["slot"], e["cause"]) for e in events if "out of memory" in e["cause"]]


def check_only_the_greedy_lose(cluster):
    outcomes = cluster.drive(f"""{FILL}
    LINGER_S = 200
    task = outcome(ray.remote(max_retries=0, **on("greedy"))(fill).remote())
    result([task, outcome(Holder.options(**on("greedy")).remote().run.remote(fill))])
    """)
    assert outcomes == ["OutOfMemoryError"] * 2, cluster.cli("logs", "localhost")
    assert all(map(alive, cluster.spared))
    found = until(lambda: kills(cluster))
    assert {slot for slot, _ in found} == {"localhost/0"} and "of 0.68 GiB" in found[0][1]


@pytest.mark.contract("slot-memory")
def test_only_the_slot_over_its_share_loses_a_worker_with_rays_own_error(cluster):
    check_only_the_greedy_lose(cluster)


def test_the_same_on_the_oldest_ray(bed):
    bed.use(environment("conda/3.10"))
    check_only_the_greedy_lose(start(bed))


def test_while_there_is_room_a_slot_may_exceed_its_share(cluster):
    script = 'result(outcome(ray.remote(max_retries=0, **on("roomy"))(fill).remote()))'
    assert cluster.drive(f"{FILL}    LINGER_S = 3\n    {script}") == "survived"


def test_a_greedy_program_that_is_no_worker_is_killed_by_itself(cluster):
    assert (
        cluster.drive("""
            import subprocess
            code = "import time; kept = b'x' * 800 * 2**20; time.sleep(200)"
            call = ray.remote(max_retries=0, **on("greedy"))(subprocess.call)
            result(ray.get(call.remote([sys.executable, "-c", code])))
        """)
        == -9
    )

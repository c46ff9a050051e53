"""A host that is short of memory."""

import pytest

from testbed import memory
from testbed.cluster import LEAN_HEAD

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def cluster(shared_bed):
    slots = [
        *memory.SLOTS,
        {
            "gpus": 2,
            "types": "roomy",
            **memory.SMALL,
            "env": {"RAY_memory_usage_threshold": "0.999"},
        },
    ]
    top = {"head_start_ray_commands": LEAN_HEAD}
    hosts = {"localhost": {"slots": slots}}
    cluster = shared_bed.cluster(hosts, top, env=memory.SHORT, warm_slots_per_host=1)
    cluster.up()
    return cluster


@pytest.mark.contract
@pytest.mark.capability
def test_only_the_slot_over_its_share_loses_a_worker_and_its_driver_is_told_why(cluster):
    memory.check_only_the_greedy_lose(cluster)


def test_while_there_is_room_a_slot_may_exceed_its_share(cluster):
    script = 'result(outcome(ray.remote(max_retries=0, **on("roomy"))(fill).remote()))'
    assert cluster.drive(f"{memory.FILL}    LINGER_S = 3\n    {script}") == "survived"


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

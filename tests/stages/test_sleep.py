"""Services that sleep in place of a restart, on a real cluster with a stand-in GPU of 80 GiB."""

import pytest

from testbed import door
from testbed.cluster import LEAN_HEAD
from testbed.system import alive, free_port, until

pytestmark = [pytest.mark.cluster, pytest.mark.capability]


@pytest.fixture(scope="module")
def cluster(shared_bed):
    folder, port, gpus = shared_bed.folder, free_port(), shared_bed.gpus(1)
    paths = {"sleep_path": "/sleep?level=1", "wake_path": "/wake_up"}
    stages = {
        name: door.model_stage(folder, name, mib=mib * 1024, asleep_mib=5 * 1024) | paths
        for name, mib in {"a": 72, "b": 72, "c": 72, "greedy": 79}.items()
    }
    cluster = shared_bed.cluster(
        {"localhost": {"slots": [{"gpus": 0, "types": "worker"}]}},
        {"head_start_ray_commands": LEAN_HEAD},
        stages=stages,
        http={"listen": port},
        check_gpus=True,
        env=gpus.env,
    )
    cluster.up()
    cluster.pid = lambda name: door.Client(port).echo(f"/{name}/work")["pid"]
    cluster.files, cluster.door_port = folder, port
    return cluster


def asleep(cluster):
    return {stage["name"] for stage in cluster.status()["stages"] if stage["asleep_on"]}


def test_two_stages_swap_without_a_restart_and_a_third_ends_the_longest_sleeper(cluster):
    first = [cluster.pid(name) for name in "ab"]
    assert [cluster.pid(name) for name in "abab"] == first * 2
    until(lambda: asleep(cluster) == {"a"})
    shown = cluster.status()["stages"][0]
    assert shown["wake_s"] < shown["start_s"] and "ASLEEP ON" in cluster.cli("status")
    cluster.pid("c")
    assert not alive(first[0]) and cluster.pid("b") == first[1]


@pytest.mark.parametrize("fault", ["no-sleep", "no-wake"])
def test_a_sleep_or_a_wake_that_fails_becomes_a_restart(cluster, fault):
    before = cluster.pid("a")
    (cluster.files / fault).touch()
    cluster.pid("b")
    assert cluster.pid("a") != before and not alive(before)
    (cluster.files / fault).unlink()


def test_a_start_that_fails_beside_a_sleeper_is_made_again_without_it(cluster):
    before = cluster.pid("a")
    assert cluster.pid("greedy") and not alive(before)


def test_a_restart_ends_a_sleeper_too(cluster):
    before, _ = cluster.pid("a"), cluster.pid("b")
    cluster.cli("instance restart", "a")
    until(lambda: not alive(before))


def test_sleepers_are_gone_before_a_task_has_the_gpu(cluster):
    pids = [cluster.pid(name) for name in "ab"]
    script = f"""
    look = ray.remote(**on("worker"))(lambda: [os.path.exists(f"/proc/{{p}}") for p in {pids}])
    result(ray.get(look.remote()))
    """
    assert cluster.drive(script) == [False, False]


def test_a_request_is_served_amid_an_endless_stream_of_tasks(cluster):
    script = f"""
    import urllib.request
    task = ray.remote(**on("worker"))(lambda: time.sleep(0.2))
    waiting = [task.remote() for _ in range(3000)]
    ray.get(waiting[5])
    urllib.request.urlopen("http://127.0.0.1:{cluster.door_port}/a/work")
    result(len(ray.wait(waiting, num_returns=3000, timeout=0)[1]))
    """
    assert cluster.drive(script) > 2000

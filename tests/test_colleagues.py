"""Two Unix users, each with a cluster and a `state_dir` of their own, on the same two GPUs."""

import json
import os
import re
import socket
import subprocess

import pytest

from ray_slots.system import locks
from testbed.cluster import LEAN_HEAD, Cluster, next_result
from testbed.door import Client
from testbed.other_users import NOBODY, as_nobody
from testbed.system import until

pytestmark = pytest.mark.cluster
SLOTS = {"localhost": {"slots": [{"gpus": "0-1", "types": "w"}]}}
TASK = """
        def slot(seconds=0):
            time.sleep(seconds)
            return os.environ["RAY_SLOTS_SLOT"]
        task = ray.remote(slot).options(num_gpus=1, max_retries=0)
"""


def two_clusters(bed):
    more = {"env": bed.gpus(2).env, "check_gpus": True, "binaries": bed.prefix / "bin"}
    tops = [{"cluster_name": n, "head_start_ray_commands": LEAN_HEAD} for n in ("first", "second")]
    return [Cluster(bed.folder / top["cluster_name"], SLOTS, top, **more) for top in tops]


@pytest.fixture(scope="module")
def pair(shared_bed):
    first, second = two_clusters(shared_bed)
    second.prefix = as_nobody()
    shared_bed.folder.chmod(0o755)
    subprocess.run(["chown", "-R", str(NOBODY), second.folder], check=True)
    first.up()
    second.up()
    return first, second


def causes(cluster):
    return " ".join(e["cause"] for e in json.loads(cluster.cli("events", "--json"))["events"])


@pytest.mark.capability
def test_an_idle_node_gives_way_to_another_cluster_of_the_same_user(bed):
    first, second = two_clusters(bed)
    first.up()
    second.up()
    first.drive("result([keep_busy('w', 'a'), ray.get(where.options(**on('w')).remote())])")
    assert second.drive(TASK + "        result(ray.get(task.remote()))") == "localhost/1"
    assert "it gave way to cluster second" in causes(first)
    assert first.in_state("running") == ["localhost/0"]


def test_idle_nodes_give_way_and_a_sweep_yields_its_share_and_loses_nothing(pair):
    first, second = pair
    sweep = """
        refs = [task.remote(0.5) for _ in range(4000)]
        result(ray.get(refs[:4]))
        sys.stdin.readline()
        result(len(ray.get(ray.wait(refs, num_returns=4000, timeout=0)[0])))
    """
    with first.driver(TASK + sweep, stdin=subprocess.PIPE) as sweeping:
        next_result(sweeping.stdout)
        first.await_workers("localhost/0", "localhost/1")
        assert (
            len(set(second.drive(TASK + "        result(ray.get([task.remote(), task.remote()]))")))
            == 1
        )
        first.await_workers("localhost/0", "localhost/1")  # Long before the idle timeout.
        print(file=sweeping.stdin, flush=True)
        assert next_result(sweeping.stdout) > 4
    assert "it gave way to cluster second (user nobody)" in causes(first)
    assert "it gave way to cluster first (user root)" in causes(second)
    # A node that is told between two of its tasks counts as idle.
    assert re.search(r'ray_slots_gave_way_total\{state="(busy|idle)",type="w"\}', first.metrics())


def test_all_see_the_queue_and_garbage_in_it_does_no_harm(pair):
    first, second = pair
    held = first.drive("result([keep_busy('w', name)['pid'] for name in 'ab'])")
    garbage = [
        f"{kind}/{n:08x}/\x1b[2J/{'9' * 30}"
        for kind in ("who", "tenant", "use")
        for n in range(200)
    ]
    junk = [*map(locks.take, garbage), locks.take("ear/deaf", socket.SOCK_DGRAM)]
    with second.driver(TASK + "        result(ray.get(task.remote()))") as waiting:
        (entry,) = until(lambda: first.status()["queue"])
        assert (entry["user"], entry["cluster"], entry["gpus"]) == ("nobody", "second", 1)
        text = until(lambda: "does not give way" in (said := second.cli("status")) and said)
        assert text.count("root/first") == 2 and "\x1b" not in text
        assert "Queue: cluster second (user nobody) waits for 1 GPU since" in first.cli("status")
        assert all(each["since"] and not each["ours"] for each in second.status()["holders"])
        assert all(os.path.exists(f"/proc/{pid}") for pid in held)
        first.drive("result([ray.kill(ray.get_actor(name)) for name in 'ab'])")
        assert next_result(waiting.stdout)
    locks.release(junk)
    until(lambda: not first.status()["queue"])


def test_two_queues_of_jobs_get_a_gpu_each_and_a_worker_knows_its_own_cluster(pair):
    def running(cluster):
        listed = json.loads(cluster.cli("queue", "--json"))["jobs"]
        return [job for job in listed if job["state"] == "running"]

    for cluster in pair:
        for _ in range(6):
            cluster.cli("run", "--detach", "--name", "sweep", "--", "sleep", 10)
    until(lambda: [len(running(cluster)) for cluster in pair] == [1, 1], what=pair[0].story)
    for cluster in pair:
        cluster.cli("cancel", "sweep")
    script = """
        def found():
            from ray._private.services import find_gcs_addresses
            return [*find_gcs_addresses()] == [ray.get_runtime_context().gcs_address]
        result(ray.get(ray.remote(num_gpus=1)(found).remote()))
    """
    assert pair[0].drive(script)


def test_each_sees_what_both_have_used(pair):
    for each in pair:
        each.drive(TASK + "        result(ray.get([task.remote(1), task.remote(1)]))")

    def both(cluster):
        rows = json.loads(cluster.cli("usage", "--json", "--since", "1h"))["usage"]
        return len(rows) == 2 and {(r["user"], r["cluster"], r["type"]): r for r in rows}

    for rows in (until(lambda each=each: both(each)) for each in pair):
        assert rows.keys() == {("root", "first", "w"), ("nobody", "second", "w")}
        assert all(0 <= r["idle_gpu_hours"] < r["gpu_hours"] < 1 for r in rows.values())
        assert rows["nobody", "second", "w"]["waited_gpu_hours"] > 0
    assert "GPU-HOURS" in pair[0].cli("usage")
    assert "more than the 30 days" in pair[0].cli("usage", "--since", "9w", code=2)


def test_an_idle_stage_gives_way_and_gets_a_gpu_back_from_an_idle_node(pair):
    first, second = pair
    command = "exec python -m http.server --bind 127.0.0.1 $RAY_SLOTS_PORT"
    stage = {"slot_type": "w", "route": "/files", "command": command, "scale": {"min": 0}}
    first.config["provider"].update(stages={"files": stage}, http={"listen": "127.0.0.1:8123"})
    first.save()
    first.up("--no-restart")
    both = """
        actors = [Holder.options(num_gpus=1).remote() for _ in range(2)]
        result(len({each["pid"] for each in ray.get([a.run.remote() for a in actors])}))
    """
    for _ in range(2):
        assert second.drive(both) == 2
        assert Client(8123).text("/files/")[0] == 200
    assert any("it gave way to cluster second" in each for each in first.decisions("remove"))

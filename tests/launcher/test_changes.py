"""`ray up` and `ray down` on a cluster that has work."""

import signal

import pytest

from testbed.cluster import LEAN_HEAD, Cluster, next_result
from testbed.system import alive, find, kill, until

pytestmark = pytest.mark.cluster
ONE = {"gpus": 0, "types": "t"}


def test_a_changed_fleet_then_workers_only_then_down_with_the_head_dead_and_a_host_away(bed):
    a, b, c = bed.sshd(), bed.sshd(), bed.sshd()
    (model := bed.folder / "model.txt").write_text("v1")
    top = {
        "head_start_ray_commands": LEAN_HEAD,
        "file_mounts": {"~/model.txt": str(model)},
        "worker_setup_commands": ["cat ~/model.txt >> ~/ran"],
    }
    hosts = {"a": a.host({"gpus": 0, "types": "kept"}), "b": b.host(ONE)}
    cluster = bed.cluster(hosts, top, warm_slots_per_host=0)
    cluster.up()
    script = "result(ray.get([hold(kind, kind).run.remote() for kind in ('kept', 't')]))"
    kept, _ = cluster.drive(script)
    hosts["c"] = c.host({"gpus": 0, "types": "upscaler"})
    cluster.save()
    assert "adds the type `upscaler`" in cluster.up("--no-restart", code=1)
    hosts["c"] = c.host(ONE)
    del hosts["b"]
    model.write_text("v2")
    cluster.save()
    cluster.up("--no-restart")
    until(lambda: cluster.records()["b/0"]["node"]["gives_way"])
    until(lambda: "b/0 has left the file" in cluster.cli("status"))
    moved = cluster.drive("""
        going = ray.get_actor("t")
        new = ray.get(where.options(**on("t")).remote())
        assert ray.get(going.run.remote())["RAY_SLOTS_HOST"] == "b"  # Draining, not killed.
        ray.kill(going)
        result(new)
    """)
    assert moved["RAY_SLOTS_SLOT"] == "c/0" and (c.home / "ran").read_text() == "v2"
    until(lambda: not cluster.processes(RAY_SLOTS_HOST="b"))
    assert alive(kept["pid"])

    head = cluster.status()["head"]
    cluster.down("--workers-only")
    assert not alive(kept["pid"]) and cluster.status()["head"] == head

    worker = cluster.drive("result(keep_busy('t', 'last'))")
    (key,) = find(a.folder, "private/keys/*")
    assert key.stat().st_mode & 0o777 == 0o600
    head = cluster.processes(RAY_SLOTS_TYPE="head")
    kill(head, signal.SIGSTOP)
    kill(head)
    stranger = Cluster(cluster.folder / "stranger", {}, binaries=cluster.binaries)
    stranger.config = cluster.config
    stranger.save()
    c.stop()
    output = stranger.down(code=1)
    assert "\n  c: " in output and "Traceback" not in output
    assert not cluster.processes(RAY_SLOTS_HOST="a") and alive(worker["pid"])
    c.start()
    stranger.down()
    assert not cluster.processes(RAY_SLOTS_SCOPE="") and not key.exists()


def test_no_live_change_ends_a_running_task_or_disturbs_a_group(bed):
    slots = [{"gpus": "0-1", "types": "t"}, {"gpus": 2, "types": ["g", "t"]}]
    top = {"head_start_ray_commands": LEAN_HEAD}
    cluster = bed.cluster({"localhost": {"slots": slots}}, top, warm_slots_per_host=0)
    cluster.up()
    script = """
        def until_told():
            open(f"started-{os.getpid()}", "w").close()
            while not os.path.exists("go"): time.sleep(0.1)
            return os.environ["RAY_SLOTS_SLOT"]
        task = ray.remote(max_retries=0)(until_told)
        group = ray.util.placement_group([{"CPU": 1, "GPU": 1, "g": 1}])
        ray.get(group.ready())
        slots = ray.get([task.options(**on("t")).remote() for _ in range(2)])
        inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
        result([*sorted(slots), ray.get(task.options(scheduling_strategy=inside).remote())])
    """
    with cluster.driver(script) as driver:
        until(lambda: len(list(bed.home.glob("started-*"))) == 2, what=cluster.story)
        slots[1]["types"] = "t"
        slots.append({"gpus": 3, "types": "g"})
        cluster.config.update(max_workers=1, idle_timeout_minutes=10, setup_commands=["true"])
        cluster.config["provider"].update(env={"NEW": "1"}, share=2, ports="30000-31999")
        cluster.save()
        cluster.up("--no-restart")
        until(lambda: cluster.in_state("draining"), what=cluster.story)
        until(lambda: "localhost/2 has left the file" in cluster.cli("status"))
        (bed.home / "go").touch()
        assert next_result(driver.stdout) == [f"localhost/{gpu}" for gpu in range(3)]
    until(lambda: len(cluster.in_state("running", "draining")) <= 1, what=cluster.story)
    until(lambda: "has left the file" not in cluster.cli("status"))

"""Eight slots on two hosts over SSH, and Ray's everyday commands."""

import os
import pty
import re
import subprocess
import urllib.request
import xml.dom.minidom

import pytest

from testbed.system import accepts, free_port, until

EVERY = ["a/0", "a/1", *(f"b/{n}" for n in range(6))]


pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def running(shared_bed):
    bed = shared_bed
    a, b = bed.sshd(), bed.sshd()
    hosts = {
        "a": a.host({"gpus": 0, "types": "encoder"}, {"gpus": 1, "types": "decoder"}),
        "b": b.host({"gpus": "0-5", "types": "transformer"}),
    }
    # As `conda activate` does, this puts the real `ray` ahead of everything else.
    activate = f'export PATH={bed.prefix}/bin:"$PATH"'
    top = {
        "idle_timeout_minutes": 0.05,
        "cluster_synced_files": ["~/made-on-head"],
        "file_mounts_sync_continuously": True,
        "head_setup_commands": ["date > ~/made-on-head"],
        "worker_start_ray_commands": [
            f"{activate}; ray stop",
            f"{activate}; ray start --address=$RAY_HEAD_IP:6379 --object-manager-port=8076"
            " --resources='{\"mine\": 2}'",
        ],
    }
    cluster = bed.cluster(hosts, top, warm_slots_per_host=1)
    cluster.a, cluster.b = a, b
    cluster.up()
    return cluster


@pytest.fixture
def cluster(running):
    running.await_workers()
    return running


@pytest.mark.contract
def test_all_eight_start_at_once_without_disturbing_each_other(cluster):
    script = """
        kinds = ["encoder", "decoder"] + ["transformer"] * 6
        group = ray.util.placement_group([{"GPU": 1, "CPU": 1, kind: 1} for kind in kinds])
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as In
        places = [{**on(kind), "scheduling_strategy": In(group, n)} for n, kind in enumerate(kinds)]
        actors = [Holder.options(**place).remote() for place in places]
        seen = ray.get([actor.run.remote() for actor in actors])
        ray.get(actors[-1].run.remote(lambda: print("printed-by-a-task")))
        result([seen, [n for n in ray.nodes() if n["Alive"] and "GPU" in n["Resources"]]])
    """
    # It lingers, in case a second log monitor delivers the line too.
    seen, nodes = cluster.drive_until_printed(script, "printed-by-a-task", linger_s=3)
    assert sorted((e["RAY_SLOTS_SLOT"], e["CUDA_VISIBLE_DEVICES"]) for e in seen) == [
        (s, s[2]) for s in EVERY
    ]
    assert cluster.output.count("printed-by-a-task") == 1
    on_b = [node for node in nodes if node["Labels"]["ray-slots/host"] == "b"]
    assert sorted(node["Labels"]["ray-slots/slot"] for node in on_b) == [f"b_{n}" for n in range(6)]
    assert len({node["ObjectManagerPort"] for node in nodes}) == 8
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert (
        sum(n["Resources"]["memory"] + n["Resources"]["object_store_memory"] for n in on_b)
        <= memory
    )
    assert {(n["Resources"]["mine"], n["Labels"]["ray-slots/type"]) for n in on_b} == {
        (2, "transformer")
    }


def test_a_file_that_changes_on_the_head_follows_to_a_host_with_a_node(cluster):
    cluster.drive("result(ray.get(hold('transformer', 'reader').run.remote()))")
    (cluster.a.home / "made-on-head").write_text("changed")
    until(lambda: (cluster.b.home / "made-on-head").read_text() == "changed")
    cluster.drive("result(ray.kill(ray.get_actor('reader')))")


@pytest.mark.contract("metrics-endpoint")
def test_metrics_and_the_timeline(cluster):
    until(lambda: any(r["warm"] for name, r in cluster.records().items() if name[0] == "b"))
    cluster.drive("result(ray.get(where.options(**on('transformer')).remote()))")
    cluster.await_workers()
    text = cluster.metrics()
    assert 'ray_slots_slots{state="running",type="transformer"}' in text
    assert 'ray_slots_launch_seconds_count{type="transformer"}' in text
    assert re.search(r'ray_slots_cache_hits_total{type="transformer"} [1-9]', text)
    assert "ray_slots_retries_total" in text and "ray_slots_quarantines_total" in text
    cluster.cli("events", "--timeline", cluster.folder / "t.svg")
    labels = xml.dom.minidom.parse(str(cluster.folder / "t.svg")).getElementsByTagName("text")
    assert {*EVERY, "transformer", "cached"} <= {label.firstChild.data for label in labels}


@pytest.mark.contract
def test_exec_submit_rsync_and_the_heads_address(cluster):
    (cluster.folder / "script.py").write_text("import sys; print('got', sys.argv[1])")
    assert "got it" in cluster.ray("submit", "script.py", "it")
    cluster.ray("rsync-down", "~/script.py", "back.py")
    cluster.ray("rsync-up", "back.py", "~/deep/er.py")
    assert (cluster.a.home / "deep/er.py").read_text().startswith("import sys")
    assert "Autoscaler status" in cluster.ray("exec", "ray status")
    assert "exited with 3" in cluster.ray("exec", "exit 3", code=1)
    ip = cluster.ray("get-head-ip").split()[-1]
    assert cluster.status()["head"]["address"].startswith(ip)
    (server,) = cluster.pids("ray.util.client.server")
    port = int(re.search(r" --port=(\d+)", cluster.processes()[server])[1])
    until(lambda: accepts(port, ip))


def test_attach_gives_a_terminal(cluster):
    ours, theirs = pty.openpty()
    command = ["ray", "attach", cluster.path]
    with subprocess.Popen(
        command, env=cluster.env, stdin=theirs, stdout=theirs, stderr=theirs
    ) as ray:
        until(lambda: cluster.pids("/bin/bash", RAY_SLOTS_TYPE="head"))
        os.write(ours, b"tty > ~/tty; echo $RAY_ADDRESS >> ~/tty; exit\n")
        assert ray.wait(60) == 0
    os.close(ours)
    os.close(theirs)
    terminal, address = (cluster.a.home / "tty").read_text().split()
    assert terminal.startswith("/dev/pts/") and address == cluster.status()["head"]["address"]


def test_a_job_on_another_host_streams_its_output_and_its_driver_has_its_own_node(cluster):
    script = """if 1:
        import os, ray, ray.util.state
        ray.init(logging_level=40)
        state = ray.remote(resources={"transformer": 1})(lambda: len(ray.util.state.list_nodes()))
        assert ray.get(state.remote()) >= 3
        own = ray.get_runtime_context().get_node_id()
        (labels,) = (node["Labels"] for node in ray.nodes() if node["NodeID"] == own)
        print(labels["ray-slots/slot"], os.environ["RAY_SLOTS_SLOT"])
    """
    python = cluster.binaries / "python"
    printed = cluster.cli("run", "--type", "transformer", "--", python, "-c", script)
    assert re.search(r"b_(\d) b/\1", printed), printed


@pytest.mark.capability
def test_a_job_with_a_working_dir_through_the_forwarded_dashboard(cluster):
    port = free_port()
    (cluster.folder / "job").mkdir()
    (cluster.folder / "job/job.py").write_text(
        "import os, ray\n"
        "f = ray.remote(resources={'decoder': 1})(lambda: os.environ['RAY_SLOTS_SLOT'])\n"
        "print('ran on', ray.get(f.remote()))"
    )
    with cluster.start("ray", "dashboard", cluster.path, "--port", port) as forwarder:
        try:
            until(lambda: accepts(port))
            submit = ["job", "submit", f"--address=http://127.0.0.1:{port}", "--working-dir=job"]
            cluster.env["RAY_AUTH_MODE"] = "token"
            assert "ran on a/1" in cluster.run("ray", *submit, "--", "python", "job.py")
        finally:
            del cluster.env["RAY_AUTH_MODE"]
            forwarder.kill()
    with pytest.raises(urllib.error.HTTPError, match="401"):
        dashboard = cluster.status()["head"]["dashboard_port"]
        urllib.request.urlopen(f"http://127.0.0.1:{dashboard}/api/jobs/", timeout=30)

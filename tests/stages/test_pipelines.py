"""Pipelines on a real cluster. `test_simulated_pipelines.py` has their scaling and their turns."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from testbed import door
from testbed.cluster import LEAN_HEAD
from testbed.namespaces import GATEWAY, Machine, make_lan
from testbed.system import alive, find, free_port, kill, need_root, until

pytestmark = pytest.mark.cluster


@pytest.fixture(scope="module")
def cluster(shared_bed):
    """`a` and `c` take turns on the head's only slot, and `b` is on another host."""
    need_root()
    make_lan()
    bed, port = shared_bed, free_port()
    bed.callback((machine := Machine()).close)
    server = bed.sshd(address=machine.take_address(1), port=22, prefix=machine.enter)
    here = {"node_ip": GATEWAY, "slots": [{"gpus": 0, "types": ["a", "c"]}]}
    cluster = bed.cluster(
        {"localhost": here, "far": server.host({"gpus": "1-2", "types": "b"})},
        {"head_start_ray_commands": LEAN_HEAD},
        stages={name: door.stage(bed.folder) for name in "abc"},
        pipelines={
            "all": {"steps": "a, b, c", "route": "/all"},
            "twice": {"steps": ["b", "b"], "models": ["twice"]},
        },
        http={"listen": port},
        warm_slots_per_host=0,
    )
    cluster.client, cluster.notes = door.Client(port), bed.folder / "notes"
    assert f"The pipeline all is at http://127.0.0.1:{port}/all" in cluster.up()
    yield cluster
    cluster.down()
    cluster.await_no_processes()


@pytest.fixture
def run(cluster):
    cluster.notes.write_text("")
    kind = {"Content-Type": "text/mine"}
    return lambda body, cue="x": cluster.client.text(f"/all/step/{cue}", "POST", body, kind)


def kept(cluster):
    return find(cluster.folder, "private/replies/*")


def test_each_step_gets_the_path_and_the_reply_before_it_and_nothing_is_left(cluster, run):
    status, text = run(body := "x" * 2**22, "x?q=a%20b")
    assert status == 200 and text.startswith(body)
    assert text.removeprefix(body).replace("far/2", "far/1").split(") ") == [
        " a(localhost/0 /step/x?q=a%20b text/mine",
        "b(far/1 /step/x?q=a%20b text/a",
        "c(localhost/0 /step/x?q=a%20b text/b)",
    ]
    until(lambda: not kept(cluster))
    steps = until(lambda: (s := cluster.status()["pipelines"]["all"])[-1]["service_s"] and s)
    assert sum(step["is_bottleneck"] for step in steps) == 1
    assert "the bottleneck" in cluster.cli("status")
    until(lambda: 'ray_slots_step_seconds{pipeline="all",stage="c"}' in cluster.metrics())


def test_a_stage_serves_several_pipelines_and_only_posts_are_run(cluster):
    status, text = cluster.client.text("/step/x", "POST", '{"model": "twice"}')
    assert status == 200 and text.count(" b(far/") == 2
    assert cluster.client.text("/all/favicon.ico")[0] == 405


def test_an_empty_reply_is_passed_on_like_any_other(run):
    assert run("b:empty") == (200, " c(localhost/0 /step/x None)")
    assert run("c:empty") == (204, "")


def test_a_steps_own_error_has_its_name_and_is_not_tried_again(cluster, run):
    assert run("b:fail") == (422, "ray-slots: the step b answered 422: too large\n")
    assert cluster.notes.read_text() == "a began\nb began\n"


def test_a_step_that_gives_no_answer_is_tried_three_times_from_its_own_input(cluster, run):
    status, text = run("b:drop")
    assert status == 502 and "the step b has failed 3 times" in text
    assert cluster.notes.read_text() == "a began\n" + "b began\n" * 3


def test_a_run_outlives_the_death_of_its_instance_and_of_its_input(cluster, run):
    with ThreadPoolExecutor() as pool:
        answer = pool.submit(run, "b:hold", "go")
        until(lambda: "b began" in cluster.notes.read_text())
        for path in kept(cluster):
            path.unlink()
        kill(before := cluster.pids("http_service.py", RAY_SLOTS_STAGE="b"))
        until(lambda: not any(map(alive, before)))
        (cluster.notes.parent / "go").touch()
        assert answer.result()[0] == 200
    assert cluster.notes.read_text().count("a began") == 2


def test_a_client_that_leaves_cancels_its_run_and_no_stranger_reads_what_waits(cluster, run):
    with socket.create_connection(cluster.client.address) as line:
        line.sendall(b"POST /all/step/never HTTP/1.0\r\nContent-Length: 6\r\n\r\nb:hold")
        until(lambda: "b began" in cluster.notes.read_text())
        (pool,) = find(cluster.folder, "private/pool.json")
        holders = json.loads(pool.read_text())["holders"]
        ip, port = holders["localhost/0"]["courier"]["address"].split(":")
        assert door.Client(int(port), ip=ip).text("/kept/any-0")[0] == 403
    until(lambda: "b was left" in cluster.notes.read_text() and not kept(cluster))
    assert "c began" not in cluster.notes.read_text()

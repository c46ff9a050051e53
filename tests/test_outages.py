"""A head here and a worker on a network of its own: cuts, the head's death, and who gets in."""

import contextlib
import socket
import time

import pytest

from testbed import door
from testbed.cluster import WITHOUT_DASHBOARD, next_result
from testbed.namespaces import GATEWAY, Machine, make_lan
from testbed.system import accepts, alive, free_port, kill, need_root, until

pytestmark = pytest.mark.cluster
TOKEN = "s3cret"
COUNTER = """
    @ray.remote
    class Counter:
        count = 0
        def add(self):
            self.count += 1
            return [os.getpid(), self.count]
    options = {"name": "counter", "lifetime": "detached", "get_if_exists": True, **on("t")}
    counter = Counter.options(**options).remote()
"""
COUNT = f"{COUNTER}    result(ray.get(counter.add.remote()))"


@pytest.fixture(scope="module")
def cluster(shared_bed):
    need_root()
    make_lan()
    bed, port = shared_bed, free_port()
    bed.callback((machine := Machine()).close)
    server = bed.sshd(address=machine.take_address(1), port=22, prefix=machine.enter)
    (bed.folder / "token").write_text(TOKEN)
    (bed.folder / "notes").touch()
    slots = {"gpus": "0-1", "types": "t"}, {"gpus": 2, "types": "web"}, {"gpus": 3, "types": "wide"}
    slots += ({"gpus": 4, "types": "shy"},)
    wide = door.stage(bed.folder, route="/wide", scale={"min": 0, "cooldown_s": 3600})
    stages = {
        "web": door.stage(bed.folder, route="/web", scale={"min": 1}),
        "shy": {"command": "python -m http.server --bind 127.0.0.1 $RAY_SLOTS_PORT"},
        "wide": {**wide, "command": f"LISTEN=0.0.0.0 {wide['command']}"},
    }
    cluster = bed.cluster(
        {"localhost": {"node_ip": GATEWAY}, "far": server.host(*slots)},
        {"head_start_ray_commands": WITHOUT_DASHBOARD},
        stages=stages,
        http={"listen": port, "token_file": str(bed.folder / "token")},
        warm_slots_per_host=0,
        env={"RAY_grpc_client_keepalive_time_ms": 8000},  # So that a ping falls early in a cut.
    )
    cluster.client, cluster.machine = door.Client(port, TOKEN), machine
    cluster.up()
    yield cluster
    cluster.down()
    cluster.await_no_processes()


def services(cluster):
    return cluster.pids("http_service.py", RAY_SLOTS_TYPE="web")


def heads(cluster, program):
    return cluster.pids(program, RAY_SLOTS_TYPE="head")


def test_a_service_on_another_hosts_loopback_is_reached_only_through_the_door(cluster):
    body = bytes(5 * 2**20)
    assert cluster.client.text("/web/upload", "POST", body) == (200, str(len(body)))
    assert cluster.client.echo("/web/x")["slot"] == "far/2"
    (instance,) = until(lambda: cluster.instances("web"))
    ip, _, port = instance["address"].partition(":")
    with socket.create_connection((ip, int(port)), 30) as stranger:
        stranger.sendall(b"GET /drop HTTP/1.1\r\nHost: far\r\n\r\n")
        with contextlib.suppress(ConnectionResetError):
            assert stranger.recv(1) == b""
    assert "dropped" not in (cluster.folder / "notes").read_text()
    assert not any("far/2 listens on" in each for each in cluster.status()["notices"])


def test_through_the_relay_a_disconnect_is_passed_on_and_a_crash_is_waited_out(cluster):
    with cluster.client.open("/web/hold/never") as reply:
        assert reply.readline() == b"far/2\n"
    until(lambda: "never left" in (cluster.folder / "notes").read_text())
    assert cluster.client.text("/web/drop", "PUT")[0] == 502
    kill(before := services(cluster))
    until(lambda: not any(map(alive, before)))
    assert cluster.client.echo("/web/x")["slot"] == "far/2"
    (cluster.folder / "notes").write_text("")


def test_a_service_that_gets_round_the_token_is_reported(cluster):
    cluster.client.echo("/wide/x")
    said = "The wide on far/3 listens on 0.0.0.0"
    until(lambda: any(each.startswith(said) for each in cluster.status()["notices"]))


def test_a_service_without_a_route_that_other_hosts_could_not_reach_is_not_advertised(cluster):
    assert "listens on 127.0.0.1 alone" in cluster.cli("instance create", "shy", code=1)


@pytest.mark.contract("long-cuts")
def test_a_task_and_an_actor_live_through_a_cut_that_ray_alone_would_not_bear(cluster):
    began, mended = cluster.folder / "began", cluster.folder / "mended"
    script = f"""{COUNTER}
    def wait():
        open({str(began)!r}, "w").close()
        while not os.path.exists({str(mended)!r}): time.sleep(0.2)
        return "finished"
    before = ray.get(counter.add.remote())
    task = ray.remote(max_retries=0, **on("t"))(wait).remote()
    result([before, ray.get(task), ray.get(counter.add.remote())])
    """
    cluster.client.echo("/web/x")
    service = services(cluster)
    with cluster.own_driver(script) as driver:
        until(began.exists, what=cluster.story)
        until(lambda: not cluster.in_state("starting"))  # A start has a deadline, even in a cut.
        with cluster.machine.cut_off():
            time.sleep(75)  # A raylet's own limit is 60 s, and so is gRPC's for a ping.
        mended.touch()
        (pid, count), outcome, after = next_result(driver.stdout)
    assert (outcome, after) == ("finished", [pid, count + 1])
    assert cluster.client.echo("/web/x") and services(cluster) == service


@pytest.mark.contract("dead-nodes")
def test_ray_hears_of_a_node_that_its_host_has_seen_die(cluster):
    script = """
        actor = Holder.options(**on("t")).remote()
        result(ray.get(actor.run.remote()))
        node = ray.get(actor.run.remote(lambda: ray.get_runtime_context().get_node_id()))
        def entry(): return next(each for each in ray.nodes() if each["NodeID"] == node)
        result(None)
        while entry()["Alive"]: time.sleep(0.2)
        result(entry()["DeathReasonMessage"])
    """
    with cluster.driver(script) as driver:
        seen, _ = next_result(driver.stdout), next_result(driver.stdout)
        kill([int(seen["RAY_RAYLET_PID"])])
        assert "its host reports that it has ended" in next_result(driver.stdout)


@pytest.mark.contract("gcs-storage")
def test_nothing_but_the_gcs_notices_its_death(cluster):
    cluster.client.echo("/web/x")
    service, go = services(cluster), cluster.folder / "go"
    script = f"""{COUNTER}
    result(ray.get(counter.add.remote()))
    while not os.path.exists({str(go)!r}): time.sleep(0.1)
    result([ray.get(counter.add.remote()), ray.get(where.options(**on("t")).remote())])
    """
    with cluster.driver(script) as driver:
        pid, count = next_result(driver.stdout)
        kill(old := heads(cluster, "gcs/gcs_server"))
        until(lambda: set(heads(cluster, "gcs/gcs_server")) - set(old), what=cluster.story)
        go.touch()
        after, task = next_result(driver.stdout)
    assert after == [pid, count + 1] and task["RAY_SLOTS_TYPE"] == "t"
    assert services(cluster) == service
    assert "its gcs_server was killed by signal 9" in cluster.cli("events", "head")


def test_workers_and_instances_outlive_all_of_the_heads_ray(cluster):
    pid, count = cluster.drive(COUNT)
    cluster.client.echo("/web/x")
    service, controller = services(cluster), cluster.pids("ray::Controller")
    wait = f"echo before; until [ -e {cluster.folder}/go ]; do sleep 0.1; done; echo after"
    job = cluster.cli("run", "--detach", "--gpus", 0, "--type", "t", "--", "sh", "-c", wait).strip()
    until(lambda: "before" in cluster.cli("logs", "--job", job), what=cluster.story)
    kill([*heads(cluster, "gcs/gcs_server"), *heads(cluster, "raylet/raylet")])
    until(lambda: set(cluster.pids("ray::Controller")) - set(controller), what=cluster.story)
    (cluster.folder / "go").touch()
    assert cluster.cli("logs", "--job", job, "-f").endswith("\nbefore\nafter\n")
    assert cluster.drive(COUNT) == [pid, count + 1]
    until(lambda: accepts(cluster.client.address[1]))
    assert cluster.client.echo("/web/x") and services(cluster) == service
    assert any("workers and detached actors go on" in n for n in cluster.status()["notices"])


def test_a_plain_ray_up_starts_afresh_and_gives_the_head_a_new_env_and_timeout(cluster):
    look = f"{COUNTER}    result([*ray.get(counter.add.remote()), here()])"
    pid, _, seen = cluster.drive(look)
    assert seen["CUDA_VISIBLE_DEVICES"] == ""
    cluster.config["provider"]["unreachable_timeout_s"] = 200
    cluster.config["provider"]["hosts"]["localhost"]["env"] = {"CUDA_VISIBLE_DEVICES": 7}
    cluster.save()
    assert "changes `unreachable_timeout_s`" in cluster.up("--no-restart", code=1)
    cluster.up()
    _, count, seen = cluster.drive(look)
    until(lambda: not alive(pid))
    assert not any("head" in each for each in cluster.status()["notices"])
    assert (count, seen["CUDA_VISIBLE_DEVICES"]) == (1, "7")
    assert seen["RAY_gcs_rpc_server_reconnect_timeout_s"] == "350"

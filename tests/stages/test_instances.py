"""Stage instances, created by hand."""

import json
import signal
import socket

import pytest

from testbed.cluster import LEAN_HEAD
from testbed.direct import guard_and_supervisor, signal_supervisor
from testbed.system import PATIENCE_S, accepts, alive, free_port, kill, until

pytestmark = pytest.mark.cluster
SERVICE = """
import os, signal, socket, sys, time
def note(word):
    rank, gpu = os.environ["RAY_SLOTS_RANK"], os.environ["CUDA_VISIBLE_DEVICES"]
    with open("order", "a") as file:
        print(sys.argv[1], word, rank, gpu, file=file)
def stop(*_):
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # As with llama.cpp, a second one kills.
    time.sleep(0.5)
    note("stops")
    sys.exit()
signal.signal(signal.SIGTERM, stop)
note("starts")
if sys.argv[1] == "service":
    time.sleep(0.5)
    while os.path.exists("wait"):
        time.sleep(0.1)
    server = socket.create_server(("".join(sys.argv[2:]), int(os.environ["RAY_SLOTS_PORT"])))
    while True:
        server.accept()[0].close()
time.sleep(3000)
"""


@pytest.fixture(scope="module")
def running(shared_bed):
    (shared_bed.folder / "stage.py").write_text(SERVICE)
    port = free_port(10)
    stages = {
        "good": {
            "command": "python stage.py service",
            "sidecar": "python stage.py sidecar",
            "base_port": port,
            "workdir": str(shared_bed.folder),
        },
        "bad": {"command": "echo out of memory; exit 3", "sidecar": "sleep 2999"},
        "shy": {"command": "python stage.py service 127.0.0.1", "workdir": str(shared_bed.folder)},
        "mute": {"command": "echo still loading; sleep 2999", "start_timeout_s": 3},
    }
    slots = [
        {"gpus": "4-6", "types": "good", "rank": 1},
        {"gpus": 7, "types": ["bad", "shy", "mute"]},
    ]
    top = {"head_start_ray_commands": LEAN_HEAD, "idle_timeout_minutes": 60}
    cluster = shared_bed.cluster(
        {"localhost": {"slots": slots}},
        top,
        stages=stages,
        warm_slots_per_host=1,
    )
    cluster.port = port
    cluster.up()
    yield cluster
    cluster.down()
    cluster.await_no_processes()


def keep(cluster, count):
    """Leave just that many instances, of the type `good`."""
    (cluster.folder / "order").write_text("")
    if not any(map(cluster.instances, ["shy", "bad"])) and len(cluster.instances("good")) == count:
        return
    cluster.drive(f"""
        import ray_slots
        from concurrent.futures import ThreadPoolExecutor
        present = ray_slots.list_instances()
        kept = [each for each in present if each.type == "good"][:{count}]
        def reclaim(each): ray_slots.reclaim_instance(each.type, each.address)
        with ThreadPoolExecutor() as threads:
            list(threads.map(reclaim, set(present) - set(kept)))
            list(threads.map(ray_slots.create_instance, ["good"] * ({count} - len(kept))))
        result(1)
    """)
    (cluster.folder / "order").write_text("")


@pytest.fixture
def cluster(running):
    """With no instance."""
    keep(running, 0)
    running.await_workers()
    return running


@pytest.fixture
def with_two(running):
    keep(running, 2)
    return running


def pool(cluster):
    listed = json.loads(cluster.cli("instance list", "--json"))["instances"]
    assert all(each.pop("age_s") >= 0 and each.pop("requests") is None for each in listed)
    assert not any(
        each.pop("forked") or "`preload`" not in each.pop("why_fresh") for each in listed
    )
    assert len({each.pop("version") for each in listed if each["type"] == "good"}) <= 1
    return listed


@pytest.mark.contract("idle-release")
def test_create_skips_a_taken_port_and_reclaim_gives_the_slot_back(cluster):
    first, last = (socket.create_server(("", cluster.port + rank)) for rank in (1, 3))
    with first, last:
        address = cluster.cli("instance create", "good").split()[-1]
    assert address.endswith(f":{cluster.port + 2}") and accepts(cluster.port + 2)
    assert pool(cluster) == [{"type": "good", "address": address, "slot": "localhost/5", "rank": 2}]
    assert address in cluster.cli("instance reclaim", "good")
    assert not accepts(cluster.port + 2)
    order = (cluster.folder / "order").read_text().splitlines()
    assert set(order[:2]) == {"sidecar starts 2 5", "service starts 2 5"}
    assert order[2:] == ["service stops 2 5", "sidecar stops 2 5"]
    cluster.await_slot("localhost/5", state="cached")
    assert "already reclaimed" in cluster.cli("instance reclaim", "good", address)


def test_concurrent_creations_errors_deadlines_and_the_picker(cluster):
    mute = cluster.start("ray-slots", "instance", "create", cluster.path, "mute")
    found = cluster.drive("""
        import ray_slots
        from concurrent.futures import ThreadPoolExecutor
        def attempt(work, *arguments):
            try:
                return work(*arguments)
            except (ValueError, RuntimeError) as error:
                return f"{type(error).__name__}: {error}"
        nothing = attempt(ray_slots.reclaim_instance, "good")
        with ThreadPoolExecutor() as threads:
            made = sorted(threads.map(attempt, [ray_slots.create_instance] * 4, ["good"] * 4))
        picks = [ray_slots.pick_instance("good") for _ in range(6)]
        wrong = attempt(ray_slots.reclaim_instance, "bad", made[0])
        newest = ray_slots.list_instances("good")[-1].address == ray_slots.reclaim_instance("good")
        result([nothing, made, picks, wrong, newest, attempt(ray_slots.create_instance, "other")])
    """)
    nothing, made, picks, wrong, newest, unknown = found
    assert nothing == "RuntimeError: there is no good instance to reclaim"
    assert made[3].startswith("RuntimeError: no good slot is idle") and "localhost/6: " in made[3]
    assert sorted(picks) == sorted(made[:3] * 2) and newest
    assert wrong == f"RuntimeError: {made[0]} is a good instance, not a bad"
    assert unknown.startswith("ValueError") and "good, bad, shy, mute" in unknown
    silent = mute.communicate(timeout=PATIENCE_S)[0]
    assert mute.returncode == 1 and "start_timeout_s" in silent and "still loading" in silent
    crashed = cluster.cli("instance create", "bad", code=1)
    assert "exited with 3" in crashed and "out of memory" in crashed
    assert len(pool(cluster)) == 2 and not cluster.pids("sleep 2999")


def test_a_creation_waits_for_a_slot_that_is_slow_to_come_back(cluster, stays):
    ip, port = cluster.cli("instance create", "shy").split()[-1].split(":")
    assert accepts(int(port), ip)  # It listens on loopback alone.
    supervisor = signal_supervisor(cluster.folder, cluster.records()["localhost/7"]["node"]["id"])
    try:
        cluster.cli("instance reclaim", "shy")
        creation = cluster.start("ray-slots", "instance", "create", cluster.path, "shy")
        stays(lambda: creation.poll() is None, 10)
    finally:
        kill(supervisor, signal.SIGCONT)
    output = creation.communicate(timeout=PATIENCE_S)[0]
    assert creation.returncode == 0, output


def test_a_node_that_is_still_busy_when_its_instance_goes_is_given_back_afterwards(cluster):
    cluster.drive("""
        import ray_slots
        ray_slots.create_instance("shy")
        guest = Holder.options(num_cpus=0.1, label_selector={"ray-slots/type": "shy"}).remote()
        ray.get(guest.run.remote())
        ray_slots.reclaim_instance("shy")
        result(ray.get(guest.run.remote()))
        ray.kill(guest)
    """)
    cluster.await_workers()


def test_a_crashed_service_is_restarted_and_the_controller_recovers(with_two):
    cluster = with_two
    before = pool(cluster)
    services = cluster.pids("stage.py service", RAY_SLOTS_SLOT=before[0]["slot"])
    script = f"""
        import ray_slots
        def wait(count):
            while len(ray_slots.list_instances()) != count: time.sleep(0.02)
        open({str(cluster.folder / "wait")!r}, "w").close()  # Or the gap could pass unseen.
        os.kill({max(services)}, 9)
        wait(1)
        os.unlink({str(cluster.folder / "wait")!r})
        wait(2)
        result(1)
    """
    cluster.drive(script)
    assert not any(map(alive, services)) and "the service exited" in cluster.cli(
        "logs", before[0]["slot"]
    )
    controllers = cluster.pids("ray::Controller")
    kill(controllers)
    assert controllers and pool(cluster) == before


def lose_node(cluster, slot, process, number):
    def losses():
        return cluster.stage_log().count(f"lost the good on {slot}")

    before, services = losses(), cluster.pids("stage.py service", RAY_SLOTS_SLOT=slot)
    kill(process, number)
    until(lambda: losses() > before, what=cluster.stage_log)
    until(lambda: len(pool(cluster)) == 2)
    assert services and not any(map(alive, services))


def test_an_instance_whose_node_dies_is_made_again(with_two):
    slot = pool(with_two)[0]["slot"]
    lose_node(with_two, slot, with_two.pids("raylet/raylet", RAY_SLOTS_SLOT=slot), signal.SIGKILL)


def test_a_service_and_its_sidecar_are_asked_once_and_finish_when_their_node_is_ended(with_two):
    slot = pool(with_two)[0]["slot"]
    supervisor = guard_and_supervisor(with_two.records()[slot]["node"]["id"])[1:]
    lose_node(with_two, slot, supervisor, signal.SIGTERM)
    notes = (line.split() for line in (with_two.folder / "order").read_text().splitlines())
    assert sorted(each[0] for each in notes if each[1] == "stops") == ["service", "sidecar"]

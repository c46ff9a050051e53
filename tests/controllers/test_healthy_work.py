"""What must not end a node, and what is said when something does."""

import json

import pytest

from testbed.cluster import LEAN_HEAD
from testbed.system import alive, find, kill, need_root, program, until

pytestmark = pytest.mark.cluster
AUTOSCALER = "autoscaler/v2/monitor.py"


@pytest.fixture(scope="module")
def running(shared_bed):
    """Each test leaves it as it found it: with a busy actor on `localhost/0` and on `far/1`."""
    bed, gpus = shared_bed, shared_bed.gpus(3)
    relay, far = bed.relayed(bed.sshd(), {"gpus": 1, "types": "far"})
    hosts = {"localhost": {"slots": [{"gpus": 0, "types": "t"}, {"gpus": 2, "types": "spare"}]}}
    top = {"head_start_ray_commands": LEAN_HEAD, "idle_timeout_minutes": 0.03}
    options = {"check_gpus": True, "env": gpus.env, "warm_slots_per_host": 1}
    cluster = bed.cluster({**hosts, "far": far}, top, **options)
    cluster.relay = relay
    cluster.up()
    seen = cluster.drive("result([keep_busy('t', 'near'), keep_busy('far', 'far')])")
    cluster.is_unharmed = lambda: all(alive(each["pid"]) for each in seen)
    return cluster


@pytest.fixture
def cluster(running):
    running.await_workers("localhost/0", "far/1")
    return running


def records(cluster):
    paths = [*find(cluster.folder, "record.json"), *find(cluster.folder, "history.jsonl")]
    return {path: path.read_bytes() for path in paths}


@pytest.mark.parametrize("sandbox", ["--net", "--net --pid --fork --mount-proc"])
def test_commands_from_a_sandbox_end_nothing(cluster, stays, monkeypatch, sandbox):
    need_root()
    cluster.await_warm("localhost/2")
    until(lambda: {r["state"] for r in cluster.records().values()} <= {"running", "cached"})
    # Another test may have killed the autoscaler, and the head takes that off its record later.
    until(lambda: not cluster.records()["localhost/head"]["node"]["autoscaler_error"])
    before = records(cluster)
    monkeypatch.setattr(cluster, "prefix", [program("unshare"), *sandbox.split()])
    assert cluster.slots()["localhost/0"]["state"] == "running"
    cluster.cli("logs", "localhost/0")
    cluster.cli("events", "localhost")
    cluster.cli("doctor", code=1)
    cluster.ray("get-head-ip")
    assert "another network namespace" in cluster.cli("instance list", code=1)
    assert "another network namespace" in cluster.down(code=1)
    stays(cluster.is_unharmed)
    assert records(cluster) == before


@pytest.mark.contract("launch-policy")
def test_a_new_autoscaler_spares_a_host_that_it_has_not_heard_from(cluster, stays):
    cluster.relay.freeze()
    try:
        kill(old := cluster.pids(AUTOSCALER))
        until(lambda: set(cluster.pids(AUTOSCALER)) - set(old))
        cluster.drive("result(ray.get(where.options(**on('spare')).remote()))")  # So it is ticking.
        stays(cluster.is_unharmed, 8)
    finally:
        cluster.relay.mend()
    cluster.await_slot("far/1", state="running")


@pytest.mark.contract
def test_each_end_has_its_cause(cluster):
    def start(name):
        return cluster.drive(f"result(keep_busy('spare', {name!r}))")

    idle = cluster.drive("result(ray.get(where.options(**on('spare')).remote()))")
    cause = cluster.cause_of_end(idle["RAY_SLOTS_NODE_ID"])
    assert "autoscaler" in cause and "idle" in cause

    drained = start("drained")
    cluster.cli("drain", "localhost/2", "--deadline", 0, "--reason", "a noisy fan")
    cause = cluster.cause_of_end(drained["RAY_SLOTS_NODE_ID"])
    assert "deadline" in cause and "drained by " in cause and "a noisy fan" in cause
    cluster.cli("uncordon", "localhost/2")

    killed = start("killed")
    until(lambda: "localhost/2" in cluster.in_state("running"))
    kill([int(killed["RAY_RAYLET_PID"])])
    assert "its raylet was killed by signal 9" in cluster.cause_of_end(killed["RAY_SLOTS_NODE_ID"])


@pytest.mark.parametrize("broken", ["private/plan.json", "private/autoscaler.yaml"])
@pytest.mark.contract
def test_an_autoscaler_that_keeps_failing_is_shown_with_its_error(cluster, broken):
    (path,) = cluster.folder.glob(f"state/clusters/*/*/{broken}")
    text, dies = path.read_text(), broken.endswith("json")
    path.write_text("{" if dies else "provider: [")
    try:
        kill(cluster.pids(AUTOSCALER) if dies else [])
        words = "is missing or damaged" if dies else "ParserError"
        until(lambda: words in "".join(cluster.status()["notices"]), what=cluster.story)
        report = json.loads(cluster.cli("doctor", "--json", code=1))
        assert [words in c["text"] for c in report["checks"] if c["level"] == "failure"] == [True]
        assert "Traceback" in cluster.cli("logs", "head")
    finally:
        path.write_text(text)
    cluster.drive("result(ray.get(where.options(**on('spare')).remote()))")
    assert cluster.is_unharmed()

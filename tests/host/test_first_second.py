"""Ray's everyday tools, used as a node comes up, give the same on a warm slot as on a cold one."""

import re

import pytest

pytestmark = pytest.mark.cluster
TOOLS = """
    import urllib.request
    from ray.util import state
    def metrics(node):
        url = f"http://{node['NodeManagerAddress']}:{node['MetricsExportPort']}/metrics"
        token = open(os.environ["RAY_AUTH_TOKEN_PATH"]).read().strip()
        request = urllib.request.Request(url, headers={"Authorization": f"Bearer {token}"})
        return urllib.request.urlopen(request, timeout=60)
    def work():
        print("said-at-once", flush=True)
        return ray.get_runtime_context().get_node_id(), os.getpid(), ray.put(bytes(10**6))
    state.list_nodes()  # So that nothing is left to load when it counts.
    actor = Holder.options(**on("t")).remote()
    node_id, pid, kept = ray.get(actor.run.remote(work))
    (node,) = (each for each in ray.nodes() if each["NodeID"] == node_id)
    seen = {
        "log": "said-at-once" in "".join(state.get_log(node_id=node_id, pid=pid)),
        "files": sorted(state.list_logs(node_id=node_id).keys() & {"agent", "raylet"}),
        "metrics": metrics(node).status,
        "envs": isinstance(state.list_runtime_envs(raise_on_missing_output=True), list),
        "objects": kept.hex() in str(state.list_objects(raise_on_missing_output=False)),
    }
    raylet = f'ray_component_rss_mb{{Component="raylet"'
    while raylet not in metrics(node).read().decode():
        time.sleep(0.5)
    result(seen)
"""


@pytest.fixture(scope="module")
def running(shared_bed):
    hosts = {"localhost": {"slots": [{"gpus": 0, "types": "t", "cpus": 2}]}}
    more = {"warm_slots_per_host": 0, "env": {"REPORTER_UPDATE_INTERVAL_MS": 3000}}
    cluster = shared_bed.cluster(hosts, {"idle_timeout_minutes": 0.03}, **more)
    cluster.up()
    return cluster


@pytest.fixture(scope="module", params=["cold", "warm"])
def is_warm(request, running):
    provider, limit = running.config["provider"], int(request.param == "warm")
    if provider["warm_slots_per_host"] != limit:
        provider["warm_slots_per_host"] = limit
        running.save()
        running.up("--no-restart")
    return bool(limit)


@pytest.fixture
def cluster(running, is_warm):
    """With no node on its slot."""
    running.await_slot("localhost/0", node_id=None, warm=is_warm)
    return running


@pytest.mark.contract
def test_a_failed_job_says_so_and_its_output_outlives_its_node(cluster):
    job = "ray job submit --entrypoint-num-gpus 1 -- bash -c 'echo by-$((6 * 7)); exit 3'"
    output = cluster.ray("exec", job, code=1)
    assert "by-42" in output and "exit code 3" in output
    cluster.await_slot("localhost/0", node_id=None)
    assert "by-42" in cluster.cli("logs", "--job", re.search(r"raysubmit_\w+", output)[0])
    assert "An agent starts fresh" not in cluster.cli("logs", "localhost/0")
    assert "check its id" in cluster.cli("logs", "--job", "../log", code=1)


def test_logs_metrics_and_the_state_api(cluster):
    expected = {"log": True, "envs": True, "objects": True}
    assert cluster.drive(TOOLS) == {**expected, "files": ["agent", "raylet"], "metrics": 200}

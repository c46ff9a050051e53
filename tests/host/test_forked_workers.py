"""Each kind of work on slots that have a preload, under a real autoscaler."""

import json
import re
import urllib.request

import pytest

from testbed.cluster import next_result
from testbed.direct import ESCAPE
from testbed.system import alive, find, until

pytestmark = [pytest.mark.cluster, pytest.mark.libraries]
WEIGHTS = """
import os
LOADED_BY, TYPE, VERSION = os.getpid(), os.environ["RAY_SLOTS_TYPE"], 1
def look():
    gpus = os.environ["CUDA_VISIBLE_DEVICES"]
    return {"forked": LOADED_BY != os.getpid(), "type": TYPE, "version": VERSION, "gpus": gpus}
"""
SERVICE = """
import http.server, json, os, weights
class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json.dumps(weights.look()).encode())
http.server.HTTPServer(("", int(os.environ["RAY_SLOTS_PORT"])), Handler).serve_forever()
"""
LOOK = """
    def look():
        import weights
        return weights.look()
"""
SLOTS = ["localhost/0", "localhost/1"]
LIBRARIES = {
    "data": """
        rows = ray.data.from_items([{"n": 7}]).map(lambda row: {"n": row["n"] ** 2}, num_gpus=1)
        result(int(rows.take_all()[0]["n"]))
    """,
    "tune": """
        from ray import tune
        trial = tune.with_resources(lambda config: {"n": config["n"] ** 2}, {"gpu": 1})
        result(tune.Tuner(trial, param_space={"n": 7}).fit()[0].metrics["n"])
    """,
}


@pytest.fixture(scope="module")
def running(shared_bed):
    (app := shared_bed.folder / "app").mkdir()
    (app / "weights.py").write_text(WEIGHTS)
    (app / "service.py").write_text(SERVICE)
    cluster = shared_bed.cluster(
        {"localhost": {"slots": [{"gpus": "0-1", "types": "a, b", "cpus": 2}]}},
        {"idle_timeout_minutes": 0.03, "file_mounts": {"~/app": str(app)}},
        activate="export PYTHONPATH=~/app",
        preload={"a": "weights", "b": "weights"},
        stages={"b": {"command": "exec python -m service"}},
    )
    cluster.up()
    return cluster


def await_preloads(cluster):
    cluster.await_workers()
    for slot in SLOTS:
        cluster.await_warm(slot)
    states = [find(cluster.folder, f"preloads/{kind}/status.json") for kind in "ab"]
    for path, *_ in states:
        until(lambda p=path: '"ready"' in p.read_text(), what=cluster.story)


@pytest.fixture
def cluster(running):
    await_preloads(running)
    return running


def forked(kind, gpus="0"):
    return {"forked": True, "type": kind, "version": 1, "gpus": gpus}


@pytest.mark.contract("preload")
@pytest.mark.capability
def test_every_worker_is_forked_has_its_own_gpu_and_ends_with_its_node(cluster):
    seen, made, mine, escaped = cluster.drive(f"""{LOOK}
    import pathlib, subprocess
    for name in ("job/own.py", "package/__init__.py"):
        pathlib.Path(name).parent.mkdir(exist_ok=True)
        pathlib.Path(name).write_text("VALUE = 7")
    ray.shutdown()
    env = {{"working_dir": "job", "py_modules": ["package"], "env_vars": {{"MINE": "1"}}}}
    ray.init(address="auto", runtime_env=env, logging_level=40)
    half = {{"num_gpus": 0.5, "num_cpus": 0, "resources": {{"a": 0.5}}}}
    actors = [Holder.options(**half).remote() for _ in range(3)]
    seen = [*ray.get([each.run.remote(look) for each in actors])]
    seen.append(ray.get(ray.remote(look).options(**half).remote()))
    made = ray.get([each.run.remote(lambda: ray.put(1).hex()) for each in actors])
    def mine():
        import own, package
        return own.VALUE, package.VALUE, os.environ["MINE"], os.listdir().count("own.py")
    def escape():
        return int(subprocess.check_output({ESCAPE!r}, shell=True))
    result([seen, made, *ray.get([actors[0].run.remote(each) for each in (mine, escape)])])
    """)
    assert sorted(seen, key=str) == [forked("a", gpu) for gpu in "0011"], cluster.story()
    assert not any("An agent starts fresh" in cluster.cli("logs", slot) for slot in SLOTS)
    assert len(set(made)) == 3 and mine == [7, 7, "1", 1]
    cluster.await_workers()
    assert not alive(escaped)


def test_a_drivers_own_module_is_not_hidden_by_the_preloads(cluster):
    (cluster.folder / "weights.py").write_text("def look(): return 'its own'")
    try:
        script = f"{LOOK}    result(ray.get(ray.remote(look).options(**on('a')).remote()))"
        assert cluster.drive(script) == "its own"
    finally:
        (cluster.folder / "weights.py").unlink()
    reason = f"its own {cluster.folder}/weights.py shadows the preloaded"
    assert reason in cluster.cli("status") and reason in cluster.cli("logs", SLOTS[0])


def test_a_submitted_jobs_own_python_and_a_serve_replica_are_forked(cluster):
    output, replica = cluster.drive(f"""{LOOK}
    from ray import serve
    from ray.job_submission import JobSubmissionClient
    os.makedirs("submitted", exist_ok=True)
    with open("submitted/main.py", "w") as file:
        file.write("import ray, weights; print(weights.look(), ray.get(ray.put(7))); exit(3)")
    serve.start(proxy_location="Disabled")
    app = serve.deployment(ray_actor_options=on("a"))(look).bind()
    replica = serve.run(app, route_prefix=None).remote().result()
    serve.shutdown()
    client = JobSubmissionClient()  # Last, since Ray starts idle workers for a driver on a node.
    job = client.submit_job(
        entrypoint="python main.py",
        runtime_env={{"working_dir": "submitted", "env_vars": {{"MINE": "1"}}}},
        entrypoint_num_gpus=1,
        entrypoint_resources={{"a": 1}},
    )
    while not client.get_job_status(job).is_terminal():
        time.sleep(0.1)
    result([client.get_job_logs(job) + client.get_job_info(job).message, replica])
    """)
    assert f"{forked('a')} 7" in output and "exit code 3" in output, cluster.cli("logs", SLOTS[0])[
        -900:
    ]
    assert replica["forked"], cluster.story()


def test_a_stages_service_is_forked(cluster):
    address = cluster.cli("instance create", "b").split()[-1]
    with urllib.request.urlopen(f"http://{address}") as reply:
        seen = json.load(reply)
    listed = cluster.cli("instance list")
    starts = [each for slot in cluster.slots().values() for each in slot["starts"]]
    loaded = cluster.pids("ray-slots: preload b")
    cluster.cli("instance restart", "b")
    until(lambda: not any(map(alive, loaded)))
    cluster.cli("instance reclaim", "b")
    assert seen["forked"], cluster.cli("status")
    assert re.search(r"RANK .* START\n.* forked\n", listed)
    assert [each["forked"] for each in starts if each["program"] == "python -m service"] == [True]


@pytest.mark.contract("retyping")
def test_a_warm_node_takes_another_type_and_is_like_one_that_was_started_for_it(cluster):
    script = f"""{LOOK}
    def whole():
        (node,) = [n for n in ray.nodes() if n["NodeID"] == ray.get_runtime_context().get_node_id()]
        del node["Labels"]["ray.io/node-id"], node["Resources"]["memory"]
        own = {{k: v for k, v in os.environ.items() if "TYPE" in k or "OVERRIDE" in k}}
        ids = {{os.environ[k] for k in ("RAY_SLOTS_NODE_ID", "RAY_CLOUD_INSTANCE_ID")}}
        return [*ids], [look(), node["Labels"], node["Resources"], own]
    result(ray.get(ray.remote(whole).options(**on("KIND")).remote()))
    """
    records = cluster.records()
    warm = {slot: records[slot]["warm"] for slot in SLOTS}
    if len({each["type"] for each in warm.values()}) > 1:  # Another test has left them so.
        cluster.cli("cordon", SLOTS[1])
    kind = "ab".replace(warm[SLOTS[0]]["type"], "")
    (node_id,), changed = cluster.drive(script.replace("KIND", kind))
    assert node_id == kind + warm[SLOTS[0]]["id"][1:] and changed[0] == forked(kind)
    assert "idle" in cluster.cause_of_end(node_id)
    cluster.await_warm(SLOTS[0])
    assert cluster.drive(script.replace("KIND", kind))[1] == changed
    cluster.cli("uncordon", SLOTS[1])


def test_status_shows_the_preloads_and_new_code_from_ray_up_is_loaded(cluster):
    shown = [each for each in cluster.status()["preloads"] if each["kind"] == "modules"]
    assert [(p["host"], p["type"], p["state"], p["modules"]) for p in shown] == [
        ("localhost", kind, "ready", ["weights"]) for kind in "ab"
    ]
    assert all(2**25 < each["memory"] < 2**29 for each in shown)
    before = [pid for kind in "ab" for pid in cluster.pids(f"ray-slots: preload-keeper {kind}")]
    cluster.up("--no-restart")
    assert len({p["state"] for p in cluster.status()["preloads"]}) == 1 and all(map(alive, before))
    source = cluster.folder / "app/weights.py"
    source.write_text(WEIGHTS + "NEW = True\n")
    cluster.up("--no-restart")
    until(lambda: not any(map(alive, before)), what=cluster.story)
    await_preloads(cluster)
    script = f"""{LOOK}
    new = ray.remote(lambda: [look()["forked"], sys.modules["weights"].NEW])
    result(ray.get(new.options(**on("a")).remote()))
    """
    assert len(before) == 2 and cluster.drive(script) == [True, True]


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_library_works_from_a_nodes_first_moment(cluster, library):
    assert cluster.drive(LIBRARIES[library]) == 49


@pytest.mark.contract("lazy-arrow")
def test_arrow_comes_only_on_demand_and_with_rays_serializer(cluster):
    loaded, pickled_bytes = cluster.drive("""
        def sliced():
            loaded = {"numpy", "pyarrow"} & set(sys.modules)
            import pyarrow.json, ray.cloudpickle
            table = pyarrow.table({"n": range(100000)}).slice(5, 2)
            return list(loaded), len(ray.cloudpickle.dumps(table))
        result(ray.get(Holder.options(**on("a")).remote().run.remote(sliced)))
    """)
    assert not loaded and pickled_bytes < 10000  # Arrow's own would hold the whole buffer.


def test_ray_train_hears_of_the_drain_and_resumes_on_another_slot(cluster):
    script = """
        import pathlib, tempfile, ray.train as train
        from ray.train.v2.api.data_parallel_trainer import DataParallelTrainer
        home = pathlib.Path.home()
        def loop():
            slot = os.environ["RAY_SLOTS_SLOT"]
            if saved := train.get_checkpoint():
                with saved.as_directory() as folder:
                    return (home / "resumed").write_text(f"{slot} {open(folder + '/state').read()}")
            (home / "training").write_text(slot)
            while (notice := train.get_preemption_info()) is None:
                time.sleep(0.2)
            with tempfile.TemporaryDirectory() as folder:
                pathlib.Path(folder, "state").write_text(f"{slot} {notice.deadline_ms}")
                train.report({}, checkpoint=train.Checkpoint.from_directory(folder))
            (home / "saved").touch()
            time.sleep(600)
        slot = {"GPU": 1, "a": 1}
        scaling = train.ScalingConfig(num_workers=1, use_gpu=True, resources_per_worker=slot)
        retries = train.FailureConfig(max_failures=1)
        run = train.RunConfig(storage_path=str(home / "runs"), failure_config=retries)
        DataParallelTrainer(loop, scaling_config=scaling, run_config=run).fit()
        result((home / "resumed").read_text().split())
    """
    with cluster.driver(script) as driver:
        until(lambda: list(cluster.home.glob("training")) or driver.poll())
        assert driver.poll() is None, driver.stdout.read()[-3000:]
        first = until((cluster.home / "training").read_text)
        cluster.cli("drain", first, "--deadline", 600)
        until((cluster.home / "saved").exists)
        cluster.cli("drain", first, "--deadline", 5)
        second, saved_on, deadline_ms = next_result(driver.stdout)
    assert saved_on == first and {first, second} == set(SLOTS) and int(deadline_ms) > 0
    cluster.cli("uncordon", first)

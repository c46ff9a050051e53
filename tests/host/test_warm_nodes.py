"""Warm nodes and their forked workers, under a real autoscaler."""

import signal
import socket

import pytest

from ray_slots.system import procs
from testbed import grace
from testbed.cluster import LEAN_HEAD
from testbed.direct import ESCAPE, guard_and_supervisor, signal_supervisor
from testbed.system import alive, kill, until

pytestmark = pytest.mark.cluster
SLOT = "localhost/2"


@pytest.fixture(scope="module")
def running(shared_bed):
    gpus = shared_bed.gpus(3)
    hosts = {"localhost": {"slots": [{"gpus": 2, "types": "small"}]}}
    top = {"idle_timeout_minutes": 0.03, "head_start_ray_commands": LEAN_HEAD}
    env = {**gpus.env, "NVML_STANDIN_OPENS": str(opens := shared_bed.folder / "opens")}
    env["REPORTER_UPDATE_INTERVAL_MS"] = 2000
    cluster = shared_bed.cluster(hosts, top, check_gpus=True, env=env, terminate_grace_s=10)
    cluster.gpus, cluster.opens = gpus, opens
    cluster.up()
    return cluster


@pytest.fixture
def cluster(running):
    running.gpus.set(0, lost=0)
    running.await_workers()
    return running


def task(cluster, kind):
    return cluster.drive(f"result(ray.get(where.options(**on({kind!r})).remote()))")


def warm_node(cluster, slot):
    return cluster.await_warm(slot)["id"]


@pytest.mark.contract("start-hook", "warm-nodes")
def test_a_warm_slot_has_no_lock_and_no_raylet_and_is_what_gets_used(cluster, shared_bed):
    warm = warm_node(cluster, SLOT)
    assert not cluster.pids("raylet/raylet", RAY_SLOTS_NODE_ID=warm)
    rival = shared_bed.provider(
        {"gpus": 2, "types": "t"}, gpus=cluster.gpus, cluster="rival", tidy=False
    )
    rival.start("t")
    cluster.await_slot(SLOT, state="busy")
    rival.end_everything()
    first = cluster.records()[SLOT]["warm"]["ports"]["first_worker"]
    with socket.create_server(("", first + 1)):  # Taken meanwhile. The second worker must skip it.
        seen = cluster.drive("""
            half = {"num_gpus": 0.5, "num_cpus": 0, "resources": {"small": 0.5}}
            pair = [Holder.options(**half).remote() for _ in range(2)]
            result(ray.get([each.run.remote() for each in pair]))
        """)
    assert [each["RAY_SLOTS_NODE_ID"] for each in seen] == [warm, warm]


@pytest.mark.parametrize("number", [signal.SIGSTOP, signal.SIGKILL], ids=["stalled", "dead"])
@pytest.mark.contract("gpu-names")
def test_a_useless_warm_node_takes_no_work_and_the_launch_goes_cold(cluster, number):
    warm = warm_node(cluster, SLOT)
    waiting = cluster.pids("ray-slots: gate", RAY_SLOTS_NODE_ID=warm)
    signal_supervisor(cluster.folder, warm, number)
    cluster.gpus.set(0, lost=1)  # Left to itself, every `ray start` would ask for this GPU's name.
    assert task(cluster, "small")["RAY_SLOTS_SLOT"] == SLOT
    cluster.gpus.set(0, lost=0)
    assert waiting and not any(map(alive, waiting))
    assert cluster.records()[SLOT]["failures"] == 0


PORTRAIT = """
    def portrait():
        import resource, signal
        status = dict(line.split(":", 1) for line in open("/proc/self/status"))
        return {
            "env": {k: v for k, v in os.environ.items() if k not in ("_", "PYTHONHASHSEED")},
            "path": sys.path,
            "main": os.path.realpath(sys.modules["__main__"].__file__),
            "cwd": os.getcwd(),
            "connecting": [
                ray._config.raylet_client_connect_timeout_milliseconds(),
                ray._config.raylet_client_num_connect_attempts(),
            ],
            "nice": os.nice(0),
            "oom": open("/proc/self/oom_score_adj").read(),
            "files": resource.getrlimit(resource.RLIMIT_NOFILE),
            "stdin": os.readlink("/proc/self/fd/0").partition(":")[0],
            "status": [status[key] for key in ("SigBlk", "SigIgn", "Umask", "Cpus_allowed")],
        }, "adopter" in open(f"/proc/{os.getppid()}/cmdline").read()
"""


@pytest.mark.contract("preload-ray", "quick-connect")
def test_a_forked_worker_cannot_be_told_from_a_fresh_one(cluster):
    warm_node(cluster, SLOT)
    script = """
    os.makedirs("job", exist_ok=True)
    open("job/own.py", "w").close()
    ray.shutdown()
    ray.init(address="auto", runtime_env={"working_dir": "job"}, logging_level=40)
    half = {"num_gpus": 0.5, "num_cpus": 0, "resources": {"small": 0.5}}
    first = Holder.options(**half, runtime_env={"env_vars": {"MINE": "$HOME"}}).remote()
    ray.get(first.run.remote(lambda: print("printed-there")))
    more = {"env_vars": {"MINE": "$HOME", "PYTHONHASHSEED": "1"}}
    second = Holder.options(**half, runtime_env=more).remote()
    result(ray.get([each.run.remote(portrait) for each in (first, second)]))
    """
    seen = cluster.drive_until_printed(PORTRAIT + script, "printed-there")
    (first, first_is_fork), (second, second_is_fork) = seen
    assert first_is_fork and not second_is_fork
    assert first == second
    assert first["connecting"] == [20, 500]
    assert "A worker starts fresh: PYTHONHASHSEED differs" in cluster.cli("logs", SLOT)


@pytest.mark.contract("preload-agents")
@pytest.mark.parametrize("is_forked", [True, False])
def test_the_agents_are_forked_or_else_start_fresh(cluster, is_forked):
    warm_node(cluster, SLOT)
    if not is_forked:
        kill(cluster.pids("ray-slots: preload-keeper _agents"))
        until(lambda: not cluster.pids("ray-slots: preload _agents"))
    agents = cluster.drive("""
    actor = Holder.options(**on("small"), runtime_env={"env_vars": {"MINE": "1"}}).remote()
    assert ray.get(actor.run.remote())["MINE"] == "1"
    def agents():
        import psutil
        def is_ours(agent):
            try: above = open(f"/proc/{agent.ppid()}/environ", errors="replace").read()
            except (OSError, psutil.Error): return False
            return f"={os.environ['RAY_SLOTS_SCOPE']}" in above
        titled = (p for p in psutil.process_iter(["name"]) if p.info["name"].endswith("Agent"))
        return {p.name(): [p.pid, p.parent().name()] for p in titled if is_ours(p)}
    while len(found := ray.get(actor.run.remote(agents))) < 2: time.sleep(0.2)
    result(found)
    """)
    assert sorted(agents) == ["ray::DashboardAgent", "ray::RuntimeEnvAgent"]
    assert {above for _, above in agents.values()} == {
        "ray-slots: adopter" if is_forked else "raylet"
    }
    cluster.await_workers()
    assert not any(alive(pid) for pid, _ in agents.values())


@pytest.mark.contract("quiet-agent")
def test_a_node_leaves_other_gpus_closed_and_goes_without_alarming_its_driver(cluster):
    warm_node(cluster, SLOT)
    seen = cluster.drive("""
        actor = Holder.options(**on("small")).remote()
        node = ray.get(actor.run.remote(lambda: ray.get_runtime_context().get_node_id()))
        def agents():
            import psutil
            time.sleep(6)  # For the dashboard agent to report.
            return [p.pid for p in psutil.process_iter() if p.name().startswith("ray::Dashboard")]
        result(ray.get(actor.run.remote(agents)))
        ray.kill(actor)
        while any(each["NodeID"] == node and each["Alive"] for each in ray.nodes()): time.sleep(0.1)
        time.sleep(3)  # For its agents' last words.
    """)
    assert "Raylet is terminated" not in cluster.output
    openers = {int(line.split()[1]) for line in cluster.opens.read_text().splitlines()}
    assert seen and openers and not openers.intersection(seen)


@pytest.mark.contract
def test_work_gets_its_grace_period_when_its_node_is_ended(cluster):
    grace.check_a_drain_saves_work(cluster, SLOT, {"resources": {"small": 0.1}})


@pytest.mark.parametrize("victims", ["supervisor", "guard and supervisor"])
def test_work_gets_its_grace_period_whichever_of_ours_is_killed(cluster, victims):
    def end(node_id):
        guard, _ = guard_and_supervisor(node_id)
        supervisor = signal_supervisor(cluster.folder, node_id)  # Or it would see its guard go.
        kill([guard, *supervisor] if "guard" in victims else supervisor)
        cluster.await_workers()

    grace.check_work_is_saved(cluster, SLOT, {"resources": {"small": 0.1}}, end)


def test_rays_agents_keep_their_nodes_mark_when_they_take_their_titles(cluster):
    def variables(pid):
        return {each for each in procs.words(pid, "environ") if each.startswith("RAY_SLOTS_")}

    def agents():
        below = procs.Tree().below([raylet], None)
        return [each.pid for each in below if procs.command_line(each).startswith(titles)]

    titles = "ray::DashboardAgent", "ray::RuntimeEnvAgent"
    (raylet,) = cluster.pids("raylet/raylet", RAY_SLOTS_TYPE="head")  # Its agents are no forks.
    until(lambda: len(agents()) == 2, what=agents)
    assert [variables(pid) for pid in agents()] == [variables(raylet)] * 2


def test_a_killed_raylets_detached_child_is_gone_before_the_slot_is_reused(cluster):
    assert cluster.drive(
        """
        import subprocess
        ESCAPE = REPLACED
        actor = Holder.options(**on("small")).remote()
        child = int(ray.get(actor.run.remote(lambda: subprocess.check_output(ESCAPE, shell=True))))
        os.kill(int(ray.get(actor.run.remote())["RAY_RAYLET_PID"]), 9)
        look = ray.remote(lambda: os.path.exists(f"/proc/{child}")).options(**on("small"))
        result(not ray.get(look.remote()))
    """.replace("REPLACED", repr(ESCAPE))
    )

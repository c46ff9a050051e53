"""What finishes on plain Ray finishes on the file that `init` writes, and leaves GPUs to others."""

import contextlib
import json

import pytest

from testbed import differential
from testbed.cluster import HEAD_WITH_LOGS, LEAN_HEAD, Cluster, next_result
from testbed.system import kill, until

pytestmark = pytest.mark.cluster
PRELUDE = """
        def visible(): return ",".join(sorted(os.environ["CUDA_VISIBLE_DEVICES"].split(",")))
        def run(gpus, function=visible, *given):
            return ray.remote(function).options(num_gpus=gpus, max_retries=0).remote(*given)
        def pause(value=None):
            result(value)
            sys.stdin.readline()
"""


@pytest.fixture(scope="module")
def running(shared_bed):
    gpus = shared_bed.gpus(4)
    cluster = differential.from_init(shared_bed.folder, gpus, binaries=shared_bed.prefix / "bin")
    cluster.config["head_start_ray_commands"] = HEAD_WITH_LOGS
    cluster.config["provider"]["warm_slots_per_host"] = 1
    cluster.save()
    cluster.gpus = gpus
    cluster.up()
    return cluster


@pytest.fixture
def cluster(running):
    differential.empty(running)
    return running


@pytest.fixture(scope="module")
def colleague(shared_bed, running):
    hosts = {"localhost": {"slots": [{"gpus": "0-3", "types": "w"}]}}
    top = {
        "cluster_name": "other",
        "head_start_ray_commands": LEAN_HEAD,
        "idle_timeout_minutes": 0.02,
    }
    more = {"env": running.gpus.env, "check_gpus": True, "warm_slots_per_host": 0}
    other = Cluster(shared_bed.folder / "other", hosts, top, running.binaries, **more)
    other.up()
    return other


@contextlib.contextmanager
def paused(cluster, script):
    """Yields a function that lets the driver go on to its next `pause`, and returns that value."""
    with cluster.driver(PRELUDE + script, stdin=-1) as driver:

        def go_on():
            print(file=driver.stdin, flush=True)
            return next_result(driver.stdout)

        try:
            yield next_result(driver.stdout), go_on
        finally:
            driver.kill()


def lingering(cluster):
    return [slot for name, slot in cluster.slots().items() if "~" in name]


@pytest.mark.contract("launch-policy")
@pytest.mark.capability
def test_an_owner_hands_its_gpu_on_and_ends_when_nothing_needs_it(cluster):
    script = """
        main = run(0, lambda: [os.environ["RAY_SLOTS_SLOT"], visible()])
        without_a_gpu = ray.get(main)
        stored, child = ray.get(run(1, lambda: [ray.put(bytes(2**20)), run(4)]))
        pause([without_a_gpu, ray.get(child)])
        size = ray.get(run(3, lambda given: len(given), stored))
        del stored, child
        pause(size)
    """
    with paused(cluster, script) as (first, go_on):
        assert first == [["localhost/cpu", ""], "0,1,2,3"]
        (node,) = until(lambda: [e for e in lingering(cluster) if "that owns" in e["reason"]])
        assert (node["gpus"], len(node["handed_on"])) == ([], 1)
        assert go_on() == 2**20
        until(lambda: not lingering(cluster), what=cluster.story)
    assert "gave way to waiting Ray work for 4 GPUs" in cluster.cli("events")
    cluster.assert_every_worker_was_launched()


@pytest.mark.capability
def test_any_free_gpus_make_a_node(cluster):
    script = """
        four = [Holder.options(num_gpus=1).remote() for _ in range(4)]
        by_gpu = dict(zip(ray.get([each.run.remote(visible) for each in four]), four))
        for gpu in "13": ray.kill(by_gpu[gpu])
        two = ray.get(run(2))
        ray.kill(by_gpu["0"])
        result([two, ray.get(run(3))])
    """
    assert cluster.drive(PRELUDE + script) == ["1,3", "0,1,3"]


@pytest.mark.contract("packed-groups")
def test_a_packed_group_that_a_worker_makes_is_not_spread_over_idle_nodes(cluster):
    script = """
        from ray.util.placement_group import placement_group
        four = [Holder.options(num_gpus=1).remote() for _ in range(4)]
        ray.get([each.run.remote() for each in four])
        for each in four: ray.kill(each)
        while ray.available_resources().get("GPU") != 4: time.sleep(0.1)
        def count_nodes():
            ray.get((group := placement_group([{"GPU": 1}] * 3, "PACK")).ready())
            return len({*ray.util.placement_group_table(group)["bundles_to_node_id"].values()})
        result(ray.get(run(0, count_nodes)))
    """
    assert cluster.drive(PRELUDE + script) == 1


def test_an_owner_outlasts_the_idle_timeout(colleague, cluster, stays):
    script = """
        (stored,) = ray.get(run(1, lambda: [run(0, lambda: 42)]))
        pause(ray.get(stored))
        pause(ray.get(run(0, lambda given: given, stored)))
    """
    with paused(colleague, script) as (_, go_on):
        until(lambda: "stays for what one of its workers owns" in colleague.cli("status"))
        stays(lambda: "localhost/0" in colleague.in_state("running"), 5)
        assert go_on() == 42
    colleague.await_workers()


def test_narrow_work_leaves_the_rest_of_a_wide_node_to_a_colleague(colleague, cluster):
    script = """
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Inside
        ray.get(run(4))
        group = ray.util.placement_group([{"GPU": 1}])
        options = {"num_gpus": 1, "num_cpus": 0, "scheduling_strategy": Inside(group)}
        inside = ray.remote(visible).options(**options)
        coordinator = Holder.options(num_cpus=1).remote()
        pause([ray.get(inside.remote()), ray.get(coordinator.run.remote(visible))])
        pause([ray.get(inside.remote()), ray.get(coordinator.run.remote(visible))])
    """
    three = """
        actors = [Holder.options(num_gpus=1).remote() for _ in range(3)]
        result(ray.get([each.run.remote(visible) for each in actors]))
    """
    with paused(cluster, script) as ((own, coordinators), go_on):
        until(lambda: "3 of its 4 GPUs are idle" in cluster.cli("status"), what=cluster.story)
        assert coordinators == ""
        assert {own, *colleague.drive(PRELUDE + three)} == set("0123")
        (node,) = lingering(cluster)
        assert (node["gpus"], node["state"]) == ([int(own)], "running")
        assert go_on() == [own, ""]
    cluster.await_workers()
    until(lambda: not lingering(cluster), what=cluster.story)


def test_a_gpu_that_a_node_is_still_near_goes_only_to_its_own_cluster(colleague, cluster, stays):
    script = """
        def leave_things_behind():
            import subprocess
            program = subprocess.Popen(["sleep", "900"], start_new_session=True)
            return ray.put(1), os.getpid(), program.pid, int(visible())
        stored, *left = ray.get(run(1, leave_things_behind))
        pause(left)
        pause(ray.get(run(4)))
    """
    with paused(cluster, script) as ((worker, program, gpu), go_on):

        def is_kept():
            return "a node of cluster test" in colleague.slots()[f"localhost/{gpu}"]["reason"]

        cluster.gpus.show(gpu, compute={worker: 900})
        try:
            assert go_on() == "0,1,2,3"
            cluster.cli("drain", "localhost/wide-0", "--deadline", 0)
            until(lambda: "localhost/wide-0" not in cluster.slots())
            assert is_kept()
        finally:
            cluster.gpus.show(gpu)
        stays(is_kept, 6)  # The program still has it in its CUDA_VISIBLE_DEVICES.
        kill([program])
        until(lambda: not is_kept(), what=colleague.story)
        assert lingering(cluster)


@pytest.mark.parametrize("kind", ["actor", "group"])
def test_a_queue_takes_turns_with_a_colleague_and_loses_nothing(colleague, cluster, kind):
    script = f"""
        from concurrent.futures import ThreadPoolExecutor
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Inside
        def trial(_):
            if os.path.exists("stop"): return 0
            group = {kind == "group"} and ray.util.placement_group([{{"GPU": 1}}])
            inside = {{"scheduling_strategy": Inside(group)}} if group else {{}}
            actor = Holder.options(num_gpus=1, num_cpus=0, **inside).remote()
            ray.get(actor.run.remote(lambda: time.sleep(2)))
            ray.kill(actor)
            if group: ray.util.remove_placement_group(group)
            return 1
        trials = ThreadPoolExecutor(8).map(trial, range(9999))
        pause([next(trials) for _ in range(6)])
        open("stop", "w").close()
        done = sum(trials)
        os.remove("stop")
        pause(done)
    """
    colleague.await_workers()
    before = cluster.cli("logs", "head").count(" is to end")
    with paused(cluster, script) as (_, go_on):
        assert cluster.cli("logs", "head").count(" is to end") == before  # Trials reuse nodes.
        assert colleague.drive(PRELUDE + "        result(ray.get(run(1)))") in set("0123")
        assert 0 < go_on() < 9000
    events = json.loads(cluster.cli("events", "--json"))["events"]
    assert any("gave way to cluster other" in each["cause"] for each in events)


def test_a_child_does_not_wait_behind_work_that_waits_for_its_parent(cluster):
    script = """
        def parent():
            while not os.path.exists(os.path.expanduser("~/go")): time.sleep(0.1)
            return ray.get(run(1))
        waited = run(1, parent)
        while ray.cluster_resources().get("GPU") != 1 or ray.available_resources().get("GPU"):
            time.sleep(0.1)
        wide = run(4)
        pause()
        pause(ray.get([waited, wide]))
    """
    with paused(cluster, script) as (_, go_on):
        until(lambda: "it gets localhost/wide-0" in cluster.cli("status"), what=cluster.story)
        (cluster.home / "go").touch()
        assert go_on()[1] == "0,1,2,3"
    assert "has work that has not ended" not in cluster.cli("logs", "head")


def test_a_group_that_no_slot_could_serve_warns_its_driver(cluster):
    script = 'group = ray.util.placement_group([{"GPU": 1}] * 5); result(None)'
    cluster.drive_until_printed(script, "No available node types can fulfill placement group")
    assert "Adding" not in cluster.output


def test_seeded_programs_give_what_they_give_on_plain_ray(shared_bed, cluster):
    plain = differential.PlainRay(shared_bed.folder / "plain", binaries=cluster.binaries)
    with contextlib.closing(plain):
        for seed in (1, 2):
            expected = differential.run(plain.python, seed)
            assert not expected.trouble
            assert differential.run(differential.python_of(cluster), seed) == expected

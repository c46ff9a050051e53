"""Slots that join and split, with real Ray, Ray Train and PyTorch."""

import json
import re

import pytest

from testbed.cluster import HEAD_WITH_LOGS, next_result
from testbed.system import until

pytestmark = [pytest.mark.cluster, pytest.mark.libraries]
WHOLE = "localhost/0+1+2+3"
PRELUDE = """
        def slot(seconds=0):
            time.sleep(seconds)
            return os.environ["RAY_SLOTS_SLOT"]
        task = ray.remote(slot)
        def fill(count=4):
            actors = [Holder.options(**on("w")).remote() for _ in range(count)]
            ray.get([each.run.remote() for each in actors])
            for each in actors: ray.kill(each)
"""
TRAIN = """
        from ray.train import ScalingConfig
        from ray.train.torch import TorchConfig, TorchTrainer
        def loop():
            import torch, torch.distributed as group
            total = torch.ones(1)
            group.all_reduce(total)
            visible = os.environ["CUDA_VISIBLE_DEVICES"].split(",")
            device = visible[int(os.environ["LOCAL_RANK"])]
            assert device == str(ray.get_gpu_ids()[0])
            assert int(os.environ["LOCAL_WORLD_SIZE"]) == len(visible)
            with open(FOLDER + f"/rank-{group.get_rank()}", "w") as file:
                json.dump([slot(), device, total.item()], file)
        scaling = ScalingConfig(num_workers=WORKERS, resources_per_worker={"GPU": 1}, use_gpu=True)
        TorchTrainer(loop, scaling_config=scaling, torch_config=TorchConfig(backend="gloo")).fit()
        result([json.load(open(FOLDER + f"/rank-{rank}")) for rank in range(WORKERS)])
"""


def sizes(gpus):
    wider = ({"gpus_per_slot": each, "types": f"w-{each}"} for each in (2, 4) if each <= gpus)
    return [{"gpus": f"0-{gpus - 1}", **each} for each in ({"types": "w"}, *wider)]


def drive(cluster, script):
    return cluster.drive(PRELUDE + script)


@pytest.fixture(scope="module")
def running(shared_bed):
    bed, server = shared_bed, shared_bed.sshd()
    hosts = {
        "localhost": {
            "slots": [*sizes(4), {"count": 1, "types": ["x", "y"]}],
            "env": bed.gpus(4).env,
            "check_gpus": True,
        },
        "b": server.host(*sizes(2), activate="test ! -e ~/slow || sleep 2"),
    }
    cluster = bed.cluster(hosts, {"head_start_ray_commands": HEAD_WITH_LOGS}, warm_slots_per_host=1)
    cluster.slow = server.home / "slow"
    cluster.up()
    return cluster


@pytest.fixture
def cluster(running):
    """With no node, and only this machine's four GPUs in service."""
    running.slow.unlink(missing_ok=True)
    for host in ("localhost", "b"):
        running.cli("drain", host, "--deadline", 0, "--wait")
    running.cli("uncordon", "localhost")
    return running


@pytest.fixture
def two_and_two(cluster):
    cluster.cli("cordon", "localhost/2+3")
    cluster.cli("uncordon", "b")
    return cluster


@pytest.mark.contract("evacuation")
def test_results_move_to_the_head_from_a_slot_that_cannot_be_handed_on(cluster):
    script = """
        make = ray.remote(resources={"x": 1}, max_retries=0)(lambda: bytes([7]) * 2**22)
        ray.wait([made := make.remote()], fetch_local=False)
        read = ray.remote(resources={"y": 1})(lambda made: [made[-1], len(made), slot()])
        result(ray.get(read.remote(made)))
    """
    assert drive(cluster, script) == [7, 2**22, "localhost/cpu-0"]
    events = json.loads(cluster.cli("events", "--json"))["events"]
    assert any("its objects are on the head" in each["cause"] for each in events)


@pytest.mark.contract("evacuation")
def test_results_are_still_found_when_another_node_has_just_ended(cluster):
    script = """
        from ray_slots.ray_compat import evacuation
        on_head = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.01})
        kept = on_head(lambda: bytes(2**20)).remote()
        actor = Holder.options(**on("w")).remote()
        raylet = int(ray.get(actor.run.remote())["RAY_RAYLET_PID"])
        ray.wait([kept])
        listed = [each for each in ray.nodes() if each["Alive"]]
        os.kill(raylet, 9)
        result(kept in [*evacuation.results(ray, listed)])
    """
    assert drive(cluster, script)


def test_typed_small_tasks_take_turns_with_a_wide_one_and_nothing_is_lost(cluster):
    wide, is_running, done = drive(
        cluster,
        """
        def large(): return slot(0.5), bytes(2**17)
        large = ray.remote(large).options(**on("w"), max_retries=0)
        small = [large.remote() for _ in range(2000)]
        ray.get(small[:4])
        wide = ray.get(task.options(num_gpus=4, max_retries=0).remote())
        before, left = ray.wait(small, num_returns=2000, timeout=0, fetch_local=False)
        later = ray.wait(left, num_returns=4, fetch_local=False)[0]
        result([wide, bool(left), all(len(each[1]) == 2**17 for each in ray.get(before + later))])
    """,
    )
    assert (wide, is_running, done) == (WHOLE, True, True)
    assert "marked dead" not in cluster.output


@pytest.mark.contract
def test_a_group_that_spans_hosts_loses_no_node_to_a_stream_of_small_tasks(two_and_two):
    two_and_two.slow.touch()  # So that the group's first node has seconds to wait for its last.
    assert drive(
        two_and_two,
        """
        small = [task.options(num_gpus=1, max_retries=0).remote(0.5) for _ in range(2000)]
        ray.get(small[:4])
        group = ray.util.placement_group([{"GPU": 1, "CPU": 1}] * 4)
        assert group.wait(150)
        ray.util.remove_placement_group(group)
        left = ray.wait(small, num_returns=2000, timeout=0)[1]
        result(ray.get(ray.wait(left)[0]))
    """,
    )


def test_status_is_short_and_says_why_work_waits(cluster):
    script = """
        actor = Holder.options(**on("w-2", 2)).remote()
        ray.get(actor.run.remote())
        waiting = [task.options(num_gpus=n).remote() for n in (4, 5)]
        result(None)
        sys.stdin.read()
    """
    with cluster.driver(PRELUDE + script, stdin=-1) as driver:
        next_result(driver.stdout)
        waiting = until(lambda: len(found := cluster.status()["waiting"]) == 2 and found)
        by_size = {each["resources"]["GPU"]: each for each in waiting}
        text = until(lambda: "has an actor" in (said := cluster.cli("status")) and said)
        rows = [line.split()[0] for line in text.splitlines() if line.startswith("localhost/")]
        assert rows == ["localhost/2", "localhost/3", "localhost/0+1", "localhost/cpu-0"]
        assert 'Waiting: 1 x {"CPU": 1, "GPU": 4} since ' in text
        assert by_size[4]["can_be_served"] and "no host has over 4 GPUs" in by_size[5]["why"]
        assert WHOLE in cluster.cli("status", "--all")
        figures = dict(re.findall(r"(?m)^ray_slots_(\w+) (.*)", cluster.metrics()))
        assert float(figures["waiting_gpus"]) == 4  # What can never be served is not counted.
        assert float(figures["waited_gpu_seconds_total"]) and float(figures["longest_wait_seconds"])
        cluster.cli("drain", "localhost/1", "--deadline", 0, "--wait")
        assert not cluster.in_state("running", "draining")
        cordoned = [each for each in cluster.in_state("cordoned") if each.startswith("localhost")]
        assert cordoned == ["localhost/0+1", WHOLE, "localhost/1"]
        driver.stdin.close()


@pytest.mark.contract("packed-groups")
def test_the_placement_group_that_vllm_makes_gets_one_node_though_narrow_ones_idle(cluster):
    slots = drive(
        cluster,
        """
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy as Inside
        fill()
        bundles = [{"GPU": 1.0} for _ in range(4)]
        bundles[0][f"node:{ray.util.get_node_ip_address()}"] = 0.001
        ray.get((group := ray.util.placement_group(bundles, strategy="PACK")).ready())
        options = ({"scheduling_strategy": Inside(group, n)} for n in range(4))
        result(ray.get([task.options(num_gpus=1, num_cpus=0, **o).remote() for o in options]))
    """,
    )
    assert slots == [WHOLE] * 4


@pytest.mark.contract("launch-policy")
def test_a_placement_groups_label_selector_chooses_its_slot(cluster):
    script = """
        selector = {"ray-slots/slot": "localhost_3"}
        group = ray.util.placement_group([{"GPU": 1}], bundle_label_selector=[selector])
        result(group.wait(150))
    """
    assert drive(cluster, script), cluster.story()
    assert cluster.in_state("starting", "running") == ["localhost/3"]


def train(cluster, workers, before=""):
    given = f"        FOLDER, WORKERS = {str(cluster.folder)!r}, {workers}\n        {before}\n"
    ranks = drive(cluster, given + TRAIN)
    assert {each[2] for each in ranks} == {workers}
    assert len({(slot.partition("/")[0], device) for slot, device, _ in ranks}) == workers
    return {each[0] for each in ranks}


@pytest.mark.contract("launch-policy")
def test_a_topology_strategy_keeps_a_group_on_one_host(two_and_two):
    two_and_two.cli("cordon", "localhost/1")
    script = """
        topology = {"ray.io/node-id": "STRICT_SPREAD", "ray-slots/host": "STRICT_PACK"}
        result(ray.util.placement_group([{"GPU": 1}] * 2, topology_strategy=topology).wait(150))
    """
    assert drive(two_and_two, script), two_and_two.story()
    assert two_and_two.in_state("starting", "running") == ["b/0", "b/1"]


def test_a_fallback_strategy_is_followed_in_its_order(cluster):
    script = """
        choices = [{"ray-slots/slot": f"localhost_{gpu}"} for gpu in (9, 3, 2, 0)]
        rest = [{"label_selector": choice} for choice in choices[1:]]
        options = {"num_gpus": 1, "label_selector": choices[0], "fallback_strategy": rest}
        result(ray.get(task.options(**options).remote()))
    """
    assert drive(cluster, script) == "localhost/3"


@pytest.mark.contract
def test_ray_train_works_on_narrow_nodes_that_cannot_be_joined(cluster):
    for slot in ("localhost/1", "localhost/3"):
        cluster.cli("cordon", slot)
    assert train(cluster, 2, "fill(2)") == {"localhost/0", "localhost/2"}


def test_ray_train_spans_hosts(two_and_two):
    assert train(two_and_two, 4) == {"localhost/0+1", "b/0+1"}


@pytest.mark.contract
def test_a_replica_goes_on_while_its_node_hands_on_gpus_and_one_proxy_has_the_port(cluster):
    script = """
        import re, urllib.request
        from ray import serve
        serve.start()
        ray.get(task.options(num_gpus=4).remote())
        @serve.deployment(ray_actor_options={"num_gpus": 1})
        def model(_): return f"{slot()} {os.getpid()}"
        serve.run(model.bind())
        def answer(): return urllib.request.urlopen("http://127.0.0.1:8000").read().decode()
        before = answer()
        beside = ray.get(task.options(**on("w")).remote())
        while len(serve.status().proxies) < 2 or {*serve.status().proxies.values()} != {"HEALTHY"}:
            time.sleep(0.2)
        listeners = re.findall(r":1F40 \\S+ 0A ", open("/proc/net/tcp").read())
        draining = ray._private.state.state.get_draining_nodes()
        result([before, answer(), beside, len(listeners), len(draining)])
        serve.shutdown()
    """
    before, after, beside, listeners, draining = drive(cluster, script)
    assert before == after and before.startswith(WHOLE)
    assert "+" not in beside and (listeners, draining) == (1, 0)

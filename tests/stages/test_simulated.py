"""The stages' decisions, on a virtual clock."""

import contextlib

import pytest

from ray_slots.policy import giving_way, instances
from ray_slots.stages import reports
from testbed.simulator.serving import NODE_S, episode, serving
from testbed.simulator.stages import START_S, SimulatedStages, stage
from testbed.simulator.world import simulated

ONE, THREE = [["worker"]], [["worker"]] * 3
SWAP_S = START_S + 0.5


@pytest.fixture
def started():
    with contextlib.ExitStack() as stack:
        yield lambda *given, **more: stack.enter_context(serving(*given, **more))


def answered(world, name, **more):
    request = world.door.request(name, **more)
    while not request.outcome:
        world.run(0.1)
    return request


def waited(request):
    assert request.outcome == "200"
    return request.began_at - request.came_at


@pytest.mark.parametrize("seed", [0, 1, 3, 22])
def test_no_request_is_lost_or_sent_twice_none_starves_and_no_slot_is_promised_twice(seed):
    assert len(episode(seed)) > 50


@pytest.mark.parametrize(
    ("owner", "name", "fault", "said"),
    [
        (instances, "_has_finished", lambda *_: True, "with a request on it"),
        (giving_way, "_ROUNDING", 1, "promised twice"),
    ],
)
def test_the_simulator_finds_a_fault_that_is_put_in(monkeypatch, owner, name, fault, said):
    monkeypatch.setattr(owner, name, fault)
    with pytest.raises(AssertionError, match=said):
        for seed in range(12):
            episode(seed)


@pytest.mark.parametrize("types", ["aa", "ab"])
def test_an_idle_instance_gives_way_at_once_and_no_node_is_started(started, types):
    world = started([stage("x", types[0]), stage("y", types[1])], [["a", "b"]])
    answered(world, "x")
    node = world.node("h/0")
    assert waited(answered(world, "y")) < SWAP_S and world.node("h/0") == node


def test_types_that_are_not_alike_swap_with_their_nodes(started):
    world = started([stage("x", "a"), stage("y", "b")], [["a", "b"]], are_alike=False)
    answered(world, "x")
    assert waited(answered(world, "y")) < SWAP_S + NODE_S + 1
    assert world.node("h/0").type == "b"


def test_the_least_recently_used_gives_way(started):
    world = started([stage(name) for name in "abcd"], THREE)
    for name in "abcad":
        answered(world, name)
    assert [name for name, _ in world.stages.running()] == ["a", "c", "d"]


def test_nothing_is_planned_on_a_host_that_cannot_be_reached():
    with simulated(0, {"far": 1, "near": 1}) as lab:
        slots = [{"gpus": 0, "types": "worker"}]
        cluster = lab.cluster("own", {"near": slots, "far": slots})
        stages = SimulatedStages(cluster, [stage(name, cooldown_s=3600) for name in "abc"])
        for name in "aba":
            lab.me.sleep(5)
            stages.door.request(name)
        lab.hosts["far"].cut_off_until = lab.clock.now + 100
        lab.me.sleep(30)
        stages.door.request("c")
        lab.me.sleep(5)
        assert stages.running() == [("b", "far/0"), ("c", "near/0")]


def test_shares_that_fit_run_side_by_side_and_all_give_way_to_a_whole_one(started):
    world = started([stage("a", share=0.5), stage("b", share=0.25), stage("whole")], ONE)
    for name in "ab":
        answered(world, name)
    assert world.stages.running() == [("a", "h/0"), ("b", "h/0")]
    answered(world, "whole")
    assert world.stages.running() == [("whole", "h/0")]


def test_a_busy_instance_has_its_turn_and_then_finishes_its_requests(started):
    world = started([stage("a", turn_s=4), stage("b")], ONE)
    for _ in range(8):
        world.door.keep_asking("a", 0.5, world.clock.now + 60)
    world.run(20)
    assert 4 < waited(answered(world, "b")) < 4 + 3 * 0.5 + SWAP_S
    world.run(60)
    assert {each.outcome for each in world.door.requests} == {"200"}


def test_alternating_traffic_is_served_in_batches(started):
    world = started([stage("a"), stage("b")], ONE)
    for number in range(200):
        world.door.request("ab"[number % 2], 0.01)
        world.run(0.05)
    world.run(5)
    assert {each.outcome for each in world.door.requests} == {
        "200"
    } and world.stages.starts.total() < 20


def test_a_minimum_and_an_instance_made_by_hand_never_give_way(started):
    world = started([stage("kept", min=1), stage("mine"), stage("late")], [["worker"]] * 2)
    world.stages.pool.create("mine", world.clock.now)
    world.run(5)
    said = answered(world, "late").outcome
    assert said.startswith("503 no slot will come free") and "has an instance of kept" in said


@pytest.mark.parametrize("is_up", [False, True])
def test_a_burst_waits_at_the_door_for_the_instances_that_it_starts(started, is_up):
    world = started([stage("a", max=3, min=int(is_up))], THREE)
    world.run(5)
    burst = [world.door.request("a", 1) for _ in range(40)]
    world.run(30)
    assert max(each.ended_at - each.came_at for each in burst) < 17


def test_the_count_follows_the_requests_from_zero_and_back(started):
    world = started([stage("a", cooldown_s=2)], THREE)
    for _ in range(3):
        world.door.keep_asking("a", 0.3, world.clock.now + 20)
    world.run(15)
    assert len(world.stages.running()) == 2
    world.run(15)
    assert not world.stages.running() and not world.cluster.gcs.nodes


def test_slots_move_to_the_stage_that_has_more_use_for_them(started):
    world = started([stage("a", min=1), stage("b", min=1)], [["worker"]] * 4)
    for name, clients, until_s in (("a", 8, 30), ("b", 8, 60)):
        for _ in range(clients):
            world.door.keep_asking(name, 0.3, world.clock.now + until_s)
        world.run(25)
        assert [each for each, _ in world.stages.running()].count(name) == 3
        world.run(5)


def test_a_busy_instance_and_a_stream_of_tasks_take_turns_on_one_slot(started):
    world = started([stage("a")], ONE)
    for _ in range(2):
        world.door.keep_asking("a", 1, world.clock.now + 100)
    world.run(5)
    sweep = [world.cluster.gcs.submit("worker", 1, gpus=1) for _ in range(200)]
    world.run(9)
    assert not any(work.began_at for work in sweep)
    world.run(110)
    assert max(map(waited, world.door.requests)) < 20
    assert len(world.door.requests) > 35 and sum(work.is_done for work in sweep) > 45


def test_a_model_is_idle_to_rays_work_only_after_as_long_as_it_takes_to_start(started):
    world = started([stage("a")], [["worker"]] * 2)
    world.stages.start_s["a"] = 10
    answered(world, "a")
    sweep = [world.cluster.gcs.submit("worker", 5, gpus=1) for _ in range(40)]
    for _ in range(20):
        world.run(3)
        assert waited(answered(world, "a")) < 0.1
    assert {work.slots for work in sweep if work.slots} == {("h/1",)}
    world.run(20)
    assert not world.stages.running() and ("h/0",) in {work.slots for work in sweep}


def test_a_stage_waits_in_line_for_a_colleagues_gpu_and_says_so(started):
    world = started([stage("a")], ONE)
    peer = world.lab.cluster("peer", {"h": [{"gpus": 0, "types": "p"}]})
    sweep = [peer.gcs.submit("p", 8, gpus=1) for _ in range(40)]
    world.run(4)
    request = world.door.request("a")
    world.run(4)
    assert "cluster peer" in reports.why_waiting(world.stages.pool, "a")
    world.run(20)
    assert request.outcome == "200" and sum(work.is_done for work in sweep) >= 2
    world.run(30)
    assert not world.stages.running() and sum(work.is_done for work in sweep) >= 4


def test_a_slot_that_rays_work_takes_first_is_given_up_for_another(started):
    world = started([stage("a")], THREE)
    request = world.door.request("a")
    while not world.stages.pool.members("a"):
        world.run(0.01)
    world.stages.kill_controller(3)
    world.cluster.gcs.waiting.clear()
    actor = world.cluster.gcs.submit("worker", 600, gpus=1, kind="actor")
    world.run(15)
    assert actor.slots == ("h/0",) and request.outcome == "200"
    assert "h/0 will not do for a" in "".join(world.stages.log)


def test_stages_keep_to_max_workers():
    with simulated(0, {"h": 3}) as lab:
        slots = {"h": [{"gpus": "0-2", "types": "worker"}]}
        cluster = lab.cluster("own", slots, {"max_workers": 2})
        stages = SimulatedStages(cluster, [stage("a", min=3)])
        lab.me.sleep(15)
        assert len(stages.running()) == len(cluster.gcs.nodes) == 2
        assert "`max_workers`" in reports.why_waiting(stages.pool, "a")


def test_an_idle_node_of_another_type_gives_way_to_a_stage(started):
    world = started([stage("x", "a")], [["a", "b"]])
    world.cluster.gcs.submit("b", 1, gpus=1)
    world.run(5)
    assert waited(answered(world, "x")) < NODE_S + SWAP_S + 1


def test_a_crash_loop_moves_to_another_slot_and_is_shown(started):
    world = started([stage("a", min=1)], THREE)
    world.stages.broken.add(("a", "h/0"))
    world.run(15)
    assert world.stages.running() == [("a", "h/1")]
    record = world.stages.pool.record("a")
    assert (record.crashes, record.last_error) == (2, "on h/0, the service exited with 1")


def test_clients_of_a_stage_that_keeps_crashing_are_told_why(started):
    world = started([stage("a")], ONE)
    world.stages.broken.add(("a", "h/0"))
    world.door.keep_asking("a", 1, world.clock.now + 5)
    world.run(10)
    assert "503 on h/0, the service exited with 1" in {each.outcome for each in world.door.requests}


def test_a_stage_that_leaves_the_file_gives_up_its_slot(started):
    world = started([stage("a", min=1)], ONE)
    world.run(5)
    request = world.door.request("a", 3)
    world.stages.stages.clear()
    world.run(5)
    assert request.outcome == "200" and not world.node("h/0")


def test_a_polled_job_keeps_its_instance_busy_and_reaches_it_while_it_leaves(started):
    world = started([stage("a", job_id="id", turn_s=1), stage("b")], ONE)
    first = answered(world, "a", job="7")
    waiting = world.door.request("b")
    for _ in range(8):
        world.run(5)
        assert answered(world, "a", job="7").sent_to == first.sent_to
    assert not waiting.outcome
    world.run(32)
    assert waiting.outcome == "200"


@pytest.mark.parametrize("killed_at", [0.3, 1.2, 1.5, 1.7, 2.2, 3.0])
def test_a_controller_that_dies_at_any_moment_of_a_swap_loses_nothing(started, killed_at):
    world = started([stage("a", turn_s=0), stage("b")], ONE)
    both = [world.door.request("a", 1), world.door.request("b", 1)]
    world.clock.after(killed_at, lambda: world.stages.kill_controller(2))
    world.run(15)
    assert [each.outcome for each in both] == ["200"] * 2
    assert world.stages.starts == {
        "a": 1,
        "b": 1,
    }


@pytest.mark.parametrize("slots", [2, 3])
def test_a_rollout_fails_no_request(started, slots):
    world = started([stage("a", min=2, max=2)], [["worker"]] * slots)
    world.door.keep_asking("a", 0.2, world.clock.now + 40)
    world.run(5)
    world.change_environment()
    world.run(40)
    assert {each.outcome for each in world.door.requests} == {"200"}
    assert world.stages.starts["a"] == 4
    assert len(world.stages.holders) == 2 and not world.stages.pool.outdated()


def test_a_share_that_grows_in_a_rollout_waits_for_room(started):
    world = started([stage("a", share=0.5, min=1), stage("b", share=0.5)], ONE)
    answered(world, "b")
    world.stages.stages["a"] = stage("a", share=0.75, min=1)
    world.run(10)
    assert world.stages.running() == [("a", "h/0")] and world.stages.starts["a"] == 2


def test_a_drained_instance_serves_until_its_replacement_is_ready(started):
    world = started([stage("a", min=1, max=1)], THREE)
    world.run(5)
    world.door.keep_asking("a", 0.1, world.clock.now + 15)
    world.drain("h/0", 600)
    world.run(16)
    assert world.stages.running() == [("a", "h/1")] and max(map(waited, world.door.requests)) < 0.2


def test_a_drained_instance_that_was_made_by_hand_is_replaced_before_it_goes(started):
    world = started([stage("a")], THREE)
    world.stages.pool.create("a", world.clock.now)
    world.run(5)
    world.drain("h/0", 600)
    for _ in range(150):
        world.run(0.1)
        assert world.stages.running()
    assert world.stages.running() == [("a", "h/1")]
    assert [each.by_hand for each in world.stages.pool.members("a")] == [True]

"""The stages' decisions, on a virtual clock."""

import pytest

from ray_slots.policy import dispatch, giving_way, instances
from testbed.simulator.stages import NODE_S, START_S, World, episode, stage

ONE, THREE = [["worker"]], [["worker"]] * 3
SWAP_S = START_S + 0.5


def started(*given, **more):
    world = World(*given, **more)
    world.run(0.1)
    return world


def answered(world, name, **more):
    request = world.request(name, **more)
    while not request.outcome:
        world.run(0.1)
    return request


def waited(request):
    assert request.outcome == "200"
    return request.began_at - request.came_at


@pytest.mark.parametrize("seed", [0, 1, 3, 22])
def test_no_request_is_lost_or_sent_twice_none_starves_and_no_slot_is_promised_twice(seed):
    assert len(episode(seed).requests) > 50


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
def test_an_idle_instance_gives_way_at_once_and_no_node_is_started(types):
    world = started([stage("x", types[0]), stage("y", types[1])], [["a", "b"]])
    answered(world, "x")
    node = world.slots["h/0"].node
    assert waited(answered(world, "y")) < SWAP_S and world.slots["h/0"].node == node


def test_types_that_are_not_alike_swap_with_their_nodes():
    world = started([stage("x", "a"), stage("y", "b")], [["a", "b"]], are_alike=False)
    answered(world, "x")
    assert waited(answered(world, "y")) < SWAP_S + NODE_S + 1
    assert world.slots["h/0"].node_type == "b"


def test_the_least_recently_used_gives_way():
    world = started([stage(name) for name in "abcd"], THREE)
    for name in "abcad":
        answered(world, name)
    assert [name for name, _ in world.running()] == ["a", "c", "d"]


def test_nothing_is_planned_on_a_host_that_cannot_be_reached():
    world = started([stage(name) for name in "abc"], [["worker"]] * 2)
    for name in "ab":
        answered(world, name)
    world.unreachable.add("h/0")
    world.run(1)
    answered(world, "c")
    assert world.running() == [("a", "h/0"), ("c", "h/1")]


def test_shares_that_fit_run_side_by_side_and_all_give_way_to_a_whole_one():
    world = started([stage("a", share=0.5), stage("b", share=0.25), stage("whole")], ONE)
    for name in "ab":
        answered(world, name)
    assert world.running() == [("a", "h/0"), ("b", "h/0")]
    answered(world, "whole")
    assert world.running() == [("whole", "h/0")]


def test_a_busy_instance_has_its_turn_and_then_finishes_its_requests():
    world = started([stage("a", turn_s=4), stage("b")], ONE)
    for _ in range(8):
        world.keep_asking("a", 0.5, 60)
    world.run(20)
    assert 4 < waited(answered(world, "b")) < 4 + 2 * 0.5 + SWAP_S
    world.run(60)
    assert {each.outcome for each in world.requests} == {"200"}


def test_alternating_traffic_is_served_in_batches():
    world = started([stage("a"), stage("b")], ONE)
    for number in range(200):
        world.request("ab"[number % 2], 0.01)
        world.run(0.05)
    world.run(5)
    assert {each.outcome for each in world.requests} == {"200"} and world.starts.total() < 20


def test_a_minimum_and_an_instance_made_by_hand_never_give_way():
    world = started([stage("kept", min=1), stage("mine"), stage("late")], [["worker"]] * 2)
    world.pool.create("mine", world.now)
    world.run(5)
    said = answered(world, "late").outcome
    assert said.startswith("503 no instance was ready") and "has an instance of kept" in said


@pytest.mark.parametrize("is_up", [False, True])
def test_a_burst_waits_at_the_door_for_the_instances_that_it_starts(is_up):
    world = started([stage("a", max=3, min=int(is_up))], THREE)
    world.run(5)
    burst = [world.request("a", 1) for _ in range(40)]
    world.run(30)
    assert max(each.ended_at - each.came_at for each in burst) < 17


def test_the_count_follows_the_requests_from_zero_and_back():
    world = started([stage("a", cooldown_s=2)], THREE)
    for _ in range(3):
        world.keep_asking("a", 0.3, 20)
    world.run(15)
    assert len(world.running()) == 2
    world.run(15)
    assert not world.running() and not any(slot.node for slot in world.slots.values())


def test_slots_move_to_the_stage_that_has_more_use_for_them():
    world = started([stage("a", min=1), stage("b", min=1)], [["worker"]] * 4)
    for name, clients, until_s in (("a", 8, 30), ("b", 8, 60)):
        for _ in range(clients):
            world.keep_asking(name, 0.3, until_s)
        world.run(25)
        assert [each for each, _ in world.running()].count(name) == 3
        world.run(5)


def test_only_an_idle_instance_gives_way_to_rays_work_and_the_slot_goes_to_that():
    world = started([stage("a")], ONE)
    world.keep_asking("a", 1, 30)
    world.keep_asking("a", 1, 30)
    world.run(5)
    world.ask_ray("worker", 5)
    world.run(24)
    assert world.ray_waiting
    world.run(5)
    assert not world.ray_waiting and not world.running()


def test_an_idle_node_of_another_type_gives_way_to_a_stage():
    world = started([stage("x", "a")], [["a", "b"]])
    world.ask_ray("b", 1)
    world.run(5)
    assert waited(answered(world, "x")) < NODE_S + SWAP_S + 1


def test_a_crash_loop_moves_to_another_slot_and_is_shown():
    world = started([stage("a", min=1)], THREE)
    world.broken.add(("a", "h/0"))
    world.run(15)
    assert world.running() == [("a", "h/1")]
    record = world.pool.record("a")
    assert (record.crashes, record.last_error) == (2, "on h/0, the service exited with 1")


def test_clients_of_a_stage_that_keeps_crashing_are_told_why():
    world = started([stage("a")], ONE)
    world.broken.add(("a", "h/0"))
    world.keep_asking("a", 1, 5)
    world.run(10)
    assert "503 on h/0, the service exited with 1" in {each.outcome for each in world.requests}


def test_a_stage_that_leaves_the_file_gives_up_its_slot():
    world = started([stage("a", min=1)], ONE)
    world.run(5)
    request = world.request("a", 3)
    world.stages.clear()
    world.run(5)
    assert request.outcome == "200" and not world.slots["h/0"].node


def test_a_polled_job_keeps_its_instance_busy_and_reaches_it_while_it_leaves():
    world = started([stage("a", job_id="id", turn_s=1), stage("b")], ONE)
    first = answered(world, "a", job="7")
    waiting = world.request("b")
    for _ in range(8):
        world.run(5)
        assert answered(world, "a", job="7").sent_to == first.sent_to
    assert not waiting.outcome
    world.run(dispatch.POLLED_S + 2)
    assert waiting.outcome == "200"


@pytest.mark.parametrize("killed_at", [0.3, 1.2, 1.5, 1.7, 2.2, 3.0])
def test_a_controller_that_dies_at_any_moment_of_a_swap_loses_nothing(killed_at):
    world = started([stage("a", turn_s=0), stage("b")], ONE)
    both = [world.request("a", 1), world.request("b", 1)]
    world.after(killed_at, world.kill_controller, 2)
    world.run(15)
    assert [each.outcome for each in both] == ["200"] * 2 and world.starts == {"a": 1, "b": 1}


@pytest.mark.parametrize("slots", [2, 3])
def test_a_rollout_fails_no_request(slots):
    world = started([stage("a", min=2, max=2)], [["worker"]] * slots)
    world.keep_asking("a", 0.2, 40)
    world.run(5)
    world.version = "v2"
    world.run(40)
    assert {each.outcome for each in world.requests} == {"200"} and world.starts["a"] == 4
    assert [slot.version for slot in world.slots.values() if slot.holder] == ["v2", "v2"]


def test_a_share_that_grows_in_a_rollout_waits_for_room():
    world = started([stage("a", share=0.5, min=1), stage("b", share=0.5)], ONE)
    answered(world, "b")
    world.stages["a"] = stage("a", share=0.75, min=1)
    world.run(10)
    assert world.running() == [("a", "h/0")] and world.starts["a"] == 2


def test_a_drained_instance_serves_until_its_replacement_is_ready():
    world = started([stage("a", min=1, max=1)], THREE)
    world.run(5)
    world.keep_asking("a", 0.1, 15)
    world.slots["h/0"].drain_by = 600
    world.run(15)
    assert world.running() == [("a", "h/1")] and max(map(waited, world.requests)) < 0.2


def test_a_drained_instance_that_was_made_by_hand_is_replaced_before_it_goes():
    world = started([stage("a")], THREE)
    world.pool.create("a", world.now)
    world.run(5)
    world.slots["h/0"].drain_by = 600
    for _ in range(150):
        world.run(0.1)
        assert world.running()
    assert world.running() == [("a", "h/1")]
    assert [each.by_hand for each in world.pool.members("a")] == [True]

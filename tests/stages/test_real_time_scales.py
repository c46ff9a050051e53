"""Stages with default settings, whose starts take up to ten minutes, on a virtual clock."""

import contextlib
import random

import pytest

from ray_slots.model.spec import Http
from ray_slots.stages import reports
from testbed.simulator.serving import best_rate, serving
from testbed.simulator.stages import stage


@pytest.fixture
def started():
    """It is given each stage's start time."""

    def start(slots, **start_s):
        round_s = min(max(0.2, min(start_s.values()) / 10), 10)
        stages = [stage(name) for name in start_s]
        world = stack.enter_context(serving(stages, [["worker"]] * slots, round_s=round_s))
        world.stages.start_s.update(start_s)
        world.run(2 * round_s)
        return world

    with contextlib.ExitStack() as stack:
        yield start


def answered(world, name, seconds=0.05, **more):
    request = world.door.request(name, seconds, **more)
    while not request.outcome:
        world.run(0.5)
    assert request.outcome == "200"
    return request


def answers(world, name, since):
    done = (request for request in world.door.requests if request.outcome == "200")
    return sum(request.stage == name and request.ended_at > since for request in done)


def test_a_slow_model_is_served_and_stays_for_many_starts_while_nobody_wants_its_slot(started):
    world = started(1, a=150)
    request = answered(world, "a")
    assert request.began_at - request.came_at < 170
    world.run(19 * 150)
    assert world.stages.running()
    world.run(2 * 150)
    assert not world.stages.running()


@pytest.mark.parametrize(("start_s", "request_s"), [(0.5, 0.2), (40, 5), (600, 120)])
def test_two_models_on_one_slot_are_served_in_turns_that_outlast_their_starts(
    started, start_s, request_s
):
    world, turn_s = started(1, a=start_s, b=start_s), max(10, 3 * start_s)
    for name in "aabb":
        world.door.keep_asking(name, request_s, world.clock.now + 2 * turn_s)
    world.run(3 * turn_s + 4 * request_s)
    requests = world.door.requests
    assert {request.outcome for request in requests} == {"200"}
    longest_s = max(request.began_at - request.came_at for request in requests)
    assert longest_s < turn_s + 2 * start_s + 4 * request_s + 5
    assert 2 < world.stages.starts.total() <= 4


@pytest.mark.parametrize("is_measured", [False, True])
@pytest.mark.parametrize(("at_once", "request_s", "start_s"), [(32, 2, 21), (256, 10, 305)])
def test_a_server_that_batches_is_not_held_back_while_another_starts(
    started, at_once, request_s, start_s, is_measured
):
    world = started(2, a=start_s)
    world.stages.at_once["a"] = at_once
    if is_measured:
        answered(world, "a", request_s)
    else:
        world.stages.pool.create("a", world.clock.now)
        world.run(start_s + 40)
    began = world.clock.now
    for _ in range(at_once):
        world.door.keep_asking("a", request_s, began + start_s)
    world.run(start_s)
    assert answers(world, "a", began) >= 0.9 * at_once * (start_s // request_s)
    assert world.stages.pool.record("a").measures.concurrency == at_once


@pytest.mark.parametrize("at_once", [1, 4, 32])
def test_the_concurrency_is_found_though_requests_differ_and_outlives_the_controller(
    started, at_once
):
    world, chance = started(1, a=20), random.Random(at_once)
    world.stages.at_once["a"] = at_once
    for per_second in (0.1, 0.5 * at_once, 1.5 * at_once):
        until_s = world.clock.now + 100 / max(per_second, 0.5)
        while world.clock.now < until_s:
            world.door.request("a", chance.uniform(0.2, 1.8))
            world.run(chance.expovariate(per_second))
    world.stages.kill_controller(1)
    world.run(60)
    (shown,) = reports.view(world.stages.pool, Http(), world.clock.now).stages
    assert shown.start_s == 20 and 0.6 < shown.service_s < 1.4
    assert 0.7 * at_once <= shown.concurrency <= 1.3 * at_once


def test_a_burst_of_long_requests_is_shared_by_the_instances_that_it_starts(started):
    world = started(4, a=120)
    answered(world, "a", 300)
    burst = [world.door.request("a", 300) for _ in range(12)]
    world.run(3 * 300 + 150)
    assert {request.outcome for request in burst} == {"200"}


@pytest.mark.parametrize(("start_s", "task_s"), [(10, 5), (60, 400)])
def test_a_model_in_use_stays_loaded_and_a_sweep_has_the_other_slot(started, start_s, task_s):
    world, asked = started(2, a=start_s), []
    for number in range(140):
        asked.append(world.door.request("a", 0.2))
        if number == 1:
            sweep = [world.cluster.gcs.submit("worker", task_s, gpus=1) for _ in range(99)]
        world.run(3)
    later = [request for request in asked if request.came_at > asked[0].came_at + start_s + 15]
    assert max(request.began_at - request.came_at for request in later) < 0.1
    assert sum(bool(work.began_at) for work in sweep) >= (410 - 2 * start_s) // (task_s + 0.3)


@pytest.mark.parametrize("task_s", [0.5, 30])
def test_a_request_gets_the_next_free_moment_of_a_sweep_that_has_every_slot(started, task_s):
    world = started(2, a=10)
    sweep = [world.cluster.gcs.submit("worker", task_s, gpus=1) for _ in range(300)]
    world.run(5)
    request = answered(world, "a")
    assert request.began_at - request.came_at < max(task_s, 10) + 10 + 5
    done = sum(work.is_done for work in sweep)
    world.run(task_s + 1)
    assert sum(work.is_done for work in sweep) > done


def test_a_busy_stage_and_a_sweep_each_get_half_of_the_slots(started):
    world = started(4, a=10)
    for _ in range(16):
        world.door.keep_asking("a", 2, world.clock.now + 300)
    world.run(60)
    assert len(world.stages.running()) == 4
    for _ in range(200):
        world.cluster.gcs.submit("worker", 10, gpus=1)
    world.run(180)
    assert len(world.stages.running()) == 2 and world.stages.starts["a"] == 4


@pytest.mark.parametrize(
    ("start_s", "costs", "slots"),
    [(3, (0.3, 3, 0.3), 6), (60, (8, 30, 14), 8), (5, (0.6, 0.6, 0.6), 4)],
)
def test_three_stages_that_clients_call_in_turn_settle_on_the_best_split(
    started, start_s, costs, slots
):
    steps = dict(zip("abc", costs, strict=True))
    world = started(slots, **dict.fromkeys(steps, start_s))
    for _ in range(4 * slots):
        world.door.keep_asking_in_turn(steps, until_s=10**6)
    world.run(12 * start_s + 10 * sum(costs))
    starts, began = world.stages.starts.total(), world.clock.now
    world.run(seconds := 20 * sum(costs))
    best = best_rate(costs, slots)
    assert answers(world, "c", began) >= 0.9 * best * seconds, "\n".join(world.stages.log)
    assert world.stages.starts.total() == starts, "\n".join(world.stages.log)


def test_of_two_idle_models_the_one_that_is_quicker_to_bring_back_gives_way(started):
    world = started(2, slow=200, quick=20, late=20)
    for name in ("slow", "quick", "late"):
        answered(world, name)
        world.run(100)
    assert [name for name, _ in world.stages.running()] == ["late", "slow"]


def test_a_further_instance_that_is_still_starting_gives_way_to_a_stage_that_has_none(started):
    world = started(2, a=300, b=20)
    for _ in range(8):
        world.door.request("a")
    world.run(20)
    request = answered(world, "b")
    assert request.began_at - request.came_at < 25


def test_a_job_that_nobody_polls_keeps_its_instance_until_it_is_seen_to_be_finished(started):
    world = started(1, a=20, b=20)
    first = answered(world, "a", job="7", is_finished=False)
    waiting = world.door.request("b")
    world.run(400)
    assert answered(world, "a", job="7").sent_to == first.sent_to and not waiting.outcome
    world.run(30 + 20 + 5)
    assert waiting.outcome == "200"


def test_an_error_is_shown_until_the_stage_has_been_well_for_a_minute(started):
    world = started(1, a=5)
    answered(world, "a")
    holder = world.stages.holders["h/0"]
    world.stages.crash(holder, *holder.services.values())
    world.run(30)
    assert "exited with 1" in world.stages.pool.record("a").last_error
    world.run(45)
    assert not world.stages.pool.record("a").last_error

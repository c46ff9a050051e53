"""Pipelines with default settings, on a virtual clock."""

import pytest

from testbed.simulator.serving import NODE_S, best_rate, pipeline


def finished(world, runs):
    for _ in range(500):
        if all(run.ended_at for run in runs):
            return max(run.ended_at - run.came_at for run in runs)
        world.run(2)
    raise AssertionError("\n".join(world.stages.log))


@pytest.mark.parametrize("runs", [1, 24])
def test_from_zero_all_steps_wake_together(runs):
    with pipeline("abc", slots=3, start_s=60) as world:
        first, *_ = [world.door.run("p", {"a": 1, "b": 5, "c": 1}) for _ in range(runs)]
        assert finished(world, [first]) < NODE_S + 60 + 7 + 2


@pytest.mark.parametrize("slots", [1, 2])
def test_with_fewer_slots_than_steps_they_take_turns_in_batches(slots):
    with pipeline("abc", slots, start_s=10) as world:
        finished(world, [world.door.run("p", {"a": 0.2, "b": 1, "c": 0.2}) for _ in range(70)])
        assert world.stages.starts.total() <= 12


@pytest.mark.parametrize(("size", "most"), [(1000, 32 + 6), (2**30, 8)])
def test_a_slow_step_holds_back_the_one_before_it(size, most):
    with pipeline("ab", slots=2, start_s=1) as world:
        for _ in range(200):
            world.door.run("p", {"a": 0.01, "b": 5}, size)
        world.run(60)
        assert most / 2 < world.door.lanes["b"].requests <= most


def test_a_later_step_stays_loaded_while_a_long_one_runs():
    with pipeline("abc", slots=3, start_s=1) as world:
        finished(world, [world.door.run("p", {"a": 0.1, "b": 100, "c": 0.1})])
        assert world.stages.starts.total() == 3


@pytest.mark.parametrize(
    ("start_s", "costs", "slots"),
    [(5, (0.3, 3, 0.3), 6), (5, (2, 0.7, 1.1), 7), (60, (8, 30, 14), 8), (20, (3, 3, 3), 5)],
)
def test_the_split_follows_the_costs_and_then_stays(start_s, costs, slots):
    with pipeline("abc", slots, start_s) as world:
        runs = []
        for _ in range(4 * slots):
            world.door.keep_running("p", dict(zip("abc", costs, strict=True)), runs)
        world.run(8 * start_s + 8 * sum(costs))
        starts, began = world.stages.starts.total(), world.clock.now
        world.run(seconds := 20 * sum(costs))
        done = sum((run.ended_at or 0) > began for run in runs)
        story = "\n".join(world.stages.log)
        assert done >= 0.9 * best_rate(costs, slots) * seconds, story
        assert world.stages.starts.total() == starts, story

"""From the scheduler's promise, through Ray's tick, to `create_node`."""

from collections import Counter

import pytest
from ray.autoscaler.node_launch_exception import NodeLaunchException

from ray_slots.controllers.launches import Launches
from ray_slots.policy.scheduling.decision import Decision, Promise
from ray_slots.system.runtime import REAL
from testbed.direct import TYPE
from testbed.simulator.world import simulated

FIRST, SECOND = Promise("a/0", "t"), Promise("a/1", "t")
WORKER = {TYPE: "t", "ray-node-type": "worker"}


@pytest.fixture
def launches():
    made = Launches(REAL)
    made.promise(Decision([FIRST]))
    assert made.to_launch(Counter()) == {"t": 1}
    return made


def test_a_promise_is_launched_once_even_if_its_slot_changes_meanwhile(launches):
    launches.promise(Decision([SECOND]))
    assert launches.to_launch(Counter(t=1)) == {}
    assert launches.take("t", 1) == [SECOND]
    assert launches.to_launch(Counter(t=1)) == {}


def test_a_launch_that_ray_has_dropped_is_asked_for_again(launches):
    assert launches.to_launch(Counter()) == {"t": 1}


def test_a_request_that_ray_never_closes_holds_up_no_other(launches):
    launches.take("t", 1)
    launches.promise(Decision([SECOND]))
    assert launches.to_launch(Counter(t=1)) == {"t": 1}


@pytest.fixture
def lab():
    with simulated(0, {"a": 3}) as lab:
        lab.own = lab.cluster("own", {"a": [{"gpus": "0-2", "types": "t"}]}, warm_slots_per_host=0)
        lab.me.sleep(2)
        yield lab
        assert lab.judge.violations + lab.clock.crashes == []


def test_no_node_starts_unless_rays_autoscaler_asks_for_it(lab):
    autoscaler = lab.own.autoscaler
    autoscaler._tick = lambda: None
    work = lab.own.gcs.submit("t", 1)
    lab.me.sleep(30)
    assert len(lab.judge.started) == 1  # The head.
    del autoscaler._tick
    lab.me.sleep(3)
    assert work.slots == ("a/0",)


def test_create_node_takes_the_promised_slot_and_otherwise_the_best_that_is_not_held(lab):
    provider = lab.own.autoscaler.provider
    lab.own.autoscaler._tick = lambda: None
    lab.own.gcs.silent_until = lab.clock.now + 99  # The scheduler makes no round.
    lab.judge.requested += 3
    holds = dict.fromkeys(["a/0", "a/2"])
    provider.context.launches.promise(Decision([Promise("a/2", "t")], holds=holds))
    assert [provider.find(each).slot for each in provider.create(WORKER, 2)] == ["a/2", "a/1"]
    with pytest.raises(NodeLaunchException, match="a/0: kept for other work"):
        provider.create(WORKER, 1)


def test_ray_is_left_waiting_for_no_node_that_ends_between_two_ticks(lab):
    lab.own.tick_s, lab.hosts["a"].starts_to_fail = 60, 1
    lab.own.gcs.submit("t", 1)
    lab.me.sleep(130)
    assert len(lab.judge.started) == 3 and not any(lab.own.autoscaler.requested.values())


def test_a_node_that_ray_ends_for_idleness_gets_its_terminate_node(lab):
    lab.own.idle_s = 2
    lab.own.gcs.submit("t", 1)
    lab.me.sleep(10)
    head, worker = lab.judge.started
    assert lab.judge.terminated == {worker}
    assert lab.own.autoscaler.provider.matching({}) == [head]

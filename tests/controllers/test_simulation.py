"""The controllers and the host logic under seeded faults, on a virtual clock."""

import os
import re
import subprocess
import sys
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import pytest

from ray_slots.controllers.unreported_nodes import UnreportedNodes
from ray_slots.errors import Refused
from ray_slots.policy import handing_on, health
from ray_slots.protocol import calls, control
from testbed.simulator.machine import SimulatedMachine
from testbed.simulator.ray_model import Gcs
from testbed.simulator.world import episode, simulated

ROOT = Path(__file__).parents[2]


def first_failure():
    """Any change to the product changes what a seed does, so the search is a wide one."""
    return next((each for seed in range(200) for each in episode(seed).failures), "")


@pytest.mark.parametrize("seed", [1, 2])
def test_the_guarantees_hold(seed):
    outcome = episode(seed)
    assert outcome.failures == [] and outcome.launches > 5


def test_a_seed_replays_in_another_process():
    code = "from testbed.simulator.world import episode; print(episode(7, 50).digest)"
    env = {**os.environ, "PYTHONHASHSEED": "1"}
    said = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, env=env, text=True)
    assert said.strip() == (outcome := episode(7, 50)).digest and outcome.launches > 5


@pytest.mark.parametrize("is_faulty", [False, True])
@pytest.mark.parametrize("link", ["cut", "slow"])
def test_a_new_autoscaler_lists_the_nodes_of_a_silent_host(world, monkeypatch, link, is_faulty):
    if is_faulty:
        monkeypatch.setattr(UnreportedNodes, "update", lambda self: None)
    host = busy_node(world).host
    if link == "cut":
        host.cut_off_until = world.clock.now + 99
    else:
        host.latency_s, host.connect_s = 3, 8
    world.own.restart_autoscaler()
    for _ in range(20):
        world.me.sleep(1)
        world.judge.check(world.hosts.values(), world.clusters)
    assert any("no longer listed" in each for each in world.judge.violations) == is_faulty
    world.judge.violations.clear()


def test_a_new_autoscaler_kills_nothing_to_make_up_for_a_node_that_has_just_died():
    with simulated(0, {"a": 3}) as lab:
        slots = {"a": [{"gpus": "0-2", "types": "t"}]}
        cluster = lab.cluster("own", slots, {"available_node_types": {"t": {"max_workers": 2}}})
        work = [cluster.gcs.submit("t", 9999) for _ in range(3)]
        lab.me.sleep(10)
        healthy, doomed = (each.supervisor for each in cluster.gcs.nodes.values())
        lab.judge.excused.add(doomed.id)
        cluster.gcs.mark_dead = lambda _: None  # Ray then takes minutes to miss it.
        cluster.gcs.crash(doomed.id)
        doomed.end("its raylet was killed")
        cluster.restart_autoscaler()
        lab.me.sleep(60)
        assert work[2].began_at and not healthy.ending and lab.judge.violations == []


def test_a_slot_that_keeps_failing_backs_off_and_is_quarantined():
    with simulated(0, {"a": 1}) as lab:
        cluster = lab.cluster("own", {"a": [{"gpus": 0, "types": "t"}]}, warm_slots_per_host=0)
        lab.hosts["a"].starts_to_fail = 99
        cluster.gcs.submit("t", 1)
        lab.me.sleep(60)
        status = cluster.autoscaler.provider.cache.status("a/0")
        assert status.state == "quarantined" and status.reason.startswith("4 failed starts")
        _, *starts = lab.judge.started.values()
        pauses = [later - at for at, later in pairwise(starts)]
        assert len(pauses) == 3 and pauses[-1] > 2 * pauses[0]


def test_it_finds_a_drain_under_a_group(monkeypatch):
    monkeypatch.setattr(handing_on, "_needs_drain", lambda *_: True)
    with simulated(0, {"a": 1}) as lab:
        cluster = lab.cluster("own", {"a": [{"gpus": 0, "types": ["x", "y"]}]})
        for node_type in "xxy":
            cluster.gcs.submit(node_type, 60, 1, kind="group")
            lab.me.sleep(3)
        lab.me.sleep(15)
        assert "was drained under a group" in lab.judge.violations[0]


def test_it_finds_an_owner_that_is_taken_for_idle(monkeypatch):
    real = Gcs.workers
    monkeypatch.setattr(Gcs, "workers", lambda *given: replace(real(*given), has_owner=False))
    assert "healthy work is never ended" in first_failure()


def test_it_finds_an_eviction_for_a_fault_that_is_not_confirmed(monkeypatch):
    monkeypatch.setattr(health, "is_confirmed", lambda fault: True)
    assert re.search("healthy work is never ended: .* the health check found", first_failure())


@pytest.fixture
def world():
    with simulated(seed=0) as world:
        yield world
        assert world.judge.violations + world.clock.crashes == []


def busy_node(world):
    world.gcs.submit("z", 9999)
    world.me.sleep(30)
    (raylet,) = world.gcs.nodes.values()
    return raylet.supervisor


def test_a_driver_that_stays_silent_is_a_fault_after_all(world):
    node = busy_node(world)
    node.cards[0].stalled_until = node.cards[0].faulty_until = world.clock.now + 999
    world.me.sleep(110)
    assert not node.drain_by
    world.me.sleep(120)
    assert "again and again for 120 s" in node.ending


def test_a_host_that_is_away_for_minutes_ends_its_program_and_keeps_its_nodes(world):
    node = busy_node(world)
    node.host.cut_off_until = world.clock.now + 300
    world.me.sleep(130)
    assert not node.host.channels and node.id in world.autoscaler.provider.matching({})
    world.me.sleep(200)
    assert world.autoscaler.provider.cache.status(node.slot).state == "running" and not node.ending


def test_a_drain_that_arrives_late_spares_the_slots_next_node(world):
    node = busy_node(world)
    late = calls.DrainSlots((node.slot,), 0, "a fault that has passed", only="an-earlier-node")
    world.autoscaler.provider.fleet.connections[node.host.name].call(late)
    assert not node.drain_by


def test_a_late_claim_restarts_no_node_even_after_its_record_was_damaged(world):
    node = busy_node(world)
    world.judge.excused.add(node.id)
    node.end("its raylet was killed")
    world.me.sleep(20)
    os.truncate(f"{node.ledger.directory}/record.json", 9)
    with pytest.raises(Refused, match="has already ended"):
        world.autoscaler.provider.fleet.connections["c"].call(calls.Claim(node.spec.launch))


@pytest.fixture
def die_before(world, monkeypatch):
    """The next host program that has this request for a supervisor ends instead. Gives the node."""
    real, struck = SimulatedMachine.ask, []

    def arrange(kind):
        def ask(machine, scope, request, *more):
            if isinstance(request, kind) and not struck:
                host = next(each for each in world.hosts.values() if scope in each.supervisors)
                struck.append(host.supervisors[scope])
                for channel in list(host.channels):
                    channel.end_program()
                machine.runtime.sleep(0)
            return real(machine, scope, request, *more)

        monkeypatch.setattr(SimulatedMachine, "ask", ask)
        return struck

    return arrange


def test_a_warm_node_that_never_got_its_gpus_makes_way_for_another(world, die_before):
    world.me.sleep(60)
    struck = die_before(control.Release)
    assert [busy_node(world)] != struck != []


def test_a_drain_that_was_cut_off_is_not_recorded_as_begun(world, die_before):
    node, struck = busy_node(world), die_before(control.Drain)
    node.cards[0].stalled_until = node.cards[0].faulty_until = world.clock.now + 999
    world.me.sleep(250)
    assert struck == [node] and "again and again" in node.ending

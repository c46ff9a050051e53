import pytest

from ray_slots.model.hardware import Hold
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Node, SlotStatus
from ray_slots.policy import eviction
from ray_slots.policy.actions import DrainNode, Warn


def slot(number, kind=None, state=State.RUNNING):
    fault = kind and Hold(kind, f"GPU {number} is {kind}", "", 0)
    return SlotStatus(f"h/{number}", state, node=Node(f"n{number}", "t"), fault=fault)


def after(seconds, *slots, all_hosts_tried=True):
    first, memory = eviction.decide(slots, all_hosts_tried, eviction.EvictionMemory(), 0)
    return first + eviction.decide(slots, all_hosts_tried, memory, seconds)[0]


@pytest.mark.parametrize("kind", ["lost", "ecc", "xid"])
def test_a_confirmed_fault_drains_its_own_node_once_it_has_settled(kind):
    assert after(2.9, slot(0, kind), slot(1)) == []
    reason = f"the health check found that GPU 0 is {kind}"
    assert after(3, slot(0, kind), slot(1)) == [DrainNode("h/0", "n0", 30, reason)]


@pytest.mark.parametrize("kind", ["silent", "unreadable"])
def test_a_driver_that_does_not_answer_is_no_reason(kind):
    assert after(9999, slot(0, kind)) == []


def test_nothing_is_evicted_until_each_host_has_been_tried():
    assert after(9999, slot(0, "lost"), all_hosts_tried=False) == []


def test_when_much_of_a_fleet_fails_at_once_there_is_one_warning_and_no_eviction():
    (warning,) = after(60, *(slot(n, "ecc" if n < 3 else None) for n in range(10)))
    assert isinstance(warning, Warn) and "3 of 10 slots" in warning.text


@pytest.mark.parametrize(
    ("onsets", "size", "spared"),
    [([0, 1], 10, 0), ([0, 1, 2], 10, 3), ([0, 1, 2], 8, 0), ([0, 1000, 2000], 10, 0)],
)
def test_mass_faults_need_a_fifth_of_a_larger_fleet_at_once(onsets, size, spared):
    faults = {str(at): Hold("lost", "", "", at) for at in onsets}
    assert len(eviction.mass_faults(faults, size)) == spared

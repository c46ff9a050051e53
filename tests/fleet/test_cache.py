import pytest

from ray_slots.fleet.cache import FleetCache
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Node, Slot, SlotStatus, Snapshot
from ray_slots.system.runtime import REAL

SLOT = Slot("h/0", "h", ("0",), ("t",))
OLD, NEW = Node("t-h-0-aa", "t"), Node("t-h-0-bb", "t")


@pytest.fixture
def cache():
    cache = FleetCache(REAL)
    cache.set_slots("h", [SLOT], 0, cloud=False)
    return cache


def running(node):
    return Snapshot((SlotStatus("h/0", State.RUNNING, node=node),))


def test_a_crashed_node_that_ray_still_lists_does_not_hide_its_successor(cache):
    cache.hear("h", running(OLD))
    cache.hear("h", running(NEW))
    cache.lose("h", State.UNREACHABLE, "silent")
    for node in (NEW, OLD):
        cache.assume_running(SLOT, node)
    assert list(cache.live) == [NEW.id]


def test_until_its_host_speaks_both_are_presumed_to_run(cache):
    for node in (NEW, OLD):
        cache.assume_running(SLOT, node)
    assert set(cache.live) == {OLD.id, NEW.id} and not cache.status(SLOT.name).available
    cache.hear("h", running(NEW))
    assert list(cache.live) == [NEW.id]

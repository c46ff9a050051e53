from dataclasses import replace

import pytest

from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Node, Slot, SlotStatus
from ray_slots.policy import leftovers
from ray_slots.policy.actions import CloseNode, DrainNode, StopNode
from ray_slots.policy.leftovers import RemovedNode

SLOT = Slot("h/0", "h", ("0",), ("t",))
NODE = Node("n", "t", epoch="now")


@pytest.mark.parametrize(
    ("state", "present", "slot", "expected"),
    [
        (State.RUNNING, {"node": NODE}, SLOT, []),
        (State.RUNNING, {"node": replace(NODE, epoch="before")}, SLOT, [StopNode]),
        (State.STOPPING, {"node": replace(NODE, epoch="before")}, SLOT, []),
        (State.RUNNING, {"node": NODE}, None, [DrainNode]),
        (State.RUNNING, {"node": NODE}, replace(SLOT, types=("other",)), [DrainNode]),
        (State.DRAINING, {"node": NODE}, None, []),
        (State.CACHED, {"warm": NODE}, SLOT, []),
        (State.CACHED, {"warm": NODE}, None, [StopNode]),
    ],
)
def test_work_on_a_removed_slot_may_finish_and_an_earlier_heads_ends(
    state, present, slot, expected
):
    actions = leftovers.decide(SlotStatus("h/0", state, **present), slot, "now", RemovedNode())
    assert list(map(type, actions)) == expected


def test_a_removed_slots_work_has_as_long_as_it_takes_and_a_group_is_not_disturbed():
    status = SlotStatus("h/0", State.RUNNING, node=NODE)
    (drain,) = leftovers.decide(status, None, "now", RemovedNode())
    assert drain.deadline_s > 30 * 86400
    assert list(leftovers.decide(status, None, "now", RemovedNode(has_group=True))) == []


def test_where_it_can_such_a_node_gives_way_so_that_its_owners_are_spared():
    status, removed = SlotStatus("h/0", State.RUNNING, node=NODE), RemovedNode(needs_drain=False)
    assert list(map(type, leftovers.decide(status, None, "now", removed))) == [CloseNode]
    closed = replace(status, state=State.DRAINING, node=replace(NODE, gives_way=True))
    assert list(leftovers.decide(closed, None, "now", removed)) == []

"""How long an instance waits for its holder, when its slot turns out to refuse a node."""

import pytest

from ray_slots.model.instances import Instance
from ray_slots.model.pool import PoolState, SlotFacts, Surroundings
from ray_slots.policy.instances import Need, need


@pytest.mark.parametrize(
    ("taken", "node_type", "waited_s", "expected"),
    [
        ("h/0", "t", 5, Need.HOLDER),
        ("h/1", "t", 5, Need.HOLDER),
        ("h/0", "t", 60, Need.HOLDER),
        ("h/1", "t", 91, Need.ANOTHER_SLOT),
        ("h/1", "other", 5, Need.ANOTHER_SLOT),
    ],
)
def test_it_waits_for_a_holder_that_may_be_starting_on_any_slot_of_its_type(
    taken, node_type, waited_s, expected
):
    slots = {name: SlotFacts(name, {"t": "a port is in use"}) for name in ("h/0", "h/1")}
    slots[taken] = SlotFacts(taken, {"t": "starting node n"}, node_id="n", node_type=node_type)
    planned = Instance("i", "stage", "h/0", "t", 1, True, since=0, blocked_since=0)
    assert need("h/0", [planned], PoolState(), Surroundings(slots=slots), waited_s) is expected

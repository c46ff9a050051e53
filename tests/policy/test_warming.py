import pytest

from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Node, Slot, SlotStatus
from ray_slots.policy.actions import StopNode, Warm
from ray_slots.policy.warming import HostSlots, WarmingMemory, decide

SLOTS = [Slot(f"h/{n}", "h", (str(n),), ("a", "b")) for n in range(2)]
FREE = {"state": State.FREE}
USED = {"state": State.CACHED, "cached_type": "b"}
WARM = {"state": State.CACHED, "warm": Node("w", "a", parked=True)}


def host(*statuses, limit=8, fresh=("w",), set_up="ab"):
    slots = [(s, SlotStatus(s.name, **each)) for s, each in zip(SLOTS, statuses, strict=True)]
    return HostSlots(slots, limit, fresh, set(set_up))


@pytest.mark.parametrize(
    ("observed", "expected"),
    [
        (host(FREE, FREE), Warm(SLOTS[0], "a")),
        (host(FREE, USED), Warm(SLOTS[1], "b")),
        (host(FREE, USED, set_up="a"), Warm(SLOTS[0], "a")),
        (host(FREE, FREE, set_up=""), None),
        (host({**FREE, "warm": Node("w", "a")}, FREE), None),
        (host({"state": State.STARTING}, FREE), None),
        (host({"state": State.CORDONED}, WARM), None),
        (host(WARM, FREE, limit=1), None),
        (host(WARM, USED, limit=1), StopNode("h/0", "w", "another slot is to be warm")),
        (host(WARM, FREE, fresh=()), StopNode("h/0", "w", "the warm node is out of date")),
        (host(WARM, FREE, limit=0), StopNode("h/0", "w", "the warm node is out of date")),
    ],
)
def test_what_is_warmed_next(observed, expected):
    assert decide(observed, WarmingMemory(), 0)[0] == expected


def test_tries_that_fail_come_less_and_less_often():
    memory, tries = WarmingMemory(), []
    for now in range(200):
        action, memory = decide(host(FREE, FREE), memory, now)
        tries += [now] if action else []
    assert tries == [0, 11, 32, 73, 154]

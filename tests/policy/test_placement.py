import pytest

from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Node, Slot, SlotStatus
from ray_slots.policy.placement import SlotMap, choose_slots


def slot_map(running=()):
    """Four GPUs, one at a time as `t` and in pairs as `wide`."""
    pairs = {0: "a/0+1", 1: "a/0+1", 2: "a/2+3", 3: "a/2+3"}
    slots = [Slot(f"a/{n}", "a", (str(n),), ("t",), n, overlaps=(pairs[n],)) for n in range(4)]
    for first in (0, 2):
        gpus = str(first), str(first + 1)
        parts = tuple(f"a/{gpu}" for gpu in gpus)
        slots.append(Slot(pairs[first], "a", gpus, ("wide",), first, overlaps=parts))
    statuses = {
        slot.name: SlotStatus(slot.name, State.RUNNING, node=Node("n", "t"), usable=True)
        if slot.name in running
        else SlotStatus(slot.name, State.FREE, available=True, usable=True)
        for slot in slots
    }
    return SlotMap({slot.name: slot for slot in slots}, statuses)


@pytest.mark.parametrize(
    ("running", "count", "promised", "held", "chosen"),
    [
        ((), 2, (), (), ["a/0", "a/1"]),
        (("a/2",), 1, (), (), ["a/3"]),  # That leaves a pair whole.
        ((), 2, ("a/3",), (), ["a/3", "a/0"]),
        ((), 1, ("a/3",), ("a/3",), ["a/3"]),
        ((), 4, (), ("a/0", "a/1"), ["a/2", "a/3"]),
        (("a/3",), 1, ("a/3",), (), ["a/2"]),  # A promise that can no longer be kept.
        ((), 1, ("a/0+1",), (), ["a/0"]),
        ((), 0, ("a/3",), (), []),
    ],
)
def test_a_promise_comes_first_and_then_the_best_slot(running, count, promised, held, chosen):
    slots = slot_map(running)
    found = choose_slots(slots, "t", count, [slots.slots[name] for name in promised], held)
    assert [slot.name for slot in found] == chosen

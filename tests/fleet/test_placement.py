"""Random operations on the real provider and host logic, against a model of what must hold."""

import itertools
import shutil
import tempfile

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule
from ray.autoscaler.node_launch_exception import NodeLaunchException

from ray_slots.model.lifecycle import TRANSITIONS, State
from testbed.direct import TYPE
from testbed.simulator.provider import SimulatedProvider

SLOTS = {"a/0": "x", "a/1": "xy", "a/2": "y", "b/0": "x", "b/1": "yz"}


class Fleet(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = tempfile.mkdtemp()
        slots = {"a": [], "b": []}
        for name, types in SLOTS.items():
            slots[name[0]].append({"gpus": name[2], "types": list(types)})
        self.provider = SimulatedProvider(slots, self.folder)
        self.nodes, self.cordoned, self.cached, self.every_id = {}, set(), {}, set()

    def free(self, kind):
        taken = {slot for slot, _ in self.nodes.values()} | self.cordoned
        return [name for name, types in SLOTS.items() if kind in types and name not in taken]

    @rule(kind=st.sampled_from("xyz"), count=st.integers(1, 3))
    def create(self, kind, count):
        best = sorted(self.free(kind), key=lambda s: (len(SLOTS[s]), self.cached.get(s) != kind, s))
        try:
            self.provider.create_node({}, {TYPE: kind}, count)
            assert len(best) >= count
        except NodeLaunchException:
            assert len(best) < count
        new = set(self.provider.non_terminated_nodes({})) - set(self.nodes)
        assert sorted(map(self.provider.slot_of, new)) == sorted(best[:count])
        assert not new & self.every_id
        self.every_id |= new
        self.nodes.update({each: (self.provider.slot_of(each), kind) for each in new})

    @precondition(lambda self: self.every_id)
    @rule(number=st.integers(0, 50))
    def terminate_any_that_ever_was(self, number):
        known = sorted(self.every_id, key=lambda each: (each not in self.nodes, each[:-10]))
        node_id = known[number % len(known)]
        self.provider.terminate_node(node_id)
        if node_id in self.nodes:
            slot, self.cached[slot] = self.nodes.pop(node_id)

    @rule(slot=st.sampled_from(sorted(SLOTS)), on=st.booleans())
    def cordon(self, slot, on):
        (self.provider.cordon if on else self.provider.uncordon)(slot)
        (self.cordoned.add if on else self.cordoned.discard)(slot)

    @invariant()
    def the_cache_and_capacity_match_the_model(self):
        self.provider.settle()
        assert set(self.provider.non_terminated_nodes({})) == set(self.nodes)
        assert len({slot for slot, _ in self.nodes.values()}) == len(self.nodes)
        offered = [slot for slot, status in self.provider.cache.slots() if status.available]
        for kind in "xyz":
            assert sum(kind in slot.types for slot in offered) == len(self.free(kind))

    def teardown(self):
        for slot in SLOTS:
            states = [State.FREE, *map(State, self.provider.history(slot))]
            assert all(edge in TRANSITIONS for edge in itertools.pairwise(states))
        self.provider.close()
        shutil.rmtree(self.folder)


TestFleet = Fleet.TestCase
TestFleet.settings = settings(
    max_examples=25, stateful_step_count=30, derandomize=True, deadline=None
)

"""PreloadSpec of events that a real cluster meets only now and then, when Ray is slow to answer."""

import contextlib
from concurrent import futures
from types import SimpleNamespace

import pytest

from ray_slots.model.spec import Stage
from ray_slots.stages.changes import Changes
from ray_slots.stages.instance import Report
from ray_slots.stages.pool import Member, Pool
from ray_slots.stages.upkeep import Upkeep


class Scene:
    """Two old instances and a spare slot. Work in the background ends during the next survey."""

    def __init__(self, starts):
        self.plan = SimpleNamespace(fleet=SimpleNamespace(stages={"t": Stage("serve")}))
        self.pool, self.log = Pool(self, print), []
        self.changes = Changes(self.pool, print)
        self.upkeep = Upkeep(self.pool, self.changes, self, self.log.append, ())
        self._starts, self._free, self._work = starts, ["spare"], []
        self.pool.create = self._create
        self.changes.in_background = lambda *work: self._work.append(work)
        for slot in "ab":
            self._add(slot, "old")

    def _add(self, slot, version):
        report = Report(slot, "t", slot, ("t",), 0, slot, slot, 0, False, version, False)
        self.pool.members[slot] = Member(None, report)

    def _create(self, *_):
        if not self._starts:
            raise RuntimeError("it exited")
        self._add("spare", "new")

    def versions(self, _):
        return dict.fromkeys(["a", "b", "spare"], "new")

    def expects_room(self, *_):
        return False

    def survey(self, *_):
        free, self._free = self._free, []
        if self._work:
            work, *arguments = self._work.pop()
            with contextlib.suppress(RuntimeError):
                work(*arguments)
        return free, []


@pytest.mark.parametrize(("starts", "serving"), [(False, ["a", "b"]), (True, ["b", "spare"])])
def test_a_replacement_that_ends_in_mid_step_costs_no_other_instance(starts, serving):
    scene = Scene(starts)
    for _ in range(2):
        scene.upkeep.step()
    assert scene.log == ["replacing the t on a, from a free slot"]
    assert [each.report.slot for each in scene.pool.of_type("t")] == serving


def test_nobody_sees_an_instance_gone_before_its_replacement_is_under_way():
    scene = Scene(starts=True)
    scene.pool.survey = lambda *_: ([], [])
    withdraw, looks = scene.pool.withdraw, []

    def look():
        return len(scene.pool.of_type("t")), scene.upkeep.under_way("t")

    def withdraw_and_stall(member):
        was_there = withdraw(member)
        looks.append(other.submit(look))
        futures.wait(looks, timeout=0.2)
        return was_there

    scene.pool.withdraw = withdraw_and_stall
    with futures.ThreadPoolExecutor() as other:
        scene.upkeep.step()
    assert [each.result() for each in looks] == [(1, 1)]

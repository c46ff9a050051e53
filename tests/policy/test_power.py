from dataclasses import replace

import pytest

from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Node, SlotStatus, Snapshot
from ray_slots.policy.actions import StopVm, Warn
from ray_slots.policy.power import NOT_OURS, VmState, decide

IDLE = VmState(Snapshot(), is_ours=True, is_settled=True, is_wanted=False)


def with_slot(**status):
    return replace(IDLE, snapshot=Snapshot((SlotStatus("h/0", State.RUNNING, **status),)))


def test_an_idle_vm_is_stopped_when_its_time_is_up():
    assert decide(IDLE, 300, None, 10) == (None, 10)
    assert decide(IDLE, 300, 10, 309) == (None, 10)
    assert decide(IDLE, 300, 10, 310)[0] == StopVm()


@pytest.mark.parametrize(
    "vm",
    [
        with_slot(node=Node("n", "t")),
        with_slot(is_known=False),
        replace(IDLE, is_wanted=True),
        replace(IDLE, is_settled=False),
        replace(IDLE, snapshot=Snapshot(other_nodes=1)),
    ],
)
def test_use_or_doubt_starts_the_idle_time_afresh(vm):
    assert decide(vm, 300, 10, 999) == (None, None)


@pytest.mark.parametrize(
    ("vm", "reason"),
    [
        (replace(IDLE, is_ours=False), NOT_OURS),
        (replace(IDLE, snapshot=Snapshot(foreign_work="GPU 2 is used")), "GPU 2 is used"),
    ],
)
def test_someone_elses_vm_or_work_is_left_on(vm, reason):
    assert decide(vm, 300, 10, 999)[0] == Warn(reason)

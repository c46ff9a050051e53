import pytest

from ray_slots.model.hardware import Gpu, GpuProcess, Hold, Tolerance
from ray_slots.policy import health

GIB = 2**30


def process(name, gib, computes=True):
    return GpuProcess(1, (name,), "ml", gib and int(gib * GIB), computes)


DESKTOP = process("Xorg", 3, False), process("firefox", 1, False)


@pytest.mark.parametrize(
    ("processes", "used_gib", "tolerance", "busy"),
    [
        ((), None, {}, False),
        ((), 0.4, {}, False),
        ((), 3, {}, True),
        ((), 3, {"idle_memory": 4 * GIB}, False),
        ((), 0.4, {"idle_memory": 0}, True),
        (DESKTOP, 4, {}, False),
        ((*DESKTOP, process("gnome-remote-desktop-daemon", 0.3)), 4.3, {}, False),
        ((process("nvidia-cuda-mps-server", 0.03),), 0.03, {}, False),
        ((process("nvidia-cuda-mps-server", 0.03), process("python", 0)), 0.03, {}, True),
        ((*DESKTOP, process("blender", 20, False)), 24, {}, True),
        ((process("Xorg", None, False),), 1, {}, False),
        ((process("Xorg", None, False),), 20, {}, True),
        ((process("ollama", 6),), 6, {}, True),
        ((process("ollama", 6),), 6, {"processes": ("oll*",)}, False),
        ((process("ollama", 6),), 6, {"idle_memory": 9 * GIB}, True),
    ],
)
def test_what_makes_a_gpu_busy(processes, used_gib, tolerance, busy):
    used = used_gib and int(used_gib * GIB)
    gpu = Gpu(0, memory_total=24 * GIB, memory_used=used, processes=processes)
    assert bool(health.occupant(gpu, Tolerance(**tolerance))) is busy


def test_a_fault_that_gets_worse_keeps_its_onset():
    silent, lost = Hold("silent", "hangs", "", 1, "boot"), Hold("lost", "gone", "", 2, "boot")
    assert health.graver(silent, lost) == Hold("lost", "gone", "", 1, "boot")
    assert health.graver(lost, silent) == lost
    assert list(map(health.is_confirmed, (silent, lost))) == [False, True]


def test_only_xids_that_need_an_operator_are_faults():
    def faults(*xids, **tolerance):
        return [xid for xid in xids if health.blames(Gpu(0), xid, None, Tolerance(**tolerance))]

    assert faults(13, 31, 32, 43, 45, 63, 68, 92, 94, 109) == []
    assert faults(48, 62, 64, 74, 79, 95, 119, 120, 999) == [48, 62, 64, 74, 79, 95, 119, 120, 999]
    assert faults(48, 79, xids=(48,)) == [79]
    assert faults(*range(144, 151), 154, *range(162, 166)) == []


@pytest.mark.parametrize(
    ("action", "ecc_errors", "kind", "evicts"),
    [
        (None, 1, "ecc", True),
        (0, 1, None, False),
        (1, 0, "reset", True),
        (2, 0, "reset", True),
        (3, 0, "reset", True),
        (4, 1, "degraded", False),
        (99, 0, "degraded", False),
    ],
)
def test_where_the_driver_states_a_recovery_action_that_decides(action, ecc_errors, kind, evicts):
    gpu = Gpu(0, ecc_errors=ecc_errors, recovery_action=action)
    found, why = health.fault(gpu, 0) or (None, "")
    assert (found, health.is_confirmed(Hold(found, why, "", 0))) == (kind, evicts)
    assert health.blames(gpu, 48, None, Tolerance()) == (action is None)

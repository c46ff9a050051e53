"""What a GPU reading means."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence
from dataclasses import replace

from ray_slots.model.hardware import Gpu, GpuProcess, Hold, Tolerance

MIB = 2**20
# For these, NVIDIA's XID catalogue gives the immediate action IGNORE or RESTART_APP.
_HARMLESS_XIDS = frozenset(
    {8, 11, 13, 14, 25, 31, 32, *range(37, 42), 43, 44, 60, 63, *range(66, 73), 75, 76, 77, 80}
    | {*range(82, 87), 88, 89, 92, 93, 94, *range(96, 109), 121, *range(126, 136), 137, 139, 141}
    | {152, 153, 157, *range(160, 166)}
    | {*range(144, 151)}  # NVLink events. Many are harmless, and the number does not say which.
    | {45, 154}  # These only follow another XID, or a program that was killed.
    | {109}  # The catalogue says to reset, but NVIDIA's device plugin blames the program.
)
# Programs that sit on a GPU all day without working on it.
_RESIDENTS = (
    *("X", "Xorg", "Xwayland", "Xvnc", "gnome-shell", "kwin_*", "plasmashell", "sway", "Hyprland"),
    *("cinnamon", "mutter*", "nautilus", "xdg-desktop-portal*", "snapd-desktop-i*"),
    *("gnome-remote-de*", "chrome-remote-d*", "krdpserver", "xrdp*", "nxnode*", "dcvagent"),
    *("anydesk", "rustdesk", "sunshine", "parsecd", "TeamViewer*"),
    "nvidia-cuda-mps*",  # Its clients are listed apart, and do count.
)
# A node is evicted from 1 on. Of two faults on a GPU, the graver is kept.
_GRAVITY = {"unreadable": 0, "silent": 0, "degraded": 0, "lost": 1, "ecc": 1, "reset": 1, "xid": 2}
# NVML's recovery actions. One that is not known ends no work.
_RECOVERY_ACTIONS = {
    1: ("reset", "a reset"),
    2: ("reset", "a reboot of its host"),
    3: ("reset", "its peer-to-peer traffic to end"),
    4: ("degraded", "a reset once its work has ended"),
    5: ("degraded", "its IMEX domain to be recovered"),
    6: ("reset", "a reset of its bus"),
    7: ("reset", "a reboot of its system"),
}
LASTING_SILENCE_S = 120.0  # After which a silent GPU counts as lost.
FAILURES_TO_QUARANTINE = 4
START_QUARANTINE_S = 600.0


def find_gpu(gpus: Sequence[Gpu], ref: str) -> Gpu | None:
    for gpu in gpus:
        if ref == str(gpu.index):
            return gpu
        for device in (gpu, *gpu.instances):
            if device.uuid and device.uuid.lower() == ref.lower():
                return device
    return None


def unusable(gpus: Sequence[Gpu], ref: str) -> str | None:
    """Why a listed GPU can never serve a slot as the host stands."""
    gpu = find_gpu(gpus, ref)
    if gpu is None:
        present = ", ".join(str(present_gpu.index) for present_gpu in gpus) or "none"
        return f"GPU {ref} is not on this host, whose GPUs are: {present}; correct `gpus`"
    if gpu.instances:
        uuids = ", ".join(str(instance.uuid) for instance in gpu.instances)
        return f"GPU {ref} is split by MIG; list its instances in `gpus` instead: {uuids}"
    if gpu.mig_mode:
        return (
            f"GPU {ref} is in MIG mode and has no instance, so nothing can run on it; create some,"
            f" or run: sudo nvidia-smi -i {gpu.index} -mig 0"
        )
    return None


def fault(gpu: Gpu, accepted_ecc_errors: int) -> tuple[str, str] | None:
    """The kind and the description of a hardware fault, if the reading shows one."""
    if gpu.failure:
        return gpu.failure_kind, f"GPU {gpu.index} {gpu.failure}"
    if action := gpu.recovery_action:
        kind, need = _RECOVERY_ACTIONS.get(action, ("degraded", f"recovery action {action}"))
        return kind, f"the driver says that GPU {gpu.index} needs {need}"
    if action is None and (gpu.ecc_errors or 0) > accepted_ecc_errors:
        return "ecc", f"GPU {gpu.index} has {gpu.ecc_errors} uncorrected ECC errors"
    return None


def is_confirmed(fault: Hold) -> bool:
    return _GRAVITY.get(fault.kind, 0) > 0


def is_unread(fault: Hold) -> bool:
    return fault.kind in ("silent", "unreadable")


def graver(standing: Hold | None, new: Hold) -> Hold:
    """What to keep on record. The trouble began when it began, whatever it has become."""
    if standing is None or standing.boot != new.boot:
        return new
    is_graver = _GRAVITY[new.kind] > _GRAVITY.get(standing.kind, 0)
    is_graver = is_graver or (is_unread(standing) and new.kind == "degraded")
    return replace(new, since=standing.since) if is_graver else standing


def blames(gpu: Gpu, xid: int, instance_id: int | None, tolerance: Tolerance) -> bool:
    """Whether an XID on its card is a fault of this GPU or MIG instance.

    Where the driver states what a GPU needs, that decides, and `fault` reads it.
    """
    if gpu.recovery_action is not None:
        return False
    elsewhere = None not in (instance_id, gpu.instance_id) and instance_id != gpu.instance_id
    return not (elsewhere or xid in _HARMLESS_XIDS or xid in tolerance.xids)


def strangers(gpu: Gpu, tolerance: Tolerance) -> list[GpuProcess]:
    """The processes on a GPU that are not ignored."""
    patterns = (*_RESIDENTS, *tolerance.processes)
    return [
        process
        for process in gpu.processes
        if not any(
            fnmatch.fnmatchcase(name, pattern) for name in process.names for pattern in patterns
        )
    ]


def occupant(gpu: Gpu, tolerance: Tolerance) -> str | None:
    """Who is using a GPU that has no node of ours."""
    others = strangers(gpu, tolerance)
    if working := [process for process in others if process.computes]:
        return f"GPU {gpu.index} is used by {_named(working)} (see `ignore_processes`)"
    drawn = sum(process.memory or 0 for process in others)
    unexplained = (gpu.memory_used or 0) - sum(process.memory or 0 for process in gpu.processes)
    # A browser and an editor take a GiB or two. The driver's own share grows with the GPU.
    may_draw = max(2048 * MIB, (gpu.memory_total or 0) // 10)
    may_hide = max(512 * MIB, (gpu.memory_total or 0) // 50)
    if any(process.memory is None for process in gpu.processes):
        may_hide += may_draw
    in_use = drawn + max(0, unexplained)
    if tolerance.idle_memory is None:
        busy = drawn > may_draw or unexplained > may_hide
    else:
        busy = in_use > tolerance.idle_memory
    if not busy:
        return None
    who = _named(others) if drawn > unexplained else "no visible process"
    return f"GPU {gpu.index} has {in_use // MIB} MiB in use by {who} (see `idle_gpu_memory`)"


def _named(processes: Sequence[GpuProcess]) -> str:
    return ", ".join(
        f"process {process.pid}"
        + (f" ({process.names[0]}, user {process.user})" if process.names else "")
        for process in sorted(processes, key=lambda process: -(process.memory or 0))[:8]
    )


def start_backoff_s(failures: int) -> float:
    return START_QUARANTINE_S if failures >= FAILURES_TO_QUARANTINE else 2.0**failures

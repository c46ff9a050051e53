"""What a GPU reading means."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

from ray_slots.core.model import Gpu, Hold

MIB = 2**20
# These XIDs blame the program that was running, not the GPU.
APPLICATION_XIDS = frozenset({13, 31, 43, 45, 68, 109})
FAILURES_TO_QUARANTINE = 4
START_QUARANTINE_S = 600.0
_LARGER_FLEET = 10
_AT_ONCE_S = 300.0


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
        present = ", ".join(str(each.index) for each in gpus) or "none"
        return f"GPU {ref} is not on this host, whose GPUs are: {present}; correct `gpus`"
    if gpu.instances:
        uuids = ", ".join(str(each.uuid) for each in gpu.instances)
        return f"GPU {ref} is split by MIG; list its instances in `gpus` instead: {uuids}"
    return None


def fault(gpu: Gpu, accepted_ecc_errors: int) -> tuple[str, str] | None:
    """The kind and the description of a hardware fault, if the reading shows one."""
    if gpu.failure:
        return "lost", f"GPU {gpu.index} {gpu.failure}"
    if (gpu.ecc_errors or 0) > accepted_ecc_errors:
        return "ecc", f"GPU {gpu.index} has {gpu.ecc_errors} uncorrected ECC errors"
    return None


def occupant(gpu: Gpu) -> str | None:
    """Who is using a GPU that has no node of ours."""
    if gpu.users:
        return f"GPU {gpu.index} is used by {', '.join(gpu.users)}"
    if gpu.memory_used is None or gpu.display_memory is None:
        return None
    unexplained = gpu.memory_used - gpu.display_memory
    # An idle GPU shows some memory in use, and the driver's share grows with its size.
    if unexplained > max(512 * MIB, (gpu.memory_total or 0) // 50):
        return f"GPU {gpu.index} has {unexplained // MIB} MiB in use by no visible process"
    return None


def start_backoff_s(failures: int) -> float:
    return START_QUARANTINE_S if failures >= FAILURES_TO_QUARANTINE else 2.0**failures


def mass_faults(faults: Mapping[str, Hold], fleet_size: int) -> set[str]:
    """The faulty slots whose nodes must be left running.

    When over a fifth of a larger fleet turns unhealthy together, the cause is more likely to be
    the driver or the check than the GPUs, and evicting would do the greater harm.
    """
    if fleet_size < _LARGER_FLEET:
        return set()
    onsets = [hold.since for hold in faults.values()]
    return {
        name
        for name, hold in faults.items()
        if 5 * sum(abs(onset - hold.since) <= _AT_ONCE_S for onset in onsets) > fleet_size
    }


def mass_fault_notice(faulty: int, total: int) -> str:
    return (
        f"{faulty} of {total} slots turned unhealthy at once, so their nodes are not being evicted."
        " Suspect the driver; `ray-slots drain` ends a node by hand."
    )


def accelerator_type(name: str | None) -> str | None:
    """Ray's name for a GPU model: `NVIDIA A100-SXM4-80GB` is `A100`, `Tesla T4` is `T4`."""
    words: list[str] = []
    for word in (name or "").split()[1:]:
        match = re.match(r"[A-Z0-9]+", word)
        if match and any(character.isdigit() for character in match[0]):
            return "-".join([*words, match[0]])
        if not (word.isalpha() and word.isupper()):
            break
        words.append(word)
    first = re.match(r"\w+\s+([A-Z0-9]+)", name or "")
    return first[1] if first else None

"""Which GPUs a host offers: what `gpus: all` means, and what `init` shares out."""

from __future__ import annotations

from ray_slots.model.hardware import Facts, Gpu


def offered(facts: Facts) -> list[Gpu]:
    """Each GPU that the host lets its user see, or its instances where MIG splits it."""
    devices = [part for gpu in facts.gpus for part in _usable_parts(gpu)]
    if facts.visible_devices is None:
        return devices
    visible: list[Gpu] = []
    for entry in facts.visible_devices.split(","):
        named = _named(facts, entry.strip())
        if len(named) != 1:
            break  # CUDA too stops at the first entry that it cannot use.
        visible += _usable_parts(named[0])
    return [device for device in devices if device in visible]


def reference(gpu: Gpu) -> str:
    """How `gpus` names it."""
    return str(gpu.uuid if gpu.mig else gpu.index)


def _usable_parts(gpu: Gpu) -> tuple[Gpu, ...]:
    return gpu.instances or (() if gpu.mig_mode else (gpu,))


def _named(facts: Facts, entry: str) -> list[Gpu]:
    """An entry is an index, or the beginning of a UUID."""
    if entry.isdecimal():
        return [gpu for gpu in facts.gpus if gpu.index == int(entry)]
    devices = [device for gpu in facts.gpus for device in (gpu, *gpu.instances)]
    return [device for device in devices if entry and (device.uuid or "").startswith(entry)]


def problem(facts: Facts) -> str | None:
    """Why a host's CUDA_VISIBLE_DEVICES leaves nothing to go by."""
    if facts.visible_devices is None or not facts.gpus:
        return None
    setting = f"CUDA_VISIBLE_DEVICES is {facts.visible_devices!r} on this host"
    if not offered(facts):
        return f"{setting}, which leaves no GPU; unset it, or list the GPUs in `gpus`"
    entries = [entry.strip() for entry in facts.visible_devices.split(",")]
    some_by_index = any(map(str.isdecimal, entries)) and len(entries) < len(facts.gpus)
    mixed = len({gpu.name for gpu in facts.gpus if gpu.name}) > 1
    if some_by_index and mixed and facts.device_order != "PCI_BUS_ID":
        return (
            f"{setting}, and CUDA numbers its different models by speed, unlike `nvidia-smi`;"
            " set CUDA_DEVICE_ORDER=PCI_BUS_ID there, or list the GPUs in `gpus`"
        )
    return None

"""Whether a container has what its slots need."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ray_slots.model.containers import Container
from ray_slots.model.nodes import LEAST_OBJECT_STORE, OBJECT_STORE_ON_DISK, Slot


def within_shm(slot: Slot, shm: int, host_shm: int, nodes: int) -> Slot:
    """Object stores are shares of the host's /dev/shm. `run_options` may give a smaller one."""
    room = shm // nodes
    if shm >= host_shm or slot.store_on_disk:
        return slot
    if room < LEAST_OBJECT_STORE:
        size = min(slot.object_store_memory or OBJECT_STORE_ON_DISK, OBJECT_STORE_ON_DISK)
        return replace(slot, object_store_memory=size, store_on_disk=True)
    return replace(slot, object_store_memory=min(slot.object_store_memory or room, room))


class GpuSupport(NamedTuple):
    """The ways in which a host's engine can give GPUs to a container."""

    runtime: bool
    cdi: bool
    hook: bool  # What `--gpus` needs.


def gpu_options(offers: GpuSupport, has_gpus_flag: bool) -> list[str]:
    if offers.runtime and has_gpus_flag:
        return ["--runtime=nvidia"]
    if offers.runtime:
        return ["--runtime=nvidia", "--env=NVIDIA_VISIBLE_DEVICES=all"]
    if has_gpus_flag:
        return []
    if offers.cdi:
        return ["--device=nvidia.com/gpu=all"]
    return ["--gpus=all"] if offers.hook else []


def lacks_gpus(container: Container, refs: Sequence[str], driver_error: str) -> str:
    """Of a new container."""
    lack = f"a container of {container.image} cannot see GPU {', '.join(refs)}"
    if not driver_error:
        return f"{lack}; let `run_options` give it every GPU that has a slot"
    remedy = "run: sudo nvidia-ctk runtime configure; restart Docker"
    if not container.finds_runtime:
        option = "--device nvidia.com/gpu=all" if container.engine == "podman" else "--gpus all"
        remedy = f"add `{option}` to `run_options`"
    elif container.engine == "podman":
        remedy = "run: sudo nvidia-ctk cdi generate --output=/etc/cdi/nvidia.yaml"
    return (
        f"{lack}, as it has no NVIDIA runtime (the driver {driver_error}); install the NVIDIA"
        f" Container Toolkit on the host, and {remedy}"
    )

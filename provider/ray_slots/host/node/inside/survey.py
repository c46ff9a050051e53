"""What a container has been given: its GPUs, which may have other indices, and its /dev/shm."""

from __future__ import annotations

import contextlib
import json
import os
import sys
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ray_slots.host.devices import limits
from ray_slots.host.devices.nvml import NoAnswer, Nvml
from ray_slots.model.hardware import Gpu
from ray_slots.policy import containers, health
from ray_slots.protocol.codec import encode
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.protocol.questions import Inside
from ray_slots.system.errors import HostError

_CONTROL_DEVICE = "/dev/nvidiactl"


class LacksGpus(HostError):
    pass


def is_denied_gpus() -> bool:
    """As after systemd has made the container's device rules anew. This opens no GPU."""
    try:
        os.close(os.open(_CONTROL_DEVICE, os.O_RDONLY))
    except OSError as error:
        return isinstance(error, PermissionError)
    return False


def _readings(env: Mapping[str, str], likely: int = 0) -> Iterator[Gpu]:
    with contextlib.closing(Nvml(env, patient=True)) as nvml:
        for index in sorted(range(nvml.count()), key=lambda index: index != likely):
            yield nvml.read(index)


def _as_seen_here(gpu: Gpu, spec: NodeSpec) -> Gpu:
    assert spec.launch.order
    why = ""
    try:
        for reading in _readings(spec.settings.env, gpu.index):
            if found := health.find_gpu([reading], str(gpu.uuid)):
                return replace(gpu, index=found.index)
    except NoAnswer as error:
        why = str(error)
    raise LacksGpus(containers.lacks_gpus(spec.launch.order.container, [str(gpu.index)], why))


def fitted(spec: NodeSpec, host_shm: int) -> NodeSpec:
    """The node as it has to be in this container."""
    slot = containers.within_shm(spec.launch.slot, limits.shared_memory(), host_shm, spec.nodes)
    gpus = tuple(_as_seen_here(gpu, spec) for gpu in spec.gpus)
    return replace(spec, launch=replace(spec.launch, slot=slot), gpus=gpus)


def main() -> None:
    reads_gpus, env = json.load(sys.stdin)
    gpus, why = [], ""
    try:
        gpus = list(_readings(env)) if reads_gpus else []
    except NoAnswer as error:
        why = str(error)
    uuids = tuple(device.uuid for gpu in gpus for device in (gpu, *gpu.instances) if device.uuid)
    print(f"ray-slots-survey:{json.dumps(encode(Inside(uuids, why, limits.shared_memory())))}")

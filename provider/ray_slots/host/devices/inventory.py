"""The latest reading of each GPU. A GPU that hangs is retried apart from the others."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection
from dataclasses import replace

from ray_slots.host.devices.nvml import NoAnswer, OpenNvml
from ray_slots.model.hardware import Gpu
from ray_slots.system.runtime import Runtime

_RETRY_S = 5.0
_NO_LIBRARY = "Shared Library Not Found"


class Inventory:
    def __init__(
        self, open_nvml: OpenNvml, runtime: Runtime, on_change: Callable[[], None]
    ) -> None:
        self.error: str | None = None
        self.driver_absent = False
        self._left_alone: Collection[int] = ()
        self._open_nvml = open_nvml
        self._runtime = runtime
        self._on_change = on_change
        self._nvml = open_nvml(False)
        self._readings: dict[int, Gpu] = {}
        self._retrying: set[int] = set()
        self._closed = runtime.event()

    @property
    def gpus(self) -> tuple[Gpu, ...]:
        return tuple(gpu for _, gpu in sorted(self._readings.copy().items()))

    def poll(self, left_alone: Collection[int]) -> None:
        """The routine reading. A GPU can be reset only while no process has it open."""
        self._left_alone = left_alone
        self._nvml.let_go(left_alone)
        for index in left_alone:
            self._readings[index] = _without_use(self._readings[index])
        self.refresh(self._present().difference(left_alone))

    def _present(self) -> set[int]:
        try:
            count = self._nvml.count()
        except NoAnswer as error:
            self.driver_absent = _NO_LIBRARY in str(error)
            self.error = (
                f"the NVIDIA driver {error}; install or repair it. On a machine without GPUs, give"
                " slots a `count` in place of `gpus`, or set `check_gpus: false` for logical ones"
            )
            return set()
        self.error, self.driver_absent = None, False
        return {*range(count), *self._readings}

    def refresh(self, only: Collection[int] | None = None, topology: bool = False) -> None:
        for index in sorted(set(self._present() if only is None else only) - self._retrying):
            if self._store(self._nvml.read(index, topology)).failure:
                self._retrying.add(index)
                self._runtime.spawn("reading a GPU again", self._retry, index)

    def _store(self, gpu: Gpu) -> Gpu:
        if gpu.failure and (known := self._readings.get(gpu.index)):
            # A lost GPU no longer gives its name, but its slots and locks go by that name.
            instances = tuple(
                replace(instance, failure=gpu.failure, failure_kind=gpu.failure_kind)
                for instance in known.instances
            )
            gpu = replace(gpu, uuid=known.uuid, name=known.name, instances=instances)
        self._readings[gpu.index] = gpu
        return gpu

    def _retry(self, index: int) -> None:
        pause = 1.0
        while not self._closed.wait(pause) and index not in self._left_alone:
            with contextlib.closing(self._open_nvml(True)) as nvml:
                if not self._store(nvml.read(index)).failure:
                    break
            pause = min(2 * pause, 6 * _RETRY_S)
        self._retrying.discard(index)
        self._on_change()

    def close(self) -> None:
        self._closed.set()
        self._nvml.close()


def _without_use(gpu: Gpu) -> Gpu:
    instances = tuple(map(_without_use, gpu.instances))
    return replace(gpu, instances=instances, processes=(), memory_used=None, utilisation=None)

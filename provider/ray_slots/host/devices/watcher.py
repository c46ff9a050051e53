"""A running node's health watcher. It quarantines; the head decides whether to evict."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from ray_slots.host.devices.nvml import NoAnswer, Nvml, OpenNvml, Xid
from ray_slots.host.state.holds import Holds, found_fault
from ray_slots.model.hardware import Gpu
from ray_slots.model.spec import HostSettings
from ray_slots.policy import health
from ray_slots.system import log
from ray_slots.system.runtime import Runtime, Task

_INTERVAL_S = 5.0  # Between readings. An XID ends the wait at once.
_MEMORY_RETURN_S = 15.0


class HealthWatcher:
    def __init__(
        self, settings: HostSettings, gpus: Sequence[Gpu], open_nvml: OpenNvml, runtime: Runtime
    ) -> None:
        self._gpus = gpus
        self._open_nvml = open_nvml
        self._runtime = runtime
        self._tolerance = settings.tolerance
        self._holds = Holds(settings.state_dir)
        self._nvml = open_nvml(True)
        self._sampler = open_nvml(False)  # The first one spends its time waiting for an XID.
        self._silent_since: dict[str, float] = {}
        self._round_began = 0.0
        self._stopped = runtime.event()
        self._thread: Task | None = None
        self._nvml.prepare()

    def start(self) -> None:
        self._thread = self._runtime.spawn("the health check", self._watch)

    def utilisation(self) -> float | None:
        """The mean over the node's GPUs, if each can be read."""
        rates = [self._sampler.read(gpu.index).utilisation for gpu in self._gpus]
        known = [rate for rate in rates if rate is not None]
        return sum(known) / len(known) if len(known) == len(rates) else None

    def memory(self) -> tuple[int, int]:
        """What is used, and all that there is, on those of the node's GPUs that say."""
        readings = [self._sampler.read(gpu.index) for gpu in self._gpus]
        own = [health.find_gpu(readings, str(gpu.uuid)) for gpu in self._gpus]
        known = [gpu for gpu in own if gpu and gpu.memory_total]
        used = sum(gpu.memory_used or 0 for gpu in known)
        return used, sum(gpu.memory_total or 0 for gpu in known)

    def users(self, position: int) -> set[int] | None:
        """The processes that work on one of the node's GPUs. None if it cannot be read."""
        gpu = self._gpus[position]
        reading = health.find_gpu([self._sampler.read(gpu.index)], str(gpu.uuid))
        if reading is None or reading.failure:
            return None
        strangers = health.strangers(reading, self._tolerance)
        return {process.pid for process in strangers if process.computes}

    def _watch(self) -> None:
        while not self._stopped.is_set():
            try:
                self._round_began = self._runtime.now()
                xid = self._await_xid()
                for gpu in self._gpus:
                    self._judge(gpu, xid if xid and xid.gpu_index == gpu.index else None)
            except Exception:
                self._runtime.on_crash("the health check")
                self._stopped.wait(_INTERVAL_S)

    def _await_xid(self) -> Xid | None:
        indices = sorted({gpu.index for gpu in self._gpus})
        with contextlib.suppress(NoAnswer):  # The reading that follows will say what is wrong.
            if not self._silent_since:  # Otherwise this too would hang.
                return self._nvml.await_xid(indices, _INTERVAL_S)
        self._stopped.wait(_INTERVAL_S)
        return None

    def _judge(self, gpu: Gpu, xid: Xid | None) -> None:
        key, found = str(gpu.uuid), None
        if xid and health.blames(gpu, xid.number, xid.instance_id, self._tolerance):
            found = "xid", f"GPU {gpu.index} reported XID {xid.number}"
        elif xid:
            log.note(f"GPU {gpu.index} reported XID {xid.number}, which is not held against {key}")
        card = self._nvml.read(gpu.index)
        reading = health.find_gpu([card], key) or card  # Its MIG instance, unless the card is lost.
        found = found or health.fault(reading, self._holds.read(key).accepted_ecc_errors)
        standing = self._holds.read(key).quarantine
        # Whoever has read the GPU in the meantime has lifted the hold, and so ended the silence.
        if not (standing and found and found[0] == "silent"):
            self._silent_since.pop(key, None)
        if self._stopped.is_set():
            return
        if found:
            self._quarantine(gpu, *found)
        elif standing and not health.is_confirmed(standing):
            self._holds.lift(key, standing)

    def _quarantine(self, gpu: Gpu, kind: str, why: str) -> None:
        key, now = str(gpu.uuid), self._runtime.now()
        if kind == "silent":
            self._nvml.let_go([gpu.index])  # The fault may be this reader's own.
            if now - self._silent_since.get(key, now) >= health.LASTING_SILENCE_S:
                kind, why = "lost", f"{why}, again and again for {health.LASTING_SILENCE_S:g} s"
            self._silent_since.setdefault(key, self._round_began)
        log.note(why)
        self._holds.quarantine(key, found_fault(kind, why, self._runtime))

    def stop(self) -> None:
        self._stopped.set()
        self._nvml.close()
        self._sampler.close()
        if self._thread:
            self._thread.join(1)

    def await_memory(self) -> bool:
        """Whether it was seen to come back. The driver frees memory some time after a process
        ends. If it never does, the slot shows as busy for as long as that lasts."""
        if not self._stopped.is_set():
            return self._await_memory(self._sampler)
        with contextlib.closing(self._open_nvml(False)) as nvml:
            return self._await_memory(nvml)

    def _await_memory(self, nvml: Nvml) -> bool:
        deadline, is_back = self._runtime.now() + _MEMORY_RETURN_S, True
        for gpu in self._gpus:
            while (now := health.find_gpu([nvml.read(gpu.index)], str(gpu.uuid))) and (
                self._lingers(now) and self._runtime.now() < deadline
            ):
                self._runtime.sleep(0.05)
            is_back &= bool(now and now.memory_used is not None and not self._lingers(now))
        return is_back

    def _lingers(self, gpu: Gpu) -> bool:
        """Whether memory is in use that no process accounts for."""
        nobodys = not any(stranger.computes for stranger in health.strangers(gpu, self._tolerance))
        return nobodys and health.occupant(gpu, self._tolerance) is not None

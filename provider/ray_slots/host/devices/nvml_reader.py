"""The only process that loads NVML, because NVML can hang or crash on a broken GPU.

Each node has one, so it imports little: a reading is a `Gpu`'s fields in a plain dict.
"""

from __future__ import annotations

import contextlib
import importlib
import json
import os
import pwd
import select
import sys
import time
from collections.abc import Iterator
from typing import Any

from ray_slots.system.runtime import REAL

_WHOLE_GPU = 0xFFFFFFFF  # In an event, in place of a MIG instance's id.
_MOST_NVLINKS = 18
# By number, as an older binding lacks their names.
_NO_ATTACH = 2  # Without it NVML opens every GPU, and none can be reset.
_RECOVERY_ACTION = 230


class _Lost(Exception):
    pass


def _binding() -> Any:
    try:
        return importlib.import_module("ray_slots._pynvml")  # Sent along by the link.
    except ImportError:
        return importlib.import_module("pynvml")


class Reader:
    def __init__(self) -> None:
        self._nvml = _binding()
        self._nvml.nvmlInitWithFlags(_NO_ATTACH)
        self._events: Any = None

    def _get(self, function: str, *arguments: Any) -> Any:
        """The answer, or None where this driver or this GPU cannot give one."""
        nvml = self._nvml
        try:
            return getattr(nvml, f"nvmlDevice{function}")(*arguments)
        except (AttributeError, nvml.NVMLLibraryMismatchError):  # The driver lacks the function.
            return None
        except nvml.NVMLError as error:
            if error.value in (nvml.NVML_ERROR_GPU_IS_LOST, nvml.NVML_ERROR_RESET_REQUIRED):
                raise _Lost(f"is lost ({self._describe(error)})") from None
            return None

    def _describe(self, error: Any) -> str:
        with contextlib.suppress(self._nvml.NVMLError):  # The number will have to do.
            return str(error)
        return f"NVML error {error.value}"

    def count(self) -> int:
        return int(self._nvml.nvmlDeviceGetCount())

    def read(self, index: int, topology: bool) -> dict[str, Any]:
        gpu: dict[str, Any] = {"index": index, "read_at": time.monotonic()}
        try:
            handle = self._get("GetHandleByIndex", index)
            if handle is None:
                return dict(gpu, failure="cannot be opened by the driver", failure_kind="silent")
            ecc = self._get(
                "GetTotalEccErrors",
                handle,
                self._nvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED,
                self._nvml.NVML_VOLATILE_ECC,
            )
            gpu.update(recovery_action=self._recovery_action(handle), cpus=self._near_cpus(handle))
            if topology:
                gpu.update(self._links(handle))
            split = bool((self._get("GetMigMode", handle) or [0])[0])
            instances = (
                [{**gpu, **instance} for instance in self._instances(handle)] if split else []
            )
            gpu["ecc_errors"] = ecc  # The card's count does not say which instance had them.
            return dict(gpu, mig_mode=split, instances=instances, **self._use(handle))
        except _Lost as lost:
            return dict(gpu, failure=str(lost))

    def _recovery_action(self, handle: Any) -> int | None:
        fields = self._get("GetFieldValues", handle, [_RECOVERY_ACTION])
        return int(fields[0].value.uiVal) if fields and not fields[0].nvmlReturn else None

    def _instances(self, handle: Any) -> Iterator[dict[str, Any]]:
        for index in range(self._get("GetMaxMigDeviceCount", handle) or 0):
            if instance := self._get("GetMigDeviceHandleByIndex", handle, index):
                instance_id = self._get("GetGpuInstanceId", instance)
                yield dict(self._use(instance), mig=True, instance_id=instance_id)

    def _use(self, handle: Any) -> dict[str, Any]:
        # The second version leaves out what the driver reserves for itself.
        memory = self._get("GetMemoryInfo", handle, self._nvml.nvmlMemory_v2)
        memory = memory or self._get("GetMemoryInfo", handle)
        rates = self._get("GetUtilizationRates", handle)
        processes = {
            process.pid: dict(
                _who(process.pid), memory=process.usedGpuMemory, computes=kind != "Graphics"
            )
            for kind in ("Graphics", "Compute", "MPSCompute")  # One that does both computes.
            for process in self._get(f"Get{kind}RunningProcesses", handle) or ()
        }
        return {
            "uuid": self._get("GetUUID", handle),
            "name": self._get("GetName", handle),
            "memory_used": memory.used if memory else None,
            "memory_total": memory.total if memory else None,
            "utilisation": rates.gpu if rates else None,
            "processes": list(processes.values()),
        }

    def _near_cpus(self, handle: Any) -> tuple[int, ...]:
        words = self._get("GetCpuAffinity", handle, ((os.cpu_count() or 1) + 63) // 64) or ()
        return tuple(
            64 * place + bit
            for place, word in enumerate(words)
            for bit in range(64)
            if word >> bit & 1
        )

    def _links(self, handle: Any) -> dict[str, Any]:
        own = self._get("GetPciInfo", handle)
        peers = [
            self._get("GetNvLinkRemotePciInfo", handle, link)
            for link in range(_MOST_NVLINKS)
            if self._get("GetNvLinkState", handle, link)
        ]
        links = tuple(peer.busId for peer in peers if peer)
        return {"bus": own.busId if own else None, "nvlinks": links}

    def xid(self, indices: list[int], wait_ms: int) -> list[int | None] | None:
        """Wait for one XID on these GPUs: its GPU's index, its number, and its MIG instance."""
        nvml = self._nvml
        started = time.monotonic()
        try:
            if self._events is None:
                self._events = nvml.nvmlEventSetCreate()
                for index in indices:
                    handle = self._get("GetHandleByIndex", index)
                    mask = nvml.nvmlEventTypeXidCriticalError
                    self._get("RegisterEvents", handle, mask, self._events)
            event = nvml.nvmlEventSetWait(self._events, wait_ms)
            index = self._get("GetIndex", event.device)
            instance = None if event.gpuInstanceId == _WHOLE_GPU else event.gpuInstanceId
            return [indices[0] if index is None else index, event.eventData, instance]
        except (nvml.NVMLError, nvml.NVMLLibraryMismatchError, _Lost):
            time.sleep(max(0, started + wait_ms / 1000 - time.monotonic()))
            return None


def _who(pid: int) -> dict[str, Any]:
    try:
        with open(f"/proc/{pid}/comm", errors="replace") as file:
            short_name = file.read().strip()  # Cut at 15 characters.
        with open(f"/proc/{pid}/cmdline", errors="replace") as file:
            program = file.read(4096).partition("\0")[0].partition(" -")[0]
        user = str(uid := os.stat(f"/proc/{pid}").st_uid)
    except OSError:  # In a container NVML gives the outer PIDs.
        return {"pid": pid}
    with contextlib.suppress(KeyError):  # A user without a name.
        user = pwd.getpwuid(uid).pw_name
    names = dict.fromkeys(filter(None, [os.path.basename(program), short_name, program]))
    return {"pid": pid, "names": list(names), "user": user}


def _end_with_parent() -> None:
    watcher = select.poll()
    watcher.register(0, select.POLLHUP)
    watcher.poll()
    os._exit(0)  # Even while the main thread hangs inside the driver.


def main() -> None:
    REAL.spawn("watching the parent", _end_with_parent)
    with contextlib.suppress(ImportError):  # Reported to the first call.
        _binding()
    reader = None
    for line in sys.stdin:
        method, arguments = json.loads(line)
        try:
            reader = reader or Reader()
            reply = {"value": getattr(reader, method)(*arguments)}
        except Exception as error:
            reply = {"error": str(error)}
        print(json.dumps(reply), flush=True)

"""One VM: what it was last seen to be, starting it and stopping it."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Any

from ray_slots.cloud.compute import Compute, UnknownVm
from ray_slots.errors import SlotsError, TransientError
from ray_slots.model.spec import Cloud, Login, Vm
from ray_slots.protocol.codec import digest

logger = logging.getLogger(__name__)
LABEL = "ray-slots-started"
BOOT_S = 600.0
_POLL_S = 1.0
_RISING = ("PENDING", "PROVISIONING", "STAGING")
_FALLING = ("PENDING_STOP", "STOPPING", "DEPROVISIONING", "SUSPENDING")
_STOPPED = ("TERMINATED", "STOPPED")


def _stamp(instance: dict[str, Any]) -> str:
    """Names the VM's present run. Kept in a label, it outlives any head and lapses by itself."""
    return digest(instance.get("lastStopTimestamp"))


def _gpu_model(instance: dict[str, Any]) -> str | None:
    """Much as the driver would name it: `nvidia-tesla-t4` is an `NVIDIA T4`."""
    for accelerator in instance.get("guestAccelerators", ()):
        words = accelerator["acceleratorType"].rpartition("/")[2].upper().split("-")
        return " ".join(word for word in words if word != "TESLA")
    return None


class VirtualMachine:
    def __init__(self, name: Vm, cloud: Cloud) -> None:
        self.name = name
        self.is_off = False
        self.is_ours = False
        self.external_ip: str | None = None
        self.gpu_model: str | None = None
        self.spot_notice_s = 0.0
        self.abandoned = threading.Event()  # Set when its user is exiting. It ends every wait.
        self.use(cloud)

    def use(self, cloud: Cloud) -> None:
        self._cloud, self._api = cloud, Compute(self.name, cloud)

    def _read(self) -> dict[str, Any]:
        instance = self._api.get()
        self.is_off = instance["status"] in (*_RISING, *_FALLING, *_STOPPED)
        self.is_ours = instance.get("labels", {}).get(LABEL) == _stamp(instance)
        self.gpu_model = _gpu_model(instance)
        notice = instance.get("scheduling", {}).get("preemptionNoticeDuration", {})
        self.spot_notice_s = float(notice.get("seconds", 0))
        return instance

    def _settled(self) -> dict[str, Any]:
        deadline = time.monotonic() + BOOT_S
        while (instance := self._read())["status"] in (*_RISING, *_FALLING):
            if time.monotonic() > deadline or self.abandoned.wait(_POLL_S):
                raise SlotsError(f"{self.name} is still {instance['status']} after {BOOT_S:.0f} s")
        return instance

    def _require_address(self, instance: dict[str, Any], login: Login) -> None:
        """A stopped VM has no external address, but shows whether it will get one."""
        has_other = self._cloud.use_internal_ips or login.address
        if not (has_other or instance["networkInterfaces"][0].get("accessConfigs")):
            raise SlotsError(f"{self.name} has no external address; set `use_internal_ips: true`")

    def address(self, login: Login) -> str:
        """Read afresh for every connection: a VM's addresses can change with each start."""
        instance = self._read()
        if self.is_off:
            raise TransientError(f"the VM is {instance['status'].lower()}; it starts when needed")
        if instance["status"] != "RUNNING":
            raise SlotsError(f"{self.name} is {instance['status']}; stop it or resume it by hand")
        self._require_address(instance, login)
        interface = instance["networkInterfaces"][0]
        self.external_ip = (interface.get("accessConfigs") or [{}])[0].get("natIP")
        address = interface["networkIP"] if self._cloud.use_internal_ips else self.external_ip
        return address or ""

    def start(self, login: Login, await_host: Callable[[], None]) -> None:
        """If it was stopped and `await_host` fails, it is stopped again."""
        instance = self._settled()
        self._require_address(instance, login)
        if instance["status"] not in _STOPPED:
            return await_host()
        logger.info("Starting %s.", self.name)
        self._api.set_label(LABEL, _stamp(instance))  # First, in case we die in between.
        try:
            self._api.start()
            await_host()
        except SlotsError:
            if not self.abandoned.is_set():  # Otherwise the label tells our successor.
                self._undo_start()
            raise

    def _undo_start(self) -> None:
        """Leave neither a VM that nobody can use, nor a claim on someone else's later start."""
        try:
            if self._read()["status"] in _STOPPED:
                self._api.set_label(LABEL, None)
            else:
                self.stop()
        except SlotsError as error:
            logger.warning("%s may be left on after its failed start: %s", self.name, error)

    def is_running(self) -> bool:
        """Once any start or stop that is under way has ended."""
        try:
            return bool(self._settled()["status"] == "RUNNING")
        except UnknownVm as error:
            logger.warning("There is nothing to stop: %s", error.message)
            return False

    def stop(self) -> None:
        self._api.stop(self._read())
        self.is_off = True

"""Starting and stopping a host's VM, in step with the link to it."""

from __future__ import annotations

import contextlib
import logging

from ray_slots.cloud.vm import BOOT_S, VirtualMachine
from ray_slots.errors import SlotsError, TransientError
from ray_slots.fleet.cache import FleetCache
from ray_slots.fleet.connection import Connection
from ray_slots.policy import power as policy
from ray_slots.protocol import calls

logger = logging.getLogger(__name__)
REST_S = 120.0
_POLL_S = 1.0
_REFUSED_S = 90.0  # A VM that has just booted may refuse a key until its agent has installed it.


class HostPower:
    def __init__(self, vm: VirtualMachine, connection: Connection, cache: FleetCache) -> None:
        self.vm = vm
        self._connection = connection
        self._cache = cache
        self._runtime = connection.runtime
        self._host = connection.host.name
        self._lock = self._runtime.lock()
        self._failure: tuple[SlotsError | None, float] = (None, 0)

    def observe(self) -> policy.VmState:
        is_settled = self._connection.up and not self._lock.locked()
        snapshot, is_wanted = self._cache.snapshot(self._host), self._cache.wanted(self._host)
        return policy.VmState(snapshot, self.vm.is_ours, is_settled, is_wanted)

    def ensure_on(self) -> None:
        """Start the VM once, however many callers want it, and wait for its host to answer."""
        with self._lock:
            error, until = self._failure
            if error and self._runtime.now() < until:
                raise error
            try:
                if not self._connection.up:
                    assert self._connection.host.login
                    self.vm.start(self._connection.host.login, self._await_link)
            except SlotsError as failure:
                self._failure = failure, self._runtime.now() + REST_S
                self._cache.rest(self._host, failure.message, REST_S)
                self._connection.nudge()  # So that it sees whether the VM is off again.
                raise

    def _await_link(self) -> None:
        connection, deadline = self._connection, self._runtime.now() + BOOT_S
        while not connection.up:
            error = connection.error
            if error and not isinstance(error, TransientError):
                deadline = min(deadline, self._runtime.now() + _REFUSED_S)
            connection.nudge()
            if self._cache.wait(lambda: connection.up, _POLL_S):
                return
            if self._runtime.now() > deadline or self.vm.abandoned.is_set():
                raise SlotsError(f"{self.vm.name} is on, but its host does not answer: {error}")

    def stop_if_ours(self) -> str | None:
        """Stop the VM, or say why it is left on."""
        with self._lock:
            if not self.vm.is_running():
                return None
            if not self.vm.is_ours:
                return policy.NOT_OURS
            self._await_link()
            link = self._connection.link()
            try:
                snapshot = link.call(calls.Fence(raised=True))
                if policy.is_in_use(snapshot, self._cache.wanted(self._host)):
                    return "a slot is in use"
                if reason := policy.reason_to_stay_on(snapshot, self.vm.is_ours):
                    return reason
                logger.info("Stopping %s: host %s is idle.", self.vm.name, self._host)
                self.vm.stop()
                self._connection.drop_link("the VM is stopped; it starts when needed")
            finally:
                with contextlib.suppress(SlotsError):  # The fence falls with the link.
                    link.call(calls.Fence(raised=False))
        return None

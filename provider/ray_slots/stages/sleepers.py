"""One slot's sleeping services: putting them to sleep, and ending them when memory is needed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Collection
from dataclasses import dataclass

from ray_slots.model.instances import Sleeper, Wish
from ray_slots.policy import sleeping
from ray_slots.protocol import control
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.stages.service import Service
from ray_slots.system import log
from ray_slots.system.errors import HostError
from ray_slots.system.runtime import REAL

_LOOK_S = 0.1  # At the host's memory, while weights are being moved there.


@dataclass(eq=False)
class Asleep:
    wish: Wish
    service: Service
    released: int = 0  # Of the GPUs' memory.
    is_ending: bool = False


def await_gpu_memory(spec: NodeSpec) -> bool:
    """Whether that of a service which has ended was seen to come back."""
    if not spec.gpus:
        return not spec.has_unread_gpus
    with log.failure("wait for the GPUs' memory", OSError, HostError):
        return control.ask(spec.scope, control.AwaitMemory(), 30).is_back
    return False


class Sleepers:
    def __init__(self, spec: NodeSpec, on_change: Callable[[], None]) -> None:
        self.allowed: Collection[str] = ()  # By id. `tend` ends the others.
        self._spec = spec
        self._on_change = on_change
        self._asleep: list[Asleep] = []  # The least recently used first, each until it has ended.
        self._choosing = threading.Lock()  # Between waking one and ending it.
        self._ending = threading.Lock()

    def listed(self) -> tuple[Sleeper, ...]:
        wishes = (asleep.wish for asleep in self._asleep.copy())
        return tuple(Sleeper(wish.id, wish.name, wish.version) for wish in wishes)

    def ports(self) -> set[int]:
        return {asleep.service.port for asleep in self._asleep.copy()}

    def take(self, wish: Wish) -> Asleep | None:
        """The one that can serve it, which is then the caller's."""
        with self._choosing:
            for asleep in self._asleep:
                is_alike = (asleep.wish.name, asleep.wish.version) == (wish.name, wish.version)
                if is_alike and not asleep.is_ending:
                    self._asleep.remove(asleep)
                    return asleep
        return None

    def put_to_sleep(self, wish: Wish, service: Service) -> bool:
        """If this fails, the service is still the caller's to stop."""
        before = self._memory()
        failures: list[str | None] = []
        is_over = threading.Event()

        def call() -> None:
            try:
                failures.append(service.sleep())
            finally:
                is_over.set()

        REAL.spawn("putting a service to sleep", call)
        while not is_over.wait(_LOOK_S):
            if not self._relieve_host():
                service.log("it is ended, as the host has no memory for it to sleep in")
                service.kill()
                is_over.wait()
                return False
        if failures != [None]:
            service.log(f"it is ended, as it has not gone to sleep: {''.join(map(str, failures))}")
            return False
        service.log("it is asleep")
        released = max(0, before.gpus_used - self._memory().gpus_used)
        self._asleep.append(Asleep(wish, service, released))
        return True

    def tend(self) -> None:
        for asleep in self._asleep.copy():
            if failure := asleep.service.exited():
                self._end(asleep, failure)
            elif asleep.wish.id not in self.allowed:
                self._end(asleep, "it is no longer wanted")
        if self._asleep:
            self._relieve_host()

    def make_room(self, wish: Wish, service: Service, released: int | None) -> None:
        """For a service that is to start, or to wake and take back what it has `released`."""
        for asleep in self._asleep.copy():
            own_ports = {asleep.service.port, asleep.service.ready_port}
            if asleep.is_ending or own_ports & {service.port, service.ready_port}:
                self._end(asleep, f"{wish.name} needs its port")
        while oldest := next(iter(self._asleep), None):
            memory = self._memory()
            if not sleeping.is_gpu_short(memory.gpus_used, memory.gpus_total, wish.share, released):
                return
            self._end(oldest, f"{wish.name} needs its GPU memory")

    def end_all(self, why: str) -> bool:
        """Whether there were any."""
        found = self._asleep.copy()
        for asleep in found:
            self._end(asleep, why)
        return bool(found)

    def _relieve_host(self) -> bool:
        """Whether the host has memory enough."""
        while sleeping.is_host_short((memory := self._memory()).host_used, memory.host_total):
            if not (oldest := next(iter(self._asleep), None)):
                return False
            self._end(oldest, "the host needs its memory", is_urgent=True)
        return True

    def _end(self, asleep: Asleep, why: str, is_urgent: bool = False) -> None:
        with self._ending:
            with self._choosing:
                if asleep not in self._asleep:
                    return
                asleep.is_ending = True
            asleep.service.log(f"it is ended in its sleep: {why}")
            if is_urgent:
                asleep.service.kill()
            asleep.service.stop()
            asleep.service.await_closed_ports()
            await_gpu_memory(self._spec)
            with self._choosing:
                self._asleep.remove(asleep)
        self._on_change()

    def _memory(self) -> control.NodesMemory:
        with log.failure("read the memory", OSError, HostError):
            return control.ask(self._spec.scope, control.ReadMemory(), 60)
        return control.NodesMemory(host_used=0, host_total=0)

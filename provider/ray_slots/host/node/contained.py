"""A node's work in a container, as its supervisor on the host drives it."""

from __future__ import annotations

import contextlib
import os
import socket
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TypeVar

from ray_slots.host.container import shares
from ray_slots.host.container.engine import CALL_S
from ray_slots.host.container.filling import Filling
from ray_slots.host.container.lifecycle import RunningContainer, RunningContainers
from ray_slots.host.devices import limits
from ray_slots.host.node.record import NodeRecord
from ray_slots.host.state import occupancy
from ray_slots.model.containers import ContainerOrder
from ray_slots.model.nodes import Ending, Node, Recipe
from ray_slots.protocol import contained, control, paths
from ray_slots.protocol.codec import decode
from ray_slots.protocol.messages import Request
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.system import log, procs, store
from ray_slots.system.errors import HostError
from ray_slots.system.runtime import REAL

_ASK_S = 10.0
R = TypeVar("R")


class _LacksGpus(HostError):
    def __init__(self, message: str, running: RunningContainer) -> None:
        super().__init__(message)
        self.running = running


class _Stay:
    """A node's time in one container."""

    def __init__(
        self, running: RunningContainer, lifeline: socket.socket, held: contextlib.ExitStack
    ):
        self.running = running
        self.lifeline = lifeline
        self.held = held
        self.is_over = threading.Event()
        self.cause = ""
        self.is_retired = False


class ContainedWork:
    def __init__(self, spec: NodeSpec, record: NodeRecord, wake: Callable[[], None]) -> None:
        self._spec = spec
        self._record = record
        self._wake = wake
        self._containers = RunningContainers(spec.settings)
        self._slot_directory = paths.slot_dir(spec.settings, spec.launch.slot.name)
        self._runner = spec.path(contained.RUNNER_SOCKET)
        self._stay: _Stay | None = None
        self._locks: Sequence[int] = ()
        self._moving = threading.RLock()
        self._ending = threading.Event()

    def enter(self, order: ContainerOrder) -> tuple[RunningContainer, bool]:
        """The container, and whether the head was in it already."""
        earlier = self._containers.running(order.container)
        try:
            return self._enter(order)
        except _LacksGpus as error:
            if not earlier or earlier.id != error.running.id:
                raise
            log.note(f"the container {earlier.name} has lost its GPUs, and is replaced")
            self._containers.retire(earlier)  # Only a new one can have them again.
            return self._enter(order)

    def _enter(self, order: ContainerOrder) -> tuple[RunningContainer, bool]:
        with contextlib.ExitStack() as held:
            try:
                running = held.enter_context(self._containers.use(order, self._wait, self._ending))
                filling = Filling(self._spec.settings, running.name)
                had_head = filling.has_head(running)
                self._wait("its files" if order.files else "")
                fill = filling.for_head if self._spec.is_head else filling.for_worker
                fill(running, order.files)
            finally:
                self._wait("")
            with self._moving:
                if self._ending.is_set():
                    raise HostError("the node is ending")
                if not self._stay or self._stay.running.id != running.id:
                    self._leave(lambda _: None)
                    self._begin(order, running, held)
        return running, had_head

    def refill(self, files: Sequence[str]) -> None:
        if stay := self._stay:
            Filling(self._spec.settings, stay.running.name).for_head(stay.running, files)

    def _wait(self, what: str) -> None:
        if what != self._record.node.waiting_for:
            self._record.note(waiting_for=what)
            if what:
                store.append(self._spec.log_path, f"--- waiting for {what}\n".encode())

    def _begin(
        self, order: ContainerOrder, running: RunningContainer, held: contextlib.ExitStack
    ) -> None:
        spec = replace(self._spec, launch=replace(self._spec.launch, order=order))
        request = contained.Begin(spec, limits.shared_memory(), shares.for_temp_dir(spec.settings))
        lifeline = held.enter_context(
            control.connect(self._containers.socket(running.name), CALL_S)
        )
        first = procs.first_in_namespace(control.peer(lifeline)[0])
        with occupancy.begin(self._slot_directory, spec.node.id, first) as file:
            control.post(lifeline, request, [file.fileno()])
        if lack := decode(contained.Begun, control.receive(lifeline)[0]).lacks_gpus:
            occupancy.await_end(self._slot_directory, spec.node.id, CALL_S)
            raise _LacksGpus(lack, running)
        lifeline.settimeout(None)
        self._stay = _Stay(running, lifeline, held.pop_all())
        self.hold(self._locks)
        self._record.note(image=order.container.image, container=running.name)
        REAL.spawn("watching the container", self._listen, self._stay)

    def hold(self, locks: Sequence[int]) -> None:
        """Should the guard and the supervisor both be killed, the GPUs then still stay claimed."""
        self._locks = locks
        if (stay := self._stay) and locks:
            with contextlib.suppress(OSError):  # The container has ended, which ends the node.
                socket.send_fds(stay.lifeline, [b"\0"], locks)

    def _listen(self, stay: _Stay) -> None:
        with contextlib.suppress(OSError):  # A reset means the same as a close.
            while stay.lifeline.recv(4096):
                self._wake()
        if stay is self._stay:
            stay.cause = f"its runner in the container {stay.running.name} was killed"
            if occupancy.went_with_container(self._slot_directory, self._spec.node.id):
                stay.cause = self._containers.why_ended(stay.running)
        stay.is_over.set()
        self._wake()

    def _exchange(
        self, request: Request[R], timeout_s: float | None = _ASK_S, fds: Sequence[int] = ()
    ) -> tuple[R, list[int]]:
        if not (stay := self._stay):
            raise HostError("the node's container has not been started; run `ray up`")
        try:
            return control.exchange(self._runner, request, timeout_s, fds)
        except socket.timeout:
            raise TimeoutError(f"the container {stay.running.name} does not answer") from None
        except OSError as error:
            stay.is_over.wait(CALL_S + _ASK_S)
            raise HostError(stay.cause or f"the node has left its container ({error})") from None

    def run(
        self,
        command: list[str],
        streams: Sequence[int],
        caller: socket.socket | None = None,
        terminal: str = "",
        timeout_s: float | None = None,
    ) -> int:
        fds = [*streams, caller.fileno()] if caller else streams
        try:
            return self._exchange(contained.Execute(command, terminal), timeout_s, fds)[0].code
        finally:
            for descriptor in set(streams):
                os.close(descriptor)

    def retype(self, node: Node, recipe: Recipe) -> None:
        self._exchange(control.Retype(node, recipe))

    def open_terminal(self) -> tuple[control.Terminal, list[int]]:
        return self._exchange(control.OpenTerminal())

    def add(self, role: str, pid: int, command: list[str], env: dict[str, str] | None) -> None:
        self._exchange(control.Started(role, pid, command, env), None)

    def autoscaler_failed(self, error_text: str) -> None:
        self._exchange(control.AutoscalerFailed(error_text))

    def temp_folder(self, place: str) -> str:
        return self._exchange(control.TempFolder(place), None)[0].path

    def check(self) -> contained.WorkStatus:
        stay = self._stay
        if stay and not stay.is_over.is_set():
            with log.failure("check on the node", TimeoutError, HostError):
                status = self._exchange(contained.Check())[0]
                if status.has_lost_gpus and not stay.is_retired:
                    stay.is_retired = True
                    REAL.spawn("retiring a container", self._containers.retire, stay.running)
                return status
        cause = stay.cause if stay and stay is self._stay else ""
        return contained.WorkStatus(
            Ending(cause) if cause else None, self._record.node.autoscaler_error
        )

    def stop_ray(self, grace_s: float) -> None:
        if self._stay:
            self._exchange(contained.EndRay(grace_s), None)

    def end(self, explain: Callable[[str], None]) -> None:
        """Returns only when nothing is left."""
        self._ending.set()
        with self._moving:
            if not self._stay:
                self._containers.await_changes()  # We may have begun to make one.
            self._leave(explain)

    def _leave(self, explain: Callable[[str], None]) -> None:
        stay, self._stay = self._stay, None
        if not stay:
            return
        with contextlib.suppress(OSError):  # The container has ended.
            stay.lifeline.shutdown(socket.SHUT_WR)
        patience_s = self._spec.settings.timing.grace_s + 15
        while not occupancy.await_end(self._slot_directory, self._spec.node.id, patience_s):
            explain(
                f"the container {stay.running.name} still has a process of the node; unless the"
                " container is paused, the host may need a reboot"
            )
        stay.held.close()
        if stay.running.name not in self._containers.wanted():
            with log.failure("remove a container that is no longer wanted", HostError, OSError):
                self._containers.remove_unwanted()

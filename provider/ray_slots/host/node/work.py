"""A node's processes: on the host they are its supervisor's children, and else its runner's."""

from __future__ import annotations

import os
import queue
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ray_slots.host.node.children import Children
from ray_slots.host.node.ray_processes import RayProcesses
from ray_slots.host.state import temp_folder
from ray_slots.host.state.ledger import Ledger
from ray_slots.protocol.contained import WorkStatus
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.system import procs


class Work(Protocol):
    def run(
        self,
        command: list[str],
        streams: Sequence[int],
        caller: socket.socket | None = None,
        terminal: str = "",
        timeout_s: float | None = None,
    ) -> int:
        """Its exit code, or TimeoutError. This closes the streams.

        The command gets SIGHUP if `caller` hangs up.
        """

    def add(self, role: str, pid: int, command: list[str], env: dict[str, str] | None) -> None: ...

    def autoscaler_failed(self, error_text: str) -> None: ...

    def temp_folder(self, place: str) -> str: ...

    def check(self) -> WorkStatus: ...

    def stop_ray(self, grace_s: float) -> None: ...


class OwnWork:
    """Make this in the main thread."""

    def __init__(self, spec: NodeSpec) -> None:
        self.children = Children()
        self._spec = spec
        self._ray = RayProcesses(spec, self.children, spec.log_path)

    def pin(self) -> None:
        """Keep to the CPUs near the node's GPUs, unless Ray will count on more than those."""
        launch = self._spec.launch
        advertised = (launch.recipe and launch.recipe.offer.cpus) or launch.slot.cpus
        near = {cpu for gpu in self._spec.gpus for cpu in gpu.cpus} & os.sched_getaffinity(0)
        if len(near) >= advertised:
            os.sched_setaffinity(0, near)

    def run(
        self,
        command: list[str],
        streams: Sequence[int],
        caller: socket.socket | None = None,
        terminal: str = "",
        timeout_s: float | None = None,
        env: Mapping[str, str] | None = None,
    ) -> int:
        try:
            pid, exits = self.children.start(command, streams, env, terminal)
        finally:
            for descriptor in set(streams):
                os.close(descriptor)
        if caller:
            self.children.hang_up_with(caller, pid)
        try:
            return exits.get(timeout=timeout_s)
        except queue.Empty:
            raise TimeoutError from None

    def add(self, role: str, pid: int, command: list[str], env: dict[str, str] | None) -> None:
        self._ray.add(role, pid, command, env)

    def autoscaler_failed(self, error_text: str) -> None:
        if self._ray.autoscaler:
            self._ray.autoscaler.failed(error_text)

    def temp_folder(self, place: str) -> str:
        ledger = Ledger(self._spec.settings, self._spec.launch.slot.name)
        return temp_folder.make(ledger, self._spec.node, place)

    def check(self) -> WorkStatus:
        ending = self._ray.check()
        error = self._ray.autoscaler.error if self._ray.autoscaler else ""
        return WorkStatus(ending, error, self._ray.take_news())

    def stop_ray(self, grace_s: float) -> None:
        self._ray.stop(grace_s)

    def end(self, grace_s: float, explain: Callable[[str], None]) -> None:
        """Returns only when nothing is left."""

        def find() -> set[procs.Process]:
            self.children.reap()
            return self.children.of_node(self._spec.scope)

        self.children.close()
        # A process stuck in the driver survives SIGKILL. The GPU stays claimed while it does.
        while left := self._ray.end(find, grace_s):
            grace_s = 0
            explain(f"process {min(left).pid} survives SIGKILL; the host may need a reboot")

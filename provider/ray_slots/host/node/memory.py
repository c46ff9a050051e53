"""A node's part when its host runs short of memory.

Each node then says how far it is over its share, in the name of a lock. So the nodes of every
cluster and user can see which is furthest, and that one ends a worker of its own.
"""

from __future__ import annotations

import re
import signal
import socket
import sys
import time
from collections.abc import Callable

from ray_slots.host.devices import limits
from ray_slots.host.node import memory_use
from ray_slots.host.node.children import Children
from ray_slots.policy import memory as policy
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.ray_compat import oom
from ray_slots.system import locks, log, procs
from ray_slots.system.runtime import REAL

_RELEASE_S = 5.0  # For a killed process to give its memory back.


def _size(amount: int) -> str:
    return f"{amount / 2**30:.2f} GiB"


class MemoryWatch:
    def __init__(
        self,
        spec: NodeSpec,
        children: Children,
        daemons: Callable[[], set[procs.Process]],
        news: Callable[[str], None],
    ) -> None:
        self._spec = spec
        self._scope = spec.scope
        self._share = spec.launch.slot.memory + spec.launch.slot.object_store_memory
        self._children = children
        self._daemons = daemons
        self._news = news
        self._claim: socket.socket | None = None
        self._short_since: float | None = None

    def run(self, raylet: procs.Process, threshold: float) -> None:
        """For as long as the raylet lives."""
        groups = limits.limited_groups()
        while procs.alive(raylet):
            use = limits.memory_use(groups)
            headroom = int(threshold * use.total) - use.used
            if headroom >= 0:
                self._claim_excess(None)
                self._short_since = None
            else:
                with log.failure("watch the node's memory", OSError):
                    self._take_part(threshold, groups)
            time.sleep(policy.pause_s(headroom))
        self._claim_excess(None)

    def _claim_excess(self, excess: int | None) -> None:
        before = self._claim
        self._claim = None
        if excess is not None:
            self._claim = locks.take(f"memory/{excess}/{self._scope}/{REAL.token(2)}")
        if before:
            before.close()

    def _rivals(self) -> list[int]:
        claims = (re.match(r"memory/([0-9]+)/(.*)/", name) for name in locks.held())
        return [int(claim[1]) for claim in claims if claim and claim[2] != self._scope]

    def _take_part(self, threshold: float, groups: list[str]) -> None:
        if self._short_since is None:
            self._short_since = time.monotonic()
            self._claim_excess(sys.maxsize)  # Measuring a large process takes a while.
        began = time.monotonic()
        slots_use, sizes = memory_use.measure(self._children.of_node(self._scope))
        work = [
            process
            for process in sizes.keys() - self._daemons()
            if not procs.attends_a_fork(process)
        ]
        excess = max(0, slots_use - self._share) if work else 0
        self._claim_excess(excess)
        if not excess:  # Someone else may keep the host short for days.
            return time.sleep(min(10 * (time.monotonic() - began), 1))
        host = limits.memory_use(groups)
        if host.used <= threshold * host.total:
            return
        if policy.gives_way(excess, self._rivals(), time.monotonic() - self._short_since):
            victim = max(work, key=sizes.__getitem__)
            # The rest of its command line may be secret.
            program = procs.command_line(victim).strip().partition(" ")[0]
            self._kill(
                victim,
                f"out of memory: {_size(host.used)} of the host's {_size(host.total)} were in use,"
                f" and slot {self._spec.launch.slot.name} was furthest over its share, with"
                f" {_size(slots_use)} of {_size(self._share)}; process {victim.pid} ({program},"
                f" {_size(sizes[victim])}) was killed. Use less, or raise the slot's `memory`",
            )
            self._short_since = time.monotonic()

    def _kill(self, victim: procs.Process, why: str) -> None:
        # This comes first, since a driver may exit as soon as its task has failed.
        oom.tell_drivers(self._spec.node.directory, why)
        self._news(why)
        procs.send(victim, signal.SIGKILL)
        deadline = time.monotonic() + _RELEASE_S
        while procs.alive(victim) and time.monotonic() < deadline:
            time.sleep(0.02)

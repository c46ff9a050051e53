"""A node's part when its host runs short of memory.

Each node then says how far it is over its share, in the name of a lock. So the nodes of every
cluster and user can see which is furthest, and that one ends a worker of its own.
"""

from __future__ import annotations

import contextlib
import math
import re
import signal
import socket
import sys
import time
from collections.abc import Callable, Iterator

from ray_slots.host.devices import limits
from ray_slots.host.node.children import Children
from ray_slots.policy import memory as policy
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.ray_compat import oom
from ray_slots.system import envvars, locks, log, procs, store
from ray_slots.system.runtime import REAL

_RELEASE_S = 5.0  # For a killed process to give its memory back.


def _size(amount: int) -> str:
    return f"{amount / 2**30:.2f} GiB"


def use_of(process: procs.Process) -> int:
    """Without files, which can be dropped, and without what a fork shares with its preload."""
    found = re.findall(r"(\w+): +(\d+) kB", store.text(f"/proc/{process.pid}/smaps_rollup"))
    sizes = {name: 1024 * int(size) for name, size in found}
    if procs.variable(process.pid, envvars.FORKED):
        return sizes.get("Private_Dirty", 0)
    return sizes.get("Pss", 0) - sizes.get("Pss_File", 0)


@contextlib.contextmanager
def _paused(process: procs.Process) -> Iterator[None]:
    """So that it takes no more while the raylet makes up its mind."""
    procs.send(process, signal.SIGSTOP)
    try:
        yield
    finally:
        procs.send(process, signal.SIGCONT)


class MemoryWatch:
    def __init__(
        self,
        spec: NodeSpec,
        children: Children,
        daemons: Callable[[], set[procs.Process]],
        news: Callable[[str], None],
    ) -> None:
        self._scope = spec.scope
        self._share = spec.launch.slot.memory + spec.launch.slot.object_store_memory
        self._children = children
        self._daemons = daemons
        self._news = news
        self._claim: socket.socket | None = None
        self._short_since = math.inf

    def run(self, raylet: procs.Process, threshold: float) -> None:
        """For as long as the raylet lives."""
        groups = limits.limited_groups()
        while procs.alive(raylet):
            use = limits.memory_use(groups)
            headroom = int(threshold * use.total) - use.used
            if headroom >= 0:
                self._claim_excess(None)
                self._short_since = math.inf
            else:
                with log.failure("watch the node's memory", OSError):
                    self._take_part(raylet, threshold, groups)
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
        return [int(each[1]) for each in claims if each and each[2] != self._scope]

    def _take_part(self, raylet: procs.Process, threshold: float, groups: list[str]) -> None:
        if self._short_since == math.inf:
            self._short_since = time.monotonic()
            self._claim_excess(sys.maxsize)  # Measuring a large process takes a while.
        began = time.monotonic()
        sizes = {each: use_of(each) for each in self._children.of_node(self._scope)}
        own, daemons = sum(sizes.values()), self._daemons()
        work = {
            each: size
            for each, size in sizes.items()
            if each not in daemons and not procs.attends_a_fork(each)
        }
        excess = max(0, own - self._share) if work else 0
        self._claim_excess(excess)
        if not excess:  # Someone else may keep the host short for days.
            return time.sleep(min(10 * (time.monotonic() - began), 1))
        use = limits.memory_use(groups)
        if use.used <= threshold * use.total:
            return
        if policy.gives_way(excess, self._rivals(), time.monotonic() - self._short_since):
            victim = self._end_one(raylet, work)
            self._news(
                f"out of memory: {_size(use.used)} of the host's {_size(use.total)} were in use,"
                f" and this slot was furthest over its share, with {_size(own)} of"
                f" {_size(self._share)}; {victim} was killed. Use less, or raise its `memory`"
            )
            self._short_since = time.monotonic()

    def _end_one(self, raylet: procs.Process, work: dict[procs.Process, int]) -> str:
        """By the raylet's hand if it can be, since only then do callers learn why."""
        lines = {each: procs.command_line(each).strip() for each in work}
        workers = [each for each in work if oom.is_worker(lines[each])]
        victim = max(work, key=work.__getitem__)

        def gone() -> list[procs.Process]:
            return [each for each in workers if not procs.alive(each)]

        def prompt_raylet() -> None:
            with log.failure("have the raylet end a worker", OSError):
                oom.show_full_host(raylet, lambda: bool(gone()))

        if victim in workers:
            with self._children.unreaped(), _paused(victim):
                REAL.spawn("prompting the raylet", prompt_raylet).join()
        if ended := gone():
            victim = max(ended, key=work.__getitem__)
        else:
            procs.send(victim, signal.SIGKILL)
        deadline = time.monotonic() + _RELEASE_S
        while procs.alive(victim) and time.monotonic() < deadline:
            time.sleep(0.02)
        program = "".join(lines[victim].split()[:1])  # Its arguments may be secret.
        return f"process {victim.pid} ({program}, {_size(work[victim])})"

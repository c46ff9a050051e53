"""The processes that `ray start` began on one node, as the start hook reported them."""

from __future__ import annotations

import collections
import os
import threading
import time
from collections.abc import Callable

from ray_slots.host.node import exit_reason
from ray_slots.host.node.autoscaler import Autoscaler
from ray_slots.host.node.children import Children
from ray_slots.host.node.head_recovery import HeadRecovery
from ray_slots.host.node.memory import MemoryWatch
from ray_slots.host.state import grace, temp_folder
from ray_slots.model.nodes import Ending
from ray_slots.protocol.node_shell import NodeSpec, RayStart
from ray_slots.ray_compat import gcs_storage, oom, ray_node, session
from ray_slots.system import envvars, procs, store
from ray_slots.system.runtime import REAL

_VITAL = ("raylet", "gcs_server")


class RayProcesses:
    def __init__(self, spec: NodeSpec, children: Children, log_path: str) -> None:
        self.autoscaler: Autoscaler | None = None
        self._started: dict[procs.Process, str] = {}
        self._spec = spec
        self._scope = spec.scope
        self._temp_folders = spec.node.directory, spec.path(temp_folder.LINK)
        self._children = children
        self._log_path = log_path
        self._lock = threading.RLock()
        self._by_role: dict[str, procs.Process] = {}
        self._news: collections.deque[str] = collections.deque(maxlen=100)
        self._recovery: HeadRecovery | None = None
        self._has_run = False  # Whether `ray start` has got to its end.

    def add(self, role: str, pid: int, command: list[str], env: dict[str, str] | None) -> None:
        with self._lock:
            self._watch(role, pid)
            if role == "autoscaler" and env:
                self.autoscaler = Autoscaler(self._spec, command, env, self._log_path)
            elif role == "gcs_server" and env and not self._recovery:
                gcs = RayStart(tuple(command), env)
                self._recovery = HeadRecovery(self._spec, self._children, gcs, self._news.append)
            elif role == "raylet" and env and (threshold := oom.threshold(env)):
                watch = MemoryWatch(self._spec, self._children, self.daemons, self._news.append)
                REAL.spawn("watching the node's memory", watch.run, self._by_role[role], threshold)

    def take_news(self) -> tuple[str, ...]:
        return tuple(self._news.popleft() for _ in range(len(self._news)))

    def _watch(self, role: str, pid: int) -> None:
        process = procs.identify(pid) or procs.Process(pid, -1)
        self._started[process] = role
        self._by_role[role] = process
        self._children.statuses[pid] = None

    def check(self) -> Ending | None:
        """How a vital process has ended, if one has and the node has to end with it."""
        with self._lock:
            dead = [role for role, process in self._by_role.items() if not procs.alive(process)]
            self._has_run = self._has_run or any(map(os.path.exists, self._address_files()))
            recovery = self._recovery if self._has_run else None
            for role in filter(_VITAL.__contains__, dead):
                if recovery and recovery.is_under_way:
                    break
                why = exit_reason.of_raylet(self._spec.node.directory) if role == "raylet" else None
                how = why or Ending(f"its {role} {exit_reason.of_status(self._forget(role))}")
                if not recovery:
                    return how
                self._by_role.pop(role, None)
                recovery.failed(how.text, only_gcs=role == "gcs_server")
            if recovery and (gcs := recovery.step(lambda: self._clear(grace_s=0))):
                self._watch("gcs_server", gcs)
            if self.autoscaler and "autoscaler" in dead and "autoscaler" in self._by_role:
                self.autoscaler.exited(self._forget("autoscaler"))
            if self.autoscaler and time.monotonic() >= self.autoscaler.restart_at:
                self._watch("autoscaler", self.autoscaler.restart(self._children))
        return None

    def _forget(self, role: str) -> int | None:
        """Its exit code, if that is known."""
        self._children.reap()
        process = self._by_role.pop(role)
        self._started.pop(process, None)
        return self._children.statuses.pop(process.pid, None)

    def daemons(self) -> set[procs.Process]:
        """Ray's own processes, as opposed to the workers and whatever those have started."""
        tree = procs.Tree()
        started = {
            process: role for process, role in self._started.copy().items() if procs.alive(process)
        }
        helpers = [process.pid for process, role in started.items() if role != "raylet"]
        below = tree.of_node(os.getpid(), self._scope)
        agents = {process for process in below if ray_node.is_agent(procs.command_line(process))}
        helpers += [process.pid for process in agents]
        return {*started, *agents, *tree.below(helpers, self._scope)}

    def stop(self, grace_s: float) -> None:
        """`ray stop`, for this node alone."""
        with self._lock:
            self._recovery, self._has_run = None, False
            self._by_role.clear()
        self._clear(grace_s)
        gcs_storage.erase(self._spec.node.directory)

    def end(self, find: Callable[[], set[procs.Process]], grace_s: float) -> set[procs.Process]:
        """Returns what survives SIGKILL. No node is to be launched during the grace period."""
        procs.ask_to_end(p for p, role in self._started.copy().items() if role == "autoscaler")
        return grace.end_node(find, grace_s, self.daemons(), self._log_path)

    def _clear(self, grace_s: float) -> None:
        with self._lock:
            self._by_role.clear()
            self.autoscaler = None
        find = procs.tracker(envvars.STARTED_BY_RAY, self._scope, self._scope, self.daemons())
        self.end(find, grace_s)
        self._started = {}
        for path in self._address_files():
            store.remove(path)

    def _address_files(self) -> list[str]:
        return [os.path.join(folder, session.CURRENT_CLUSTER) for folder in self._temp_folders]

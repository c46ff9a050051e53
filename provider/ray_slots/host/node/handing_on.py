"""A supervisor's part in handing GPUs on. Ray has already been kept from giving them to work.

The node's own cluster may have such a GPU at once, as a later task would on plain Ray. Other
clusters are kept off it for as long as a process of this node is on it, or could see it.
"""

from __future__ import annotations

import os
import threading
import time
from collections.abc import Callable, Mapping

from ray_slots.host.devices.watcher import HealthWatcher
from ray_slots.host.node import folder
from ray_slots.host.node.keyring import Keyring
from ray_slots.host.node.record import NodeRecord
from ray_slots.host.preload import stand_in
from ray_slots.host.state import changes, gpu_locks
from ray_slots.model.hardware import VISIBLE_GPUS
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.ray_compat import ray_node
from ray_slots.system import envvars, gpu_use, locks, log, procs, programs
from ray_slots.system.errors import HostError
from ray_slots.system.runtime import REAL

_LONGEST_PAUSE_S = 5.0


class HandingOn:
    def __init__(
        self, spec: NodeSpec, record: NodeRecord, keyring: Keyring, watcher: HealthWatcher | None
    ) -> None:
        self._spec = spec
        self._record = record
        self._keyring = keyring
        self._watcher = watcher
        self._one_at_a_time = threading.Lock()

    def hand_on(self, lock_names: Mapping[str, str]) -> None:
        """`lock_names` are by GPU. Safe to repeat."""
        with self._one_at_a_time:
            gpus = [gpu for gpu in lock_names if gpu in self._record.node.gpus]
            for gpu in gpus:
                gpu_use.mark_handed_on(self._spec.node.directory, self._position(gpu))
            self._record.hand_on(gpus)
            for gpu, lock_name in lock_names.items():
                if gpu_locks.among(self._keyring.names, lock_name):
                    self._let_go(gpu, lock_name)
            changes.announce(self._spec.settings.state_dir)

    def _position(self, gpu: str) -> int:
        return self._spec.launch.slot.gpus.index(gpu)

    def _let_go(self, gpu: str, lock_name: str) -> None:
        is_near = self._nearness(self._position(gpu))
        if is_near():
            spec = self._spec
            mark = locks.take(gpu_locks.near(lock_name, spec.scope, spec.settings.cluster))
            if mark is None:
                raise HostError(f"GPU {gpu} cannot be kept from other clusters")
            REAL.spawn("keeping other clusters off a GPU", self._hold_while, is_near, mark.close)
        self._keyring.release(gpu_locks.among(self._keyring.names, lock_name))

    def _hold_while(self, is_near: Callable[[], bool], release: Callable[[], None]) -> None:
        pause_s = 0.1
        while True:
            time.sleep(pause_s)
            pause_s = min(1.5 * pause_s, _LONGEST_PAUSE_S)
            with log.failure("look for processes near a GPU", OSError):
                if not is_near():
                    release()
                    return changes.announce(self._spec.settings.state_dir)

    def _nearness(self, position: int) -> Callable[[], bool]:
        """Whether the node still has a process on the GPU, or one that could see it."""
        ours: set[int] | None = None  # Later processes are another node's, unless ours can see it.

        def is_near() -> bool:
            nonlocal ours
            is_in_sight = self._is_in_sight(position)
            present = self._watcher.users(position) if self._watcher else set()
            if present is None:
                return True
            ours = present if is_in_sight or ours is None else ours & present
            return is_in_sight or bool(ours)

        return is_near

    def _is_in_sight(self, position: int) -> bool:
        if gpu_use.is_in_sight(self._spec.node.directory, position):
            return True
        name = folder.gpu_variables(self._spec)[VISIBLE_GPUS].split(",")[position]
        return any(
            name in (procs.variable(process.pid, VISIBLE_GPUS) or "").split(",")
            for process in procs.Tree().of_node(os.getpid(), self._spec.scope)
            if _was_started_by_work(process)
        )


def _was_started_by_work(process: procs.Process) -> bool:
    """Ray's own processes and ours keep the variable that the node began with. A fork shows its
    preload's, so its stand-in speaks for it."""
    line = procs.command_line(process)
    is_ours = line.startswith(programs.TITLE_PREFIX) or procs.variable(process.pid, envvars.FORKED)
    names = (stand_in.WORKER, stand_in.AGENT)
    stands_in_for_ray = any(f"/{procs.STAND_INS}/{name} " in line for name in names)
    return not (is_ours or stands_in_for_ray or ray_node.is_rays(line))

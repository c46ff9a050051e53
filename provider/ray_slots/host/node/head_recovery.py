"""Starting a head's Ray again after its GCS or its raylet has died.

A GCS that has its state on disk is started by itself, and nothing else notices. Otherwise all of
the head's Ray is, as `ray up` started it: on the same address, and with the same token.
"""

from __future__ import annotations

import json
import os
import queue
import subprocess
import time
from collections.abc import Callable, Sequence

from ray_slots.host.node.children import Children
from ray_slots.policy import head_restart
from ray_slots.policy.head_restart import Scope
from ray_slots.protocol import node_shell, paths, records
from ray_slots.protocol.node_shell import NodeSpec, RayStart
from ray_slots.ray_compat import gcs_storage
from ray_slots.system import envvars, store
from ray_slots.system.programs import Program
from ray_slots.system.runtime import REAL

# The start commands have raised this limit in a shell that has gone.
_AS_BEFORE = ["bash", "--norc", "-c", 'ulimit -n "$(ulimit -Hn)"; cd "$0"; exec "$@"']
_OUTCOMES = {
    Scope.GCS: "it is started again from its state on disk, and all work goes on",
    Scope.HEAD: "Ray is started again on the head; workers and detached actors go on",
    Scope.EMPTY: (
        "Ray's state is lost with it, so the cluster starts again empty, and only `min_workers`"
        " and the stages come back"
    ),
}


class HeadRecovery:
    """For one run of `ray start`. Its caller steps it, and drops it when Ray is stopped."""

    def __init__(
        self, spec: NodeSpec, children: Children, gcs: RayStart, news: Callable[[str], None]
    ) -> None:
        self._spec = spec
        self._children = children
        self._gcs = gcs
        self._news = news
        self._memory = head_restart.FailureRun()
        self._planned: head_restart.Restart | None = None
        self._starting: queue.SimpleQueue[int] | None = None  # Gets the exit code of `ray start`.

    @property
    def is_under_way(self) -> bool:
        """While it is, a failure of any process shows in how the start ends."""
        return bool(self._starting or (self._planned and self._planned.scope is not Scope.GCS))

    def failed(self, how: str, only_gcs: bool) -> None:
        is_stored, limit_s = (
            gcs_storage.is_on(self._gcs.env),
            self._spec.settings.timing.unreachable_s,
        )
        self._planned, self._memory = head_restart.decide(
            only_gcs, is_stored, limit_s, self._memory, time.monotonic()
        )
        self._news(f"{how}; {_OUTCOMES[self._planned.scope]}")

    def step(self, end_ray: Callable[[], None]) -> int | None:
        """The PID of a GCS that has been started by itself."""
        if self._starting and not self._starting.empty():
            code, self._starting = self._starting.get(), None
            if code:
                self.failed(f"`ray start` exited with {code}", only_gcs=False)
            else:
                self._boot_stages()
        planned = self._planned
        if not planned or time.monotonic() < planned.at:
            return None
        pid = None
        if planned.scope is Scope.GCS:
            pid, _ = self._run(self._gcs)
        else:
            end_ray()
            if planned.scope is Scope.EMPTY:
                self._disown_workers()
            start = records.load(RayStart, self._spec.path(node_shell.HEADS_START))
            assert start
            _, self._starting = self._run(start)
        self._planned = None  # Only now, so that a step that has failed is taken again.
        return pid

    def _run(self, start: RayStart) -> tuple[int, queue.SimpleQueue[int]]:
        return self._start([*_AS_BEFORE, start.folder, *start.command], start.env)

    def _start(
        self, command: Sequence[str], env: dict[str, str]
    ) -> tuple[int, queue.SimpleQueue[int]]:
        output = store.open_log(self._spec.log_path)
        try:
            return self._children.start(command, (subprocess.DEVNULL, output, output), env)
        finally:
            os.close(output)

    def _path(self, name: str) -> str:
        return os.path.join(paths.host_dir(self._spec.settings), name)

    def _disown_workers(self) -> None:
        """With a new epoch, the autoscaler ends every node that the old GCS knew."""
        gcs_storage.erase(self._spec.node.directory)
        plan = json.loads(store.text(self._path(paths.PLAN_FILE)))
        plan["epoch"] = REAL.token(8)
        store.write_private(self._path(paths.PLAN_FILE), json.dumps(plan).encode())
        store.remove(self._path(paths.STAGES_FILE))

    def _boot_stages(self) -> None:
        if json.loads(store.text(self._path(paths.PLAN_FILE)))["fleet"]["stages"]:
            boot = node_shell.in_rays_python(Program.STAGE_COMMAND, "boot")
            command = node_shell.command(self._spec, boot)
            self._start(command, {**os.environ, envvars.STARTED_BY_RAY: self._spec.scope})

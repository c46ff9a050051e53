"""Runs one node from its first command to its last process, whether or not anyone is connected."""

from __future__ import annotations

import contextlib
import functools
import math
import os
import signal
import socket
import sys
import threading
import time
from dataclasses import replace

from ray_slots.host.devices import limits
from ray_slots.host.devices.nvml import Nvml
from ray_slots.host.devices.watcher import HealthWatcher
from ray_slots.host.node import exit_reason, folder
from ray_slots.host.node.bringup import Commands
from ray_slots.host.node.contained import ContainedWork
from ray_slots.host.node.handing_on import HandingOn
from ray_slots.host.node.keyring import Keyring
from ray_slots.host.node.record import NodeRecord
from ray_slots.host.node.work import OwnWork, Work
from ray_slots.host.state import cleanup, disks, silent_peers, temp_folder
from ray_slots.host.state.head_watch import HeadWatch
from ray_slots.host.state.ledger import Ledger
from ray_slots.model.containers import ContainerOrder
from ray_slots.model.nodes import Ending, Node, Recipe
from ray_slots.policy.actions import NO_DEADLINE_S
from ray_slots.protocol import contained, control, node_shell
from ray_slots.protocol.control import Done
from ray_slots.protocol.messages import Handlers
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.ray_compat import ray_node
from ray_slots.system import log, ports, procs, programs, store
from ray_slots.system.errors import HostError, describe
from ray_slots.system.runtime import REAL

_AT_REST_S = 3
_DRAIN_LEAD_S = 2
_PORTS_CLOSE_S = 5
_LOST_GPUS = "its container has lost its GPUs, as after `systemctl daemon-reload`, and is replaced"


class Supervisor:
    def __init__(self, spec: NodeSpec, listener: socket.socket, keyring: Keyring) -> None:
        self._spec = spec
        self._timing = spec.settings.timing
        self._listener = listener
        self._guard_pid = os.getppid()
        self._keyring = keyring
        self._ledger = Ledger(spec.settings, spec.launch.slot.name)
        self._record = NodeRecord(self._ledger, spec.node, REAL)
        self._on_host = OwnWork(spec)
        self._contained = spec.launch.order and ContainedWork(spec, self._record, self._wake_up)
        self._work: Work = self._contained or self._on_host
        self._commands = Commands(spec, self._work, self._is_warm)
        self._ray_node_id = ""  # Ray's own id for the node, while it has a raylet.
        self._watcher: HealthWatcher | None = None
        self._released = threading.Event()
        self._ending: tuple[str, bool] | None = None
        self._start_by = math.inf
        self._drain_by = math.inf
        self._drain_reason = ""
        self._wakeups, self._wake = os.pipe()
        os.set_blocking(self._wake, False)

    @property
    def _node(self) -> Node:
        return self._record.node

    def _is_warm(self) -> bool:
        return not self._released.is_set()

    def run(self) -> None:
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.signal(signal.SIGTERM, lambda *_: self._end("its supervisor got SIGTERM"))
        self._on_host.pin()
        for place in (self._spec.settings.state_dir, self._node.directory, programs.CODE_DIR):
            store.keep_from_cleaners(place)
        if self._spec.gpus:
            open_nvml = functools.partial(Nvml, self._spec.settings.env)
            self._watcher = HealthWatcher(self._spec.settings, self._spec.gpus, open_nvml, REAL)
        self._handing_on = HandingOn(self._spec, self._record, self._keyring, self._watcher)
        if not self._spec.warm:
            self._release()
        REAL.spawn("taking requests", control.serve, self._listener, self._answer)
        if self._contained:
            inner = control.listen_at(self._spec.path(contained.SUPERVISOR_SOCKET))
            REAL.spawn("taking the container's requests", control.serve, inner, self._answer_own)
        REAL.spawn("starting the node", self._bring_up)
        if self._spec.warm and self._spec.launch.recipe:
            REAL.spawn("watching the head", self._expire_while_warm, self._spec.launch.recipe)
        while not self._ending:
            # A child's exit wakes us, but until Ray is up its processes are not our children.
            pause = 1 if self._start_by < math.inf or self._spec.is_head else _AT_REST_S
            if procs.readable(self._wakeups, min(pause, max(0, self._drain_by - time.monotonic()))):
                os.read(self._wakeups, 4096)
            try:
                self._on_host.children.reap()
                self._check()
            except Exception:  # Our own trouble is no reason to end the node's work.
                log.crash("a routine check")
        self._tear_down(*self._ending)

    def _end(self, cause: str, failed: bool = False) -> None:
        # A drain that ends a node before its start commands do is no fault of the slot's.
        self._ending = self._ending or (cause, failed and self._drain_by == math.inf)
        self._wake_up()

    def _with_disk(self, cause: str) -> str:
        """Ray cannot log that it has no room for its logs."""
        folder = os.path.realpath(self._spec.path(temp_folder.LINK))
        problem = disks.lack(folder)
        return f"{cause}; the disk of {os.path.dirname(folder)} {problem}" if problem else cause

    def _ray_has_ended(self, how: Ending) -> None:
        if how.is_drained:  # Ray may use a node, and give it back, before its start commands end.
            reason = self._drain_reason
            self._end(f"its work has ended: {reason}" if reason else how.text)
        else:
            self._end(self._with_disk(how.text), failed=self._start_by < math.inf)

    def _wake_up(self) -> None:
        with contextlib.suppress(BlockingIOError):  # A wake-up is already waiting.
            os.write(self._wake, b"\0")

    def _check(self) -> None:
        status, now = self._work.check(), time.monotonic()
        store.trim(self._ledger.log_path, log.LOG_BYTES)
        for text in status.news:
            self._record.tell(text)
        if status.has_lost_gpus:
            self._leave_container()
        if os.getppid() != self._guard_pid:
            self._end("its guard process was killed")
        elif now >= self._drain_by:
            self._end(f"the deadline of its drain came: {self._drain_reason}")
        elif status.ending:
            self._ray_has_ended(status.ending)
        elif now >= self._start_by and self._ray_node_id:
            # Ray may have given it work by now, so a slow command after `ray start` is let be.
            store.append(self._ledger.log_path, b"--- Ray is up; the start commands go on\n")
            self._start_by = math.inf
            REAL.spawn("recording that the node is up", self._declare_up)
        elif now >= self._start_by:
            cause = f"Ray was not up within start_timeout_s ({self._timing.start_timeout_s:g} s)"
            self._end(f"{cause}: {self._commands.last_words()}", failed=True)
        if status.autoscaler_error != self._node.autoscaler_error:
            self._record.note(autoscaler_error=status.autoscaler_error)

    def _leave_container(self) -> None:
        """What has a GPU open keeps it, but no new process could have one."""
        if self._is_warm() or not self._ray_node_id:
            self._end(_LOST_GPUS)
        elif self._drain_by == math.inf and self._record.declare_draining(_LOST_GPUS):
            self._drain(NO_DEADLINE_S, _LOST_GPUS)

    def _release(self) -> None:
        if self._contained:
            self._contained.hold([self._keyring.fileno()])
        self._released.set()
        REAL.spawn("watching for silent hosts", silent_peers.watch, self._spec.scope, self._timing)
        if self._watcher:
            self._watcher.start()

    def _bring_up(self) -> None:
        recipe = self._spec.launch.recipe
        store.append(self._ledger.log_path, f"--- {time.ctime()}: node {self._node.id}\n".encode())
        try:
            if recipe:
                self._run_commands(recipe)
            self._declare_up()
        except Exception as error:
            if (how := exit_reason.of_raylet(self._node.directory)) and how.is_drained:
                self._ray_has_ended(how)
            else:
                self._end(self._with_disk(describe(error)), failed=True)
            if not isinstance(error, HostError):
                raise

    def _run_commands(self, recipe: Recipe) -> None:
        setup, container_id = recipe.setup.commands, ""
        if self._contained and self._spec.launch.order:
            on_host = Commands(self._spec, self._on_host, self._is_warm, on_host=True)
            on_host.set_up(recipe.host_setup.commands, recipe.host_setup.key)
            running, has_head = self._contained.enter(self._spec.launch.order)
            container_id = running.id
            if has_head:
                setup = setup[recipe.setup.shared_with_head :]
        self._commands.set_up(setup, recipe.setup.key, container_id)
        self._start_by = time.monotonic() + self._timing.start_timeout_s
        for text in recipe.start:
            self._commands.run(text)
        if not self._ray_node_id:
            raise HostError("worker_start_ray_commands ended without running `ray start`")
        self._start_by = math.inf

    def _declare_up(self) -> None:
        self._record.declare_up(ray_node.UP_TO_DATE if self._spec.launch.recipe else {})

    def _expire_while_warm(self, recipe: Recipe) -> None:
        if HeadWatch(recipe.head.ip, recipe.head.port).expires(self._released):
            self._end("the warm node is too old, or its head has gone")

    def _announce_drain(self, reason: str) -> None:
        """Ray spares its tasks' retries only if its own deadline has passed when the node ends.

        It counts that from a moment during the command, so it is told of an earlier one.
        """
        lead_s = _DRAIN_LEAD_S
        while not self._ending and (left := self._drain_by - time.monotonic()) > 0:
            told_s = max(0, int(left) - lead_s)
            arguments = ray_node.drain_arguments(self._ray_node_id, reason, told_s)
            try:
                self._commands.run(f"{node_shell.STARTED_RAY} {arguments}", 30)
            except HostError as error:
                log.note(f"cannot tell Ray of the drain: {error}")
                time.sleep(1)
                continue
            if time.monotonic() + told_s < self._drain_by:
                return self._record.note(drain_announced=True)
            lead_s *= 2

    def _tear_down(self, cause: str, failed: bool) -> None:
        self._on_host.children.close()
        store.append(self._ledger.log_path, f"--- {time.ctime()}: ending: {cause}\n".encode())
        self._record.declare_stopping(cause)
        if self._watcher:
            self._watcher.stop()
        if self._contained:
            self._contained.end(self._record.explain)
        grace_s = min(1, self._timing.grace_s) if self._is_warm() else self._timing.grace_s
        self._on_host.end(grace_s, self._record.explain)
        deadline = time.monotonic() + _PORTS_CLOSE_S
        block = range(self._node.ports["node_manager"], self._node.ports["last_worker"] + 1)
        while self._released.is_set() and ports.taken(block) and time.monotonic() < deadline:
            time.sleep(0.1)
        is_clean = (
            self._released.is_set() and self._await_memory().is_back and not ports.taken(block)
        )
        cleanup.finish(self._spec.settings, self._ledger, self._node, cause, failed, is_clean)

    def _await_memory(self) -> control.GpuMemory:
        if self._watcher:
            return control.GpuMemory(self._watcher.await_memory())
        return control.GpuMemory(not self._spec.has_unread_gpus)

    # The requests of `protocol.control`.

    def _answer(self, call: control.Call) -> None:
        def release(node: Node) -> Done:
            return self._become_real(node, call.fds)

        def run(work: Work, text: str, setup: bool, terminal: str) -> control.Exit:
            command = node_shell.command(self._spec, text, setup, on_host=work is self._on_host)
            return control.Exit(work.run(command, call.fds, call.connection, terminal))

        def open_terminal() -> control.Terminal:
            assert self._contained
            terminal, ends = self._contained.open_terminal()
            call.attach_fds(ends)
            return terminal

        handlers = self._own_handlers(call)
        handlers.add(control.SaveTags, self._save_tags)
        handlers.add(control.SaveGivingWay, self._save_giving_way)
        handlers.add(control.Stop, self._stop)
        handlers.add(control.Retype, self._retype)
        handlers.add(control.Release, release)
        handlers.add(control.Drain, self._drain)
        handlers.add(control.HandOn, self._hand_on)
        handlers.add(control.Run, functools.partial(run, self._work))
        if self._contained:
            handlers.add(control.RunOutside, functools.partial(run, self._on_host))
            handlers.add(control.Enter, self._enter)
            handlers.add(control.OpenTerminal, open_terminal)
        call.answer(handlers)

    def _answer_own(self, call: control.Call) -> None:
        call.answer(self._own_handlers(call))

    def _own_handlers(self, call: control.Call) -> Handlers:
        """For what the node's own processes may ask."""

        def gate() -> Done:
            self._await_release()
            call.reply_fds = [self._keyring.fileno()]
            return Done()

        def start_link(command: list[str], env: dict[str, str]) -> control.Exit:
            command, env = [command[0] or sys.executable, *command[1:]], {**os.environ, **env}
            return control.Exit(self._on_host.run(command, call.fds, call.connection, env=env))

        handlers = Handlers()
        handlers.add(control.Describe, self._describe)
        handlers.add(control.StopRay, self._stop_ray)
        handlers.add(control.Gate, gate)
        handlers.add(control.LowerBarrier, self._lower_barrier)
        handlers.add(control.Started, self._started)
        handlers.add(control.TempFolder, self._temp_folder)
        handlers.add(control.AutoscalerFailed, self._autoscaler_failed)
        handlers.add(control.ReadUtilisation, self._utilisation)
        handlers.add(control.ReadMemory, self._memory)
        handlers.add(control.AwaitMemory, self._await_memory)
        if self._spec.is_head:
            handlers.add(control.StartLink, start_link)
        return handlers

    def _enter(self, order: ContainerOrder, may_move: bool) -> control.Entered:
        assert self._contained
        if not may_move:
            self._contained.refill(order.files)
            return control.Entered(is_new=False)
        before = self._node.container
        running, had_head = self._contained.enter(order)
        if running.name != before:
            self._ray_node_id = ""
            self._record.note(ray_up=False)
        return control.Entered(is_new=not had_head)

    def _describe(self) -> control.Description:
        left = self._drain_by - time.monotonic()
        is_warm, drain_s = not self._released.is_set(), left if left < math.inf else None
        cause = self._ending[0] if self._ending else ""
        return control.Description(self._node, is_warm, bool(self._ending), drain_s, cause)

    def _save_tags(self, tags: dict[str, str]) -> Done:
        self._record.node = replace(self._node, tags=tags)
        return Done()

    def _save_giving_way(self, keeps: int, gives_way: bool) -> Done:
        self._record.node = replace(self._node, keeps=keeps, gives_way=gives_way)
        return Done()

    def _stop(self, cause: str) -> Done:
        self._end(cause)
        return Done()

    def _retype(self, node: Node, recipe: Recipe) -> Done:
        if self._ending or self._released.is_set():
            raise HostError("the warm node cannot be used")
        self._spec = folder.retype(self._spec, node, recipe, on_host=True)
        if self._contained:
            self._contained.retype(node, recipe)
        store.append(self._ledger.log_path, f"--- {time.ctime()}: now node {node.id}\n".encode())
        return Done()

    def _become_real(self, node: Node, locks: list[int]) -> Done:
        if self._ending or self._released.is_set() or not locks:
            raise HostError("the warm node cannot be used")
        self._keyring.fill(locks)
        self._record.node = node
        self._release()
        return Done()

    def _await_release(self) -> None:
        if not self._released.is_set():
            self._start_by = math.inf
            self._record.note(parked=True)
            self._released.wait()
            self._start_by = time.monotonic() + self._timing.start_timeout_s

    def _lower_barrier(self) -> Done:
        self._record.note(is_behind_barrier=False)
        return Done()

    def _hand_on(self, lock_names: dict[str, str]) -> Done:
        self._handing_on.hand_on(lock_names)
        return Done()

    def _temp_folder(self, place: str) -> control.TempPath:
        return control.TempPath(self._work.temp_folder(place))

    def _started(
        self, role: str, pid: int, command: list[str], env: dict[str, str] | None = None
    ) -> Done:
        self._work.add(role, pid, command, env)
        if role == "raylet":
            self._ray_node_id = ray_node.node_id(command)
            REAL.spawn("recording that Ray is up", self._record.note, ray_up=True)
        return Done()

    def _autoscaler_failed(self, error_text: str) -> Done:
        self._work.autoscaler_failed(error_text)
        return Done()

    def _utilisation(self) -> control.Utilisation:
        return control.Utilisation(self._watcher.utilisation() if self._watcher else None)

    def _memory(self) -> control.NodesMemory:
        host = limits.memory_use(limits.limited_groups())
        gpus = self._watcher.memory() if self._watcher else (0, 0)
        return control.NodesMemory(*host, *gpus)

    def _stop_ray(self, force: bool) -> Done:
        ends_node = not self._spec.is_head and self._node.up_at and self._ray_node_id
        self._ray_node_id = ""
        self._work.stop_ray(0 if force else self._timing.grace_s)
        self._record.note(ray_up=False, notice="")
        if ends_node:  # A moment later, so that the command that asked can finish.
            REAL.later(0.5, "ending the node", lambda: self._end("`ray stop` was run on it"))
        return Done()

    def _drain(self, deadline_s: float, reason: str) -> Done:
        deadline = time.monotonic() + deadline_s
        if deadline < self._drain_by:
            self._drain_by, self._drain_reason = deadline, reason
            self._wake_up()
            if self._ray_node_id and self._spec.launch.recipe:
                REAL.spawn("announcing a drain", self._announce_drain, reason)
        return Done()

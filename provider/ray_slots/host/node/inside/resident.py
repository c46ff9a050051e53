"""A container's own program. It starts a runner for each node, and cleans up if one is killed.

It has one thread, and forks for each request. So a node starts without the engine's help.
"""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass

from ray_slots.host.node.inside import runner
from ray_slots.host.state import grace, preloads, temp_folder
from ray_slots.protocol import contained, control, copying
from ray_slots.protocol.messages import Handlers
from ray_slots.system import bash, envvars, log, procs, programs
from ray_slots.system.errors import HostError
from ray_slots.system.files import Files

_REQUEST_S = 10


@dataclass
class _Node:
    request: contained.Begin
    lifeline: socket.socket  # With the GPU locks in it.
    occupancy: int
    kill_at: float = 0  # Once its runner has been killed: when what it left gets SIGKILL.


class _Resident:
    def __init__(self, listener: socket.socket) -> None:
        self._listener = listener
        self._children: dict[int, _Node | None] = {}  # By PID: runners, and those that answer.
        self._orphaned: list[_Node] = []
        self._asked: set[procs.Process] = set()
        self._paused: set[procs.Process] = set()
        self._wakeups, self._wake = os.pipe()

    def serve(self) -> None:
        procs.become_subreaper()
        os.set_blocking(self._wake, False)
        signal.set_wakeup_fd(self._wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        poller = select.poll()
        poller.register(self._wakeups, select.POLLIN)
        poller.register(self._listener, select.POLLIN)
        while True:
            ready = dict(poller.poll(100 if self._orphaned else None))
            try:
                if self._wakeups in ready:
                    os.read(self._wakeups, 4096)
                self._reap()
                self._end_orphans()
                if self._listener.fileno() in ready:
                    self._take(self._listener.accept()[0])
            except Exception:  # Our own trouble is no reason to end the nodes' work.
                log.crash("serving the container")
                time.sleep(0.1)

    def _take(self, connection: socket.socket) -> None:
        with connection, contextlib.suppress(ConnectionError):  # It only wanted a sign of life.
            connection.settimeout(_REQUEST_S)
            call = control.Call(connection)
            connection.settimeout(None)
            if request := call.read_if(contained.Begin):
                pid = self._fork(lambda: runner.run(request, connection))
                self._children[pid] = _Node(request, connection.dup(), call.fds[0])
            else:
                self._children[self._fork(lambda: call.answer(_handlers()))] = None

    def _fork(self, work: Callable[[], None]) -> int:
        if pid := os.fork():
            return pid
        code = 1
        try:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._listener.close()
            for node in filter(None, [*self._children.values(), *self._orphaned]):
                _let_go(node)
            work()
            code = 0
        except Exception:
            log.crash("a request in the container")
        finally:
            os._exit(code)

    def _reap(self) -> None:
        for pid, code in procs.reap_all().items():
            node = self._children.pop(pid, None)
            if node and code:
                node.kill_at = time.monotonic() + node.request.spec.settings.timing.grace_s
                self._orphaned.append(node)
            elif node:
                _release(node)

    def _end_orphans(self) -> None:
        """A runner adopts its node's orphans. So whatever we have adopted was a dead runner's."""
        if not self._orphaned:
            return
        # A process that forks and exits during a scan can hide from it, so look twice.
        left = self._strays() or self._strays()
        is_late = time.monotonic() > max(node.kill_at for node in self._orphaned)
        work = grace.single_out_work(left, self._paused)
        if not work & self._asked:  # A newcomer may be helping one that was asked to clean up.
            turn = work or left - self._paused or left
            procs.ask_to_end(turn - self._asked)
            self._asked |= turn
        for process in left if is_late else ():
            procs.send(process, signal.SIGKILL)
        self._asked &= left
        self._paused &= left
        while self._orphaned and not left:
            _release(self._orphaned.pop())

    def _strays(self) -> set[procs.Process]:
        """Not the preloads, which are adopted too, nor the forks that they made for others."""
        tree = procs.Tree()
        apart = {process.pid for process in tree.all if _is_from_preload(process.pid)}
        found = tree.below([os.getpid()], None, without={*self._children, *apart})
        scopes = (node.request.spec.scope for node in self._orphaned)
        return found.union(*(tree.marked(envvars.FORKED, scope, scope) for scope in scopes))


def _is_from_preload(pid: int) -> bool:
    scope = procs.variable(pid, envvars.SCOPE) or ""
    return scope.startswith(preloads.SCOPE_PREFIX) or bool(procs.variable(pid, envvars.FORKED))


def _let_go(node: _Node) -> None:
    os.close(node.occupancy)
    node.lifeline.close()


def _release(node: _Node) -> None:
    """Nothing of the node is left."""
    with log.failure("hand a node's folder back", OSError):
        temp_folder.release_to_host(node.request.spec.node)
    with log.failure("record that a node has gone", OSError):
        os.ftruncate(node.occupancy, 0)
    _let_go(node)


def _handlers() -> Handlers:
    handlers = Handlers()
    copying.serve(handlers, Files())
    handlers.add(contained.Probe, _probe)
    handlers.add(contained.MakeFolders, _make_folders)
    return handlers


def _probe(command: list[str], given: str, timeout_s: float) -> contained.ShellOutput:
    try:
        return contained.ShellOutput(*bash.output_of(command, given, timeout_s))
    except subprocess.TimeoutExpired:
        raise HostError(f"the container's shell has not answered in {timeout_s:.0f} s") from None


def _make_folders(folders: list[str]) -> contained.Missing:
    missing = []
    for folder in map(os.path.expanduser, folders):
        try:
            os.makedirs(folder, exist_ok=True)
        except PermissionError:
            missing.append(folder)
    return contained.Missing(tuple(missing), f"{os.getuid()}:{os.getgid()}")


def _remove_leftovers(share: str) -> None:
    """Of nodes that ended with the container. The host could not remove all that is ours."""
    for folder in glob.glob(os.path.join(glob.escape(share), f"*{temp_folder.LEFT}")):
        shutil.rmtree(folder, ignore_errors=True)


def main() -> None:
    socket_path, cluster_directory, *shares = sys.argv[1:]
    log.begin(cluster_directory, "a container")
    for folder in (*shares, programs.CODE_DIR):
        fcntl.flock(os.open(folder, os.O_RDONLY), fcntl.LOCK_SH)  # Which keeps cleaners away.
    for share in shares:
        _remove_leftovers(share)
    listener = control.listen_at(socket_path)
    if not (resident := os.fork()):
        _Resident(listener).serve()
    listener.close()
    # This one is the container's first process, and adopts what a user's `docker exec` leaves.
    signal.signal(signal.SIGTERM, lambda *_: os._exit(128 + signal.SIGTERM))
    while os.wait()[0] != resident:
        continue
    os._exit(1)

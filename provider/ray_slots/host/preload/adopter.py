"""A fork's parent. It stands to the fork as a supervisor does to a node's other processes.

It adopts the fork's orphans, and carries the node's mark, so the node finds all of them. It also
ties the fork to the stand-in that asked for it: signals go one way, and the exit code the other.
"""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
from collections.abc import Iterable

from ray_slots.host.preload import stand_in
from ray_slots.host.preload.proc_environ import ProcEnviron
from ray_slots.host.state import silent_peers
from ray_slots.protocol import control
from ray_slots.system import envvars, log, procs, programs

_TO_GROUP = (signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT, signal.SIGKILL)
_SILENT_PEERS_MS = 20_000


def fork_under(environ: ProcEnviron, unneeded: Iterable[socket.socket]) -> socket.socket:
    """This process becomes the adopter. The call returns in its child, with a line to it."""
    os.setsid()
    procs.become_subreaper()
    ours, theirs = socket.socketpair()
    if not (child := os.fork()):
        ours.close()
        os.setpgid(0, 0)
        return theirs
    try:
        for descriptor in (*unneeded, theirs):
            descriptor.close()
        for number in stand_in.PASSED_ON:
            signal.signal(number, signal.SIG_IGN)
        programs.set_name(procs.ADOPTER)
        _adopt(child, ours, environ)
    except Exception:
        log.crash("adopting a fork")
    finally:
        os._exit(0)


def _adopt(child: int, line: socket.socket, environ: ProcEnviron) -> None:
    try:
        marks, (descriptor,) = control.receive(line)
        environ.show(marks)
        caller = socket.socket(fileno=descriptor)
        caller.sendall(stand_in.READY)
        # Without this, the stand-in has given up waiting, and has become a Python itself.
        if caller.recv(1) == stand_in.GO:
            line.sendall(stand_in.GO)
            _relay(child, caller, marks[envvars.NODE_DIR])
    except OSError:  # The fork has stepped aside, or its caller has.
        pass
    line.close()
    with contextlib.suppress(ChildProcessError):  # None is left.
        while True:
            os.wait()


def _relay(child: int, caller: socket.socket, node_directory: str) -> None:
    """Until the fork has ended. It is not reaped before, so its number cannot change hands."""
    wakeups, wake = os.pipe2(os.O_NONBLOCK)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)
    poller = select.poll()
    poller.register(wakeups, select.POLLIN)
    poller.register(caller, select.POLLIN)
    while (code := procs.reap_all().get(child)) is None:
        ready = dict(poller.poll(_SILENT_PEERS_MS))
        if not ready:
            with log.failure("look for silent hosts", OSError):
                silent_peers.check_descendants(node_directory)
        if wakeups in ready:
            os.read(wakeups, 4096)
        if caller.fileno() in ready:
            numbers = b""
            with contextlib.suppress(OSError):  # A reset means the same as a close.
                numbers = caller.recv(64)
            if not numbers:  # The stand-in was killed.
                poller.unregister(caller)
            for number in numbers or [signal.SIGKILL]:
                leads = number in _TO_GROUP and os.getpgid(child) == child
                (os.killpg if leads else os.kill)(child, number)
    caller.sendall(str(code).encode() + b"\n")
    caller.close()

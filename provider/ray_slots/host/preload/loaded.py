"""The loaded process. It does the imports, and then always has one fork waiting for a caller."""

from __future__ import annotations

import faulthandler
import os
import signal
import socket
import sys
from collections.abc import Callable

from ray_slots.host.preload import adopter
from ray_slots.host.preload.contents import Contents
from ray_slots.host.preload.fork import Fork
from ray_slots.host.preload.proc_environ import ProcEnviron
from ray_slots.host.preload.spec import CannotFork, PreloadSpec, Progress
from ray_slots.host.state import preloads
from ray_slots.protocol import control
from ray_slots.protocol.codec import decode, encode
from ray_slots.system import locks, log, procs, programs

_CHECK_S = 30.0


def main() -> None:
    procs.end_with_parent()
    environ, keeper = ProcEnviron(), socket.socket(fileno=os.dup(0))
    with open(os.devnull) as null:
        os.dup2(null.fileno(), 0)
    spec = decode(PreloadSpec, control.receive(keeper)[0])
    programs.set_name(f"preload {spec.preload.name}")
    log.begin(spec.host_directory, f"preload {spec.preload.name}")

    def tell(progress: Progress) -> None:
        control.send(keeper, encode(progress))

    faulthandler.register(signal.SIGUSR1)
    contents = Contents(spec, tell)
    faulthandler.unregister(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
    try:
        contents.require_current()
        listener = locks.take(preloads.Folder(spec.host_directory, spec.preload.name).scope)
        if not listener:
            raise CannotFork("another process has its socket")
        listener.listen(128)
        tell(Progress())
        program = _serve(listener, keeper, contents, environ)
    except CannotFork as reason:
        tell(Progress(failure=f"{reason}; it is loaded again"))
        os._exit(0)
    log.end()
    program()  # From here, so that it ends as any Python program does.


def _serve(
    listener: socket.socket, keeper: socket.socket, contents: Contents, environ: ProcEnviron
) -> Callable[[], None]:
    """Returns only in a fork, with what that is to run."""
    while True:
        ours, theirs = socket.socketpair()  # Each end closes to tell the other that it has gone.
        sys.stdout.flush()
        sys.stderr.flush()
        if not os.fork():
            keeper.close()
            ours.close()
            to_adopter = adopter.fork_under(environ, unneeded=(listener, theirs))
            return Fork(contents, environ, to_adopter).await_caller(listener, theirs)
        theirs.close()
        with ours:
            while not procs.readable(ours.fileno(), _CHECK_S):
                procs.reap_all()
                contents.require_current()
            if ours.recv(1):  # The fork has found it out of date.
                contents.require_current()
        procs.reap_all()

"""A preload's process. It does the imports, and then always has one fork waiting for a caller."""

from __future__ import annotations

import contextlib
import faulthandler
import os
import select
import signal
import socket
import sys
from collections.abc import Callable

from ray_slots.host.preload import adopter, fork
from ray_slots.host.preload.imports import Imports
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
        with contextlib.suppress(OSError):  # The keeper has gone, which is noticed below.
            control.send(keeper, encode(progress))

    faulthandler.register(signal.SIGUSR1)
    imports = Imports(spec, tell, keeper.fileno())
    faulthandler.unregister(signal.SIGUSR1)
    signal.signal(signal.SIGUSR1, signal.getsignal(signal.SIGUSR1))
    # From here on it ends when the keeper hangs up, so that it can tidy up first.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    procs.end_with_parent(False)
    program = None
    try:
        imports.require_current()
        listener = locks.take(preloads.PreloadFolder(spec.host_directory, spec.preload.name).scope)
        if not listener:
            raise CannotFork("another process has its socket")
        listener.listen(128)
        tell(Progress(single_use=imports.single_use or ""))
        program = _serve(listener, keeper, imports, environ, tell)
    except CannotFork as reason:
        tell(Progress(failure=f"{reason}; it is loaded again"))
    if not program and imports.single_use:
        imports.end_unused()
    if not program:
        os._exit(0)
    log.end()
    program()  # From here, so that it ends as any Python program does.


def _serve(
    listener: socket.socket,
    keeper: socket.socket,
    imports: Imports,
    environ: ProcEnviron,
    tell: Callable[[Progress], None],
) -> Callable[[], None] | None:
    """In a fork, this returns what it is to run."""
    while not procs.readable(keeper.fileno(), 0):
        ours, theirs = socket.socketpair()  # Each end closes to tell the other that it has gone.
        sys.stdout.flush()
        sys.stderr.flush()
        if not os.fork():
            keeper.close()
            ours.close()
            to_adopter = adopter.fork_under(environ, unneeded=(listener, theirs))
            return fork.Fork(imports, environ, to_adopter, theirs).await_caller(listener)
        theirs.close()
        with ours:
            while not (ready := select.select([ours, keeper], [], [], _CHECK_S)[0]):
                procs.reap_all()
                if imports.out_of_date():
                    break
                imports.keep_resident()
            if ours not in ready:
                ours.shutdown(socket.SHUT_WR)
            outcome = ours.recv(1)
        if outcome == fork.TAKEN:
            tell(Progress(is_used_up=True))
            os._exit(0)
        if outcome == fork.OUT_OF_DATE or not ready:
            imports.require_current()
        procs.reap_all()
    return None

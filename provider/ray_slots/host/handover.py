"""What a warm node's raylet runs in place of its first worker: it offers the job to the spare.

A task is waiting while this runs, so it imports only what costs nothing.
"""

from __future__ import annotations

import _socket
import marshal
import os
import resource
import sys

SOCKET = "spare"
_ANSWER_S = 1.0


def circumstances() -> str:
    """What has to be the same in two processes for one to stand in for the other."""
    with open("/proc/self/cgroup") as file:
        group = file.read()
    limits = [resource.getrlimit(n) for k, n in vars(resource).items() if k.startswith("RLIMIT_")]
    cpus = sorted(os.sched_getaffinity(0))
    return repr([sys.executable, sys.flags, sys.path[1:], os.getcwd(), group, cpus, limits])


def _accepted(spare: _socket.socket) -> bool:
    offer = marshal.dumps((os.getpid(), sys.argv, dict(os.environ), circumstances()), 2)
    streams = b"".join(number.to_bytes(4, sys.byteorder) for number in range(3))
    try:
        spare.settimeout(_ANSWER_S)
        spare.connect(os.path.join(os.path.dirname(sys.argv[0]), SOCKET))
        spare.sendmsg([offer], [(_socket.SOL_SOCKET, _socket.SCM_RIGHTS, streams)])
        # Without our last word, a spare that answers too late does nothing.
        return bool(spare.recv(1) and spare.send(b"y"))
    except OSError:
        return False


def main(script: str) -> None:
    """`sys.argv[0]` is the file that called this, and `script` is Ray's that it stands for."""
    os.symlink(script, staging := f"{sys.argv[0]}.{os.getpid()}")
    os.replace(staging, sys.argv[0])  # Every later worker starts as if we were not here.
    spare = _socket.socket(_socket.AF_UNIX, _socket.SOCK_SEQPACKET)
    if not _accepted(spare):
        os.execv(sys.executable, [sys.executable, *getattr(sys, "orig_argv", ["", *sys.argv])[1:]])
    # The raylet may signal this PID for as long as the worker lives, so it has to stay taken.
    spare.settimeout(None)
    os.dup2(spare.fileno(), 0)
    try:
        os.execvp("cat", ["cat"])
    except OSError:
        spare.recv(1)

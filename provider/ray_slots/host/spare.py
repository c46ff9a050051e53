"""A warm node's first worker, started ahead: a Python that has imported Ray and waits.

It has no way to work but through its node's raylet, which exists only once the GPUs are locked.
It takes the raylet's first start if it would be the very same process, and otherwise exits.
"""

from __future__ import annotations

import contextlib
import importlib
import marshal
import os
import runpy
import socket
import sys
from pathlib import Path

from ray_slots import ray_private
from ray_slots.host import handover, store

_OFFER_BYTES = 2**22


def _installed(folders: list[str]) -> list[int | None]:
    """Changes when a package is added to, or removed from, a folder that imports come from."""
    return [os.stat(each).st_mtime_ns if os.path.exists(each) else None for each in folders]


def _adopt(pid: int, streams: list[int]) -> None:
    """Take on what the raylet gave to the process that it started."""
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    with contextlib.suppress(OSError):
        os.setpgid(0, 0 if os.getpgid(pid) == pid else os.getpgid(pid))
    with contextlib.suppress(OSError):
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{pid}/oom_score_adj").read_text())


class Spare:
    def __init__(self) -> None:
        """Make this before anything of Ray is imported."""
        self._env, self._folders = dict(os.environ), sys.path[1:]
        self._before = handover.circumstances(), _installed(self._folders)

    def serve(self, listener: socket.socket, script: str, log_path: str) -> None:
        with listener:
            caller = listener.accept()[0]
        try:
            reason = self._take_over(caller)
        except (OSError, EOFError):
            reason = "the spare answered too late"
        if reason:
            store.append(log_path, f"The first worker starts afresh: {reason}.\n".encode())
            os._exit(0)
        caller.detach()  # Stays open until this process ends.
        importlib.invalidate_caches()
        runpy.run_path(script, run_name="__main__")

    def _take_over(self, caller: socket.socket) -> str | None:
        """Why not, if not."""
        offer, streams, _, _ = socket.recv_fds(caller, _OFFER_BYTES, 3)
        pid, sys.argv, env, circumstances = marshal.loads(offer)
        changed = {name for name, _ in env.items() ^ self._env.items()}
        if differing := ray_private.worker_differences(changed, sys.argv):
            return f"it has its own {', '.join(differing)}"
        if (circumstances, _installed(self._folders)) != self._before:
            return "the installed packages or the limits have changed"
        if not (caller.send(b"y") and caller.recv(1)):
            raise EOFError
        for name in changed:
            os.environ.pop(name, None)
        os.environ.update({name: env[name] for name in changed & env.keys()})
        _adopt(pid, streams)
        return None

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
import select
import socket
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

from ray_slots import ray_private
from ray_slots.host import handover, procs, store

_IMPORTS_S = 30
_OFFER_BYTES = 2**22


def start(directory: str, log_path: str) -> tuple[str, str]:
    """Start a spare. Returns Ray's script for workers, and the one to use in its place."""
    script = ray_private.worker_script()
    ours = os.path.join(directory, os.path.basename(script))
    call = (
        f"import sys; sys.path[0] = {procs.CODE_DIR!r}\n"
        f"from ray_slots.host.handover import main; main({script!r})\n"
    )
    store.write_private(ours, call.encode())
    run = f"import sys; sys.path[0] = {os.path.dirname(script)!r}; import {__name__} as s; s.main()"
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    with listener, open(store.open_log(log_path), "wb") as log:
        listener.bind(os.path.join(directory, handover.SOCKET))
        listener.listen()
        process = subprocess.Popen(
            [sys.executable, "-c", run, script],
            stdin=listener.fileno(),
            stdout=subprocess.PIPE,
            stderr=log,
            env={**ray_private.WORKER_DEFAULTS, **os.environ},
        )
    assert process.stdout
    with process.stdout as ready:
        select.select([ready], [], [], _IMPORTS_S)
    return script, ours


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


def _decline(reason: str) -> NoReturn:
    print(f"The first worker starts afresh: {reason}.", file=sys.stderr, flush=True)
    os._exit(0)


def main() -> None:
    script, env, folders = sys.argv[1], dict(os.environ), sys.path[1:]
    before = handover.circumstances(), _installed(folders)
    ray_private.import_for_worker(script)
    os.dup2(2, 1)  # Closes the pipe, which says that we are ready.
    with socket.socket(fileno=os.dup(0)) as listener:
        caller = listener.accept()[0]
    try:
        offer, streams, _, _ = socket.recv_fds(caller, _OFFER_BYTES, 3)
        pid, sys.argv, wanted, circumstances = marshal.loads(offer)
        changed = {name for name, _ in wanted.items() ^ env.items()}
        if differing := ray_private.worker_differences(changed, sys.argv):
            _decline(f"it has its own {', '.join(differing)}")
        if (circumstances, _installed(folders)) != before:
            _decline("the installed packages or the limits have changed")
        if not (caller.send(b"y") and caller.recv(1)):
            raise EOFError
    except (OSError, EOFError):
        _decline("the spare answered too late")
    for name in changed:
        os.environ.pop(name, None)
    os.environ.update({name: wanted[name] for name in changed & wanted.keys()})
    caller.detach()  # Stays open until this process ends.
    _adopt(pid, streams)
    importlib.invalidate_caches()
    runpy.run_path(script, run_name="__main__")

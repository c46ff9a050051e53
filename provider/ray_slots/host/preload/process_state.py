"""Giving a fork what the kernel gave to its stand-in, and would have given to a fresh Python."""

from __future__ import annotations

import contextlib
import io
import os
import resource
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from ray_slots.host.preload import stand_in
from ray_slots.host.preload.spec import CannotFork
from ray_slots.system import store

_FIXED = ("Uid", "Gid", "Groups", "NoNewPrivs", "Seccomp", "CapEff")
_LIMITS = {value for name, value in vars(resource).items() if name.startswith("RLIMIT_")}


def _status(pid: int) -> dict[str, str]:
    return dict(line.split(":", 1) for line in store.text(f"/proc/{pid}/status").splitlines())


def _place(pid: int) -> list[object]:
    """What no process can change for itself."""
    spaces = [os.readlink(f"/proc/{pid}/ns/{kind}") for kind in ("mnt", "net", "pid", "user")]
    return [*spaces, store.text(f"/proc/{pid}/cgroup"), *map(_status(pid).get, _FIXED)]


def take_on(pid: int) -> None:
    if not pid or _place(pid) != _place(os.getpid()):
        raise CannotFork("it has another user, control group or container than the preload")
    status = _status(pid)
    try:
        for limit in _LIMITS:
            resource.setrlimit(limit, resource.prlimit(pid, limit))
        os.setpriority(os.PRIO_PROCESS, 0, os.getpriority(os.PRIO_PROCESS, pid))
    except (ValueError, PermissionError):
        raise CannotFork("it has higher limits or a higher priority than the preload") from None
    os.sched_setaffinity(0, os.sched_getaffinity(pid))
    os.chdir(f"/proc/{pid}/cwd")
    os.umask(int(status["Umask"], 8))
    blocked, ignored = (int(status[key], 16) << 1 for key in ("SigBlk", "SigIgn"))
    signal.pthread_sigmask(signal.SIG_SETMASK, [n for n in range(1, 65) if blocked >> n & 1])
    for number in stand_in.PASSED_ON:
        if ignored >> number & 1:
            signal.signal(number, signal.SIG_IGN)
        elif signal.getsignal(number) is signal.SIG_IGN:
            is_interrupt = number == signal.SIGINT
            signal.signal(number, signal.default_int_handler if is_interrupt else signal.SIG_DFL)
    with contextlib.suppress(OSError):  # Some sandboxes have no such file.
        Path("/proc/self/oom_score_adj").write_text(Path(f"/proc/{pid}/oom_score_adj").read_text())


def require_plain_streams(pid: int, streams: Sequence[int]) -> None:
    if any(map(os.isatty, streams)):
        raise CannotFork("it runs in a terminal")
    if len(os.listdir(f"/proc/{pid}/fd")) > len(streams) + 1:  # The one more is its call to us.
        raise CannotFork("it has been given more files than its three streams")


def take_streams(streams: Sequence[int], unbuffered: bool) -> None:
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    for name, number in (("stdout", 1), ("stderr", 2)) if unbuffered else ():
        old = getattr(sys, f"__{name}__")
        old.reconfigure(line_buffering=True)  # A logger may have kept it.
        raw = io.FileIO(number, "w", closefd=False)
        new = io.TextIOWrapper(raw, old.encoding, old.errors, write_through=True)
        if getattr(sys, name) is old:
            setattr(sys, name, new)

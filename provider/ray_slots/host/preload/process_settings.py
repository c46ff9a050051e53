"""What the kernel gave to a stand-in, and would have given a fresh Python. A fork takes it on."""

from __future__ import annotations

import contextlib
import io
import os
import resource
import signal
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ray_slots.host.preload import callers
from ray_slots.host.preload.spec import CannotFork
from ray_slots.policy import forking
from ray_slots.system import store

FOLDER, INPUT = "working folder", "standard input"
_FIXED = ("Uid", "Gid", "Groups", "NoNewPrivs", "Seccomp", "CapEff")
_LIMITS = {name: value for name, value in vars(resource).items() if name.startswith("RLIMIT_")}
_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_WRITERS: dict[str, Any] = {
    FOLDER: os.chdir,
    "umask": os.umask,
    "set of CPUs": lambda cpus: os.sched_setaffinity(0, cpus),
    "priority": lambda nice: os.setpriority(os.PRIO_PROCESS, 0, nice),
    "signal mask": lambda blocked: signal.pthread_sigmask(signal.SIG_SETMASK, blocked),
    "OOM score": lambda text: Path("/proc/self/oom_score_adj").write_text(text),
    **{name: lambda pair, n=n: resource.setrlimit(n, pair) for name, n in _LIMITS.items()},
}


def _status(pid: int) -> dict[str, str]:
    return dict(line.split(":", 1) for line in store.text(f"/proc/{pid}/status").splitlines())


def _signals(mask: str) -> set[int]:
    return {number for number in _SIGNALS if int(mask, 16) >> number - 1 & 1}


def _read(pid: int) -> dict[str, object]:
    status = _status(pid)
    return {
        FOLDER: os.readlink(f"/proc/{pid}/cwd"),
        INPUT: os.readlink(f"/proc/{pid}/fd/0"),
        "umask": int(status["Umask"], 8),
        "set of CPUs": os.sched_getaffinity(pid),
        "priority": os.getpriority(os.PRIO_PROCESS, pid),
        "signal mask": _signals(status["SigBlk"]),
        "OOM score": store.text(f"/proc/{pid}/oom_score_adj"),
        **{name: resource.prlimit(pid, number) for name, number in _LIMITS.items()},
    }


def _place(pid: int) -> list[object]:
    """What no process can change for itself."""
    spaces = [os.readlink(f"/proc/{pid}/ns/{kind}") for kind in ("mnt", "net", "pid", "user")]
    groups = forking.without_login(store.text(f"/proc/{pid}/cgroup"))
    return [*spaces, groups, *map(_status(pid).get, _FIXED)]


class ProcessSettings:
    """Make this before the imports."""

    def __init__(self) -> None:
        self.before = _read(os.getpid())
        self.users: dict[str, str] = {}  # By setting: who has read or changed it.
        self._handlers = {number: signal.getsignal(number) for number in _SIGNALS}
        self._spies = [
            callers.Spy(os, "getcwd", lambda _: self._note(FOLDER)),
            callers.Spy(os, "umask", lambda *_: self._note("umask")),
            callers.Spy(os, "nice", lambda *_: self._note("priority")),
            callers.Spy(os, "sched_getaffinity", lambda *_: self._note("set of CPUs")),
            callers.Spy(resource, "getrlimit", self._note_limit),
            callers.Spy(resource, "setrlimit", self._note_limit),
        ]

    def _note_limit(self, _: object, number: int, *rest: object) -> None:
        self._note(next(name for name, limit in _LIMITS.items() if limit == number))

    def _note(self, name: str) -> None:
        if callers.importer().is_own and callers.stack()[0].module != "tempfile":
            self.users.setdefault(name, callers.caller().place)

    def stop(self) -> None:
        for spy in self._spies:
            spy.remove()
        self._after = _read(os.getpid())
        changed = (name for name, value in self._after.items() if value != self.before[name])
        self.users = {**dict.fromkeys(changed, "a module"), **self.users}
        now = ((number, signal.getsignal(number)) for number in _SIGNALS)
        self._handlers = {
            number: setting for number, setting in now if setting != self._handlers[number]
        }

    def take_on(self, pid: int, folder: str) -> None:
        """In a fork. What the imports have changed stays, as they would have changed it there."""
        if not pid or _place(pid) != _place(os.getpid()):
            raise CannotFork("it has another user, control group or container than the preload")
        wanted, own = {**_read(pid), FOLDER: folder}, _read(os.getpid())
        if reason := forking.setting_obstacle(self.before, self.users, wanted):
            raise CannotFork(reason)
        for name, write in _WRITERS.items():
            if (value := (self._after if name in self.users else wanted)[name]) != own[name]:
                try:
                    write(value)
                except (ValueError, OSError):
                    raise CannotFork(f"the preload cannot take on its {name}") from None
        for number in _signals(_status(pid)["SigIgn"]) - self._handlers.keys():
            signal.signal(number, signal.SIG_IGN)

    def set_handlers_again(self) -> None:
        """As an import would, after those of Ray or of a server."""
        for number, handler in self._handlers.items():
            with contextlib.suppress(ValueError, TypeError):  # Only the main thread can.
                signal.signal(number, handler)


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

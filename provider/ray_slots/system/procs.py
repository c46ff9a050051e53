"""Finding and ending the processes that a node started, and no others."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import select
import signal
import time
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from ray_slots.system import programs, store
from ray_slots.system.envvars import FORKED, SCOPE

ADOPTER = "adopter"  # Its name.
STAND_INS = "stand-ins"  # The folder, in a node's, of the programs that ask for a fork.
_PR_SET_PDEATHSIG, _PR_SET_CHILD_SUBREAPER = 1, 36
_PIDFD_SEND_SIGNAL, _PIDFD_OPEN, _PIDFD_GETFD = 424, 434, 438  # On x86-64, Arm and POWER alike.
_SIGKILL_S = 10
_libc = ctypes.CDLL(None, use_errno=True)


class Process(NamedTuple):
    """A PID alone may name a stranger by the time it is used; with its start time it cannot."""

    pid: int
    started: int


def readable(descriptor: int, timeout_s: float | None) -> bool:
    poller = select.poll()
    poller.register(descriptor, select.POLLIN)
    return bool(poller.poll(timeout_s and timeout_s * 1000))


def become_subreaper() -> None:
    """Orphaned descendants become our children instead of init's, so none can slip away."""
    if _libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError(ctypes.get_errno(), "cannot become a child subreaper")


def end_with_parent(is_on: bool = True) -> None:
    """This does not pass to a fork."""
    _libc.prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL) if is_on else 0, 0, 0, 0)


def end_at_once_on_sigterm() -> None:
    """From any thread, unlike `signal.signal`."""
    _libc.signal(int(signal.SIGTERM), None)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])


def reap_all() -> dict[int, int]:
    """The exit codes of the children that have ended, by PID."""
    codes = {}
    with contextlib.suppress(ChildProcessError):  # None is left.
        while (result := os.waitpid(-1, os.WNOHANG))[0]:
            if not os.WIFSTOPPED(result[1]):  # One that is traced reports that too.
                codes[result[0]] = os.waitstatus_to_exitcode(result[1])
    return codes


def _inspect(pid: int) -> tuple[Process, int] | None:
    """A living process and its parent's PID."""
    try:
        with open(f"/proc/{pid}/stat", "rb") as file:
            fields = file.read().rpartition(b")")[2].split()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return None  # Any other error, such as a lack of memory, is no sign that it has gone.
    # A process whose first thread has ended looks dead while its other threads work on.
    if not fields or (fields[0] in b"ZX" and int(fields[17]) <= 1):
        return None
    return Process(pid, int(fields[19])), int(fields[1])


def identify(pid: int) -> Process | None:
    found = _inspect(pid)
    return found[0] if found else None


def alive(process: Process) -> bool:
    return identify(process.pid) == process


def first_in_namespace(pid: int) -> Process | None:
    """Its PID namespace's first process, which ends last. In our own namespace, `pid` itself."""
    while found := _inspect(pid):
        inner = re.search(r"(?m)^NSpid:\t.*\t(\d+)$", store.text(f"/proc/{pid}/status"))
        if not inner or inner[1] == "1":
            return found[0]
        pid = found[1]
    return None


def words(pid: int, name: str) -> list[str]:
    """A process's `cmdline` or `environ`. Empty if it has gone, or is not ours to read."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return os.fsdecode(file.read()).removesuffix("\0").split("\0")
    except OSError:
        return []


def command_line(process: Process) -> str:
    return os.fsencode(" ".join(words(process.pid, "cmdline"))).decode(errors="replace")


def variable(pid: int, name: str) -> str | None:
    prefix = f"{name}="
    values = (pair[len(prefix) :] for pair in words(pid, "environ") if pair.startswith(prefix))
    return next(values, None)


def open_files(process: Process) -> dict[int, str]:
    """What each of its descriptors names."""
    found, folder = {}, f"/proc/{process.pid}/fd"
    with contextlib.suppress(OSError):  # It has gone, or is not ours to read.
        for number in os.listdir(folder):
            with contextlib.suppress(FileNotFoundError):  # Closed meanwhile.
                found[int(number)] = os.readlink(f"{folder}/{number}")
    return found


def copy_of_descriptor(process: Process, number: int) -> int:
    """This takes Linux 5.6, and the right to trace the process."""
    handle = _libc.syscall(_PIDFD_OPEN, process.pid, 0)
    copy: int = _libc.syscall(_PIDFD_GETFD, handle, number, 0)
    error = ctypes.get_errno()
    if handle >= 0:
        os.close(handle)
    if copy < 0:
        raise OSError(error, f"cannot reach into process {process.pid}: {os.strerror(error)}")
    return copy


class Tree:
    """The process table at one moment."""

    def __init__(self) -> None:
        self.all: list[Process] = []
        self._children: dict[int, list[Process]] = {}
        for name in os.listdir("/proc"):
            if name.isdigit() and (found := _inspect(int(name))):
                self.all.append(found[0])
                self._children.setdefault(found[1], []).append(found[0])

    def below(
        self, pids: Iterable[int], scope: str | None, without: Collection[int] = ()
    ) -> set[Process]:
        """Descendants, without other nodes: the head is an ancestor of its host's workers."""
        found: set[Process] = set()
        parents = list(pids)
        while parents:
            for child in self._children.get(parents.pop(), ()):
                is_ours = scope is None or variable(child.pid, SCOPE) in (None, scope)
                if is_ours and child not in found and child.pid not in without:
                    found.add(child)
                    parents.append(child.pid)
        return found

    def of_node(self, root: int, scope: str) -> set[Process]:
        """A supervisor's descendants, and the forks that its node has had from a preload."""
        return self.below([root], scope) | self.marked(FORKED, scope, scope)

    def marked(self, name: str, value: str, scope: str) -> set[Process]:
        """This user's processes that carry a variable, with their descendants."""
        roots = {
            process
            for process in self.all
            if variable(process.pid, name) == value and _ours(process)
        }
        return roots | self.below((root.pid for root in roots), scope)


def tracker(
    name: str, value: str, scope: str, known: Iterable[Process] = ()
) -> Callable[[], set[Process]]:
    """Finds marked processes and remembers them: an unmarked child can outlive its parent."""
    seen = set(known)

    def find() -> set[Process]:
        seen.update(Tree().marked(name, value, scope))
        return set(filter(alive, seen))

    return find


def is_adopter(process: Process) -> bool:
    return words(process.pid, "cmdline")[:1] == [programs.TITLE_PREFIX + ADOPTER]


def attends_a_fork(process: Process) -> bool:
    """A stand-in or an adopter. Each ends by itself after the fork, which gets its own signals."""
    line = words(process.pid, "cmdline")
    is_stand_in = "".join(line[1:2]).startswith("-IS") and f"/{STAND_INS}/" in "".join(line[2:3])
    return is_stand_in or is_adopter(process)


def _ours(process: Process) -> bool:
    try:
        return os.stat(f"/proc/{process.pid}").st_uid == os.getuid()
    except OSError:
        return False


def send(process: Process, number: int) -> None:
    # By number, because conda's and uv's Pythons are built without `os.pidfd_open`.
    handle = _libc.syscall(_PIDFD_OPEN, process.pid, 0)
    try:
        if not alive(process):  # Checked with the handle open, so the PID cannot change hands.
            return
        if handle < 0 or _libc.syscall(_PIDFD_SEND_SIGNAL, handle, number, None, 0):
            _send_by_pid(process, number)
    finally:
        if handle >= 0:
            os.close(handle)


def _send_by_pid(process: Process, number: int) -> None:
    """For Linux before 5.3, and for sandboxes that forbid pidfds."""
    # Gone, or left for the caller to report.
    with contextlib.suppress(ProcessLookupError, PermissionError):
        if alive(process):
            os.kill(process.pid, number)


def ask_to_end(processes: Iterable[Process], number: int = signal.SIGTERM) -> None:
    """The oldest first. A parent that sees its child end may leave without its own clean-up."""
    for process in sorted(processes, key=lambda process: (process.started, process.pid)):
        send(process, number)
        send(process, signal.SIGCONT)  # A stopped process cannot act on SIGTERM.


def end(
    find: Callable[[], set[Process]],
    grace_s: float,
    log_path: str = os.devnull,
    ask: int = signal.SIGTERM,
) -> set[Process]:
    """SIGTERM, the grace period, SIGKILL. Returns what survives even that."""
    kill_at = time.monotonic() + grace_s
    asked: set[Process] = set()
    killed: set[Process] = set()
    pause = 0.005
    # A process that forks and exits during a scan can hide from it, so look twice.
    while left := find() or find():
        now = time.monotonic()
        working = {process for process in left if not attends_a_fork(process)}
        if now >= kill_at + _SIGKILL_S:
            break
        if now >= kill_at:
            for process in working - killed if grace_s else ():
                note = f"--- SIGKILL after the grace period: {command_line(process)[:200]}\n"
                store.append(log_path, note.encode())
            for process in working or left:
                send(process, signal.SIGKILL)
            killed |= left
        elif not working & asked:  # A newcomer may be helping one that was asked to clean up.
            ask_to_end(working - asked, ask)
            asked |= working
        time.sleep(pause)
        pause = min(pause * 1.5, 0.1)
    return left

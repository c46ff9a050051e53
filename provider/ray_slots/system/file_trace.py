"""Following, by ptrace, which files another process uses. Compiled code cannot get round that."""

from __future__ import annotations

import contextlib
import ctypes
import enum
import os
import signal
import struct
from collections.abc import Iterator
from typing import NamedTuple

from ray_slots.system import store

_SYSCALL, _SEIZE, _INTERRUPT, _GET_SYSCALL_INFO = 24, 0x4206, 0x4207, 0x420E
_OPTIONS = 0b1111  # Mark the stops at system calls, and follow threads and children.
_AT_SYSCALL, _ANY_THREAD, _ENTRY, _AT_FDCWD = signal.SIGTRAP | 0x80, 0x40000000, 1, -100
_PR_SET_PTRACER = 0x59616D61
_INFO = struct.Struct("B23xQ6q")  # Entry or exit, the call's number, and its arguments.
_libc = ctypes.CDLL(None, use_errno=True)
_libc.ptrace.argtypes = ctypes.c_long, ctypes.c_long, ctypes.c_void_p, ctypes.c_void_p


class AccessKind(enum.Enum):
    READ = "read"  # Or look at.
    LIST = "list"
    APPEND = "append"
    CHANGE = "change"
    READ_INPUT = "read the standard input"


# Each call's number on x86-64 and on Arm, and which of its arguments are paths. Where the first
# is not, each path follows its folder's descriptor. None: the flags after the path say the use.
_CALLS: dict[str, tuple[int, int | None, tuple[int, ...], AccessKind | None]] = {
    "read": (0, 63, (), AccessKind.READ_INPUT),
    "open": (2, None, (0,), None),
    "openat": (257, 56, (1,), None),
    "openat2": (437, 437, (1,), AccessKind.READ),
    "stat": (4, None, (0,), AccessKind.READ),
    "lstat": (6, None, (0,), AccessKind.READ),
    "newfstatat": (262, 79, (1,), AccessKind.READ),
    "statx": (332, 291, (1,), AccessKind.READ),
    "access": (21, None, (0,), AccessKind.READ),
    "faccessat": (269, 48, (1,), AccessKind.READ),
    "faccessat2": (439, 439, (1,), AccessKind.READ),
    "readlink": (89, None, (0,), AccessKind.READ),
    "readlinkat": (267, 78, (1,), AccessKind.READ),
    "execve": (59, 221, (0,), AccessKind.READ),
    "creat": (85, None, (0,), AccessKind.CHANGE),
    "truncate": (76, 45, (0,), AccessKind.CHANGE),
    "mkdir": (83, None, (0,), AccessKind.CHANGE),
    "mkdirat": (258, 34, (1,), AccessKind.CHANGE),
    "rmdir": (84, None, (0,), AccessKind.CHANGE),
    "unlink": (87, None, (0,), AccessKind.CHANGE),
    "unlinkat": (263, 35, (1,), AccessKind.CHANGE),
    "rename": (82, None, (0, 1), AccessKind.CHANGE),
    "renameat": (264, 38, (1, 3), AccessKind.CHANGE),
    "renameat2": (316, 276, (1, 3), AccessKind.CHANGE),
    "link": (86, None, (0, 1), AccessKind.CHANGE),
    "linkat": (265, 37, (1, 3), AccessKind.CHANGE),
    "symlink": (88, None, (0, 1), AccessKind.CHANGE),
    "symlinkat": (266, 36, (2,), AccessKind.CHANGE),
}
_BY_NUMBER: dict[str, dict[int | None, tuple[tuple[int, ...], AccessKind | None]]] = {
    "x86_64": {call[0]: call[2:] for call in _CALLS.values()},
    "aarch64": {call[1]: call[2:] for call in _CALLS.values()},
}


# These read the set of CPUs, change it or hand it on: sched_[sg]etaffinity, clone and fork.
_SEE_CPUS = {"x86_64": {203, 204, 56, 57, 58, 435}, "aarch64": {122, 123, 220, 435}}
_CALLS_ON_ONE_CPU = 1000  # The kernel then gets a chance to find a better one.


class _OneCpu:
    """The two processes take turns. Waking each other across CPUs would treble an import's time."""

    def __init__(self, pid: int) -> None:
        self._pid, self._calls = pid, 0
        self._own, self._theirs = os.sched_getaffinity(0), set[int]()
        self._seeing = _SEE_CPUS[os.uname().machine]

    def before(self, call: int) -> None:
        self._calls += 1
        if call in self._seeing or not self._calls % _CALLS_ON_ONE_CPU:
            self.close()
        elif not self._theirs:
            self._theirs = os.sched_getaffinity(self._pid)
            cpu = int(store.text(f"/proc/{self._pid}/stat").rpartition(")")[2].split()[36])
            for pid in (self._pid, 0):
                os.sched_setaffinity(pid, [cpu])

    def close(self) -> None:
        if self._theirs:
            os.sched_setaffinity(self._pid, self._theirs)
            os.sched_setaffinity(0, self._own)
            self._theirs = set()


class FileAccess(NamedTuple):
    thread: int
    use: AccessKind
    path: str = ""  # Absolute.
    relative: str = ""  # As it was given, if that was from the working folder.


def allow(tracer: int) -> None:
    """Ubuntu lets a process trace only its descendants, unless it is named like this."""
    _libc.prctl(_PR_SET_PTRACER, tracer, 0, 0, 0)


def attach(pid: int) -> None:
    """The process is let go when this one ends."""
    if (machine := os.uname().machine) not in _BY_NUMBER:
        raise OSError(f"the system calls of {machine} are not known")
    if _libc.ptrace(_SEIZE, pid, 0, _OPTIONS) or _libc.ptrace(_INTERRUPT, pid, 0, 0):
        raise OSError(f"ptrace: {os.strerror(ctypes.get_errno())}")
    os.waitpid(pid, _ANY_THREAD)
    if _libc.ptrace(_GET_SYSCALL_INFO, pid, 0, 0) < 0:
        raise OSError("that takes Linux 5.3")
    _libc.ptrace(_SYSCALL, pid, 0, 0)


def accesses(pid: int) -> Iterator[FileAccess]:
    """Of the process and all that it starts. Each waits, undone, until the next is asked for."""
    with contextlib.closing(_OneCpu(pid)) as one_cpu:
        yield from _accesses(pid, one_cpu)


def _accesses(pid: int, one_cpu: _OneCpu) -> Iterator[FileAccess]:
    calls, info = _BY_NUMBER[os.uname().machine], ctypes.create_string_buffer(_INFO.size)
    while True:
        thread, status = os.waitpid(-1, _ANY_THREAD)
        if not os.WIFSTOPPED(status):
            if thread == pid:
                return
            continue
        number = os.WSTOPSIG(status)
        if number == _AT_SYSCALL and _libc.ptrace(_GET_SYSCALL_INFO, thread, len(info), info) > 0:
            moment, call, *arguments = _INFO.unpack(info)
            if moment == _ENTRY and thread == pid:
                one_cpu.before(call)
            if moment == _ENTRY and call in calls:
                # It has given a bad address or descriptor, or has just been killed.
                with contextlib.suppress(OSError, OverflowError):
                    yield from _described(thread, arguments, *calls[call])
        is_signal = number != _AT_SYSCALL and not status >> 16
        _libc.ptrace(_SYSCALL, thread, 0, number if is_signal else 0)


def _described(
    thread: int, arguments: list[int], places: tuple[int, ...], use: AccessKind | None
) -> Iterator[FileAccess]:
    if use is AccessKind.READ_INPUT and arguments[0] == 0:
        yield FileAccess(thread, use)
    for place in places:
        with open(f"/proc/{thread}/mem", "rb", buffering=0) as memory:
            text = os.pread(memory.fileno(), 4096, arguments[place]).partition(b"\0")[0]
        if not (given := os.fsdecode(text)):  # It asks about a descriptor.
            continue
        kind = use or _use_of(arguments[place + 1])
        if os.path.isabs(given):
            yield FileAccess(thread, kind, given)
            continue
        descriptor = ctypes.c_int(arguments[place - 1]).value if places[0] else _AT_FDCWD
        from_cwd = descriptor == _AT_FDCWD
        folder = os.readlink(f"/proc/{thread}/{'cwd' if from_cwd else f'fd/{descriptor}'}")
        yield FileAccess(thread, kind, os.path.join(folder, given), given if from_cwd else "")


def _use_of(flags: int) -> AccessKind:
    if flags & os.O_TMPFILE == os.O_TMPFILE:
        return AccessKind.READ
    if flags & os.O_DIRECTORY:
        return AccessKind.LIST
    if flags & os.O_APPEND:
        return AccessKind.APPEND
    return AccessKind.CHANGE if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else AccessKind.READ

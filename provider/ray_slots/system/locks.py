"""Host-wide locks, as names in Linux's abstract socket namespace.

Every user shares that namespace, and it has no files to plant, delete or run out of room for.
A name is held for exactly as long as some process has its descriptor.
"""

from __future__ import annotations

import errno
import socket
from collections.abc import Iterable

PREFIX = "ray-slots/"
_LONGEST = 107


def address(name: str) -> bytes:
    return f"\0{PREFIX}{name}".encode()[:_LONGEST]


def take(name: str, kind: int = socket.SOCK_STREAM) -> socket.socket | None:
    lock = socket.socket(socket.AF_UNIX, kind)
    try:
        lock.bind(address(name))
    except OSError as error:
        lock.close()
        if error.errno != errno.EADDRINUSE:
            raise
        return None
    return lock


def name_of(lock: socket.socket) -> str:
    return str(lock.getsockname().decode(errors="replace")).removeprefix(f"\0{PREFIX}")


def take_all(names: Iterable[str]) -> list[socket.socket] | None:
    """All or nothing. Rivals try in the same order, so one of them wins."""
    taken: list[socket.socket] = []
    for name in sorted(names):
        lock = take(name)
        if lock is None:
            release(taken)
            return None
        taken.append(lock)
    return taken


def release(locks: Iterable[socket.socket]) -> None:
    for lock in locks:
        lock.close()


def held() -> set[str]:
    """The names held by anyone. Looking takes nothing, so it cannot disturb a claim."""
    start = f" @{PREFIX}"
    with open("/proc/net/unix", errors="replace") as table:
        return {line.rstrip("\n").partition(start)[2] for line in table if start in line}

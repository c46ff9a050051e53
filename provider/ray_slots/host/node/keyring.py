"""A node's GPU locks, held so that several processes keep them and one can let some go.

The locks lie unread in a socket. Whoever has that socket open therefore holds them: the guard,
the supervisor, the raylet and a container's resident.
"""

from __future__ import annotations

import os
import socket
from collections.abc import Collection, Iterable

from ray_slots.system import locks


class Keyring:
    """Make this before the guard forks. Only the supervisor changes it."""

    def __init__(self) -> None:
        self._ring, self._inlet = socket.socketpair(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._locks: dict[str, socket.socket] = {}  # By name.

    def fileno(self) -> int:
        return self._ring.fileno()

    @property
    def names(self) -> list[str]:
        return list(self._locks)

    def fill(self, descriptors: Iterable[int]) -> None:
        """Once. The descriptors become the keyring's."""
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
            lock = socket.socket(fileno=descriptor)
            self._locks[locks.name_of(lock)] = lock
        self._send(self._locks.values())

    def close_copies(self) -> None:
        """In the guard, which is to hold the locks through the socket alone."""
        locks.release(self._locks.values())

    def release(self, names: Collection[str]) -> None:
        self._send(lock for name, lock in self._locks.items() if name not in names)
        self._ring.recv(1)  # The message before, and with it every lock that it had.
        locks.release(self._locks.pop(name) for name in names)

    def _send(self, held: Iterable[socket.socket]) -> None:
        socket.send_fds(self._inlet, [b"\0"], [lock.fileno() for lock in held])

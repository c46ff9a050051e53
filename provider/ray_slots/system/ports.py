"""TCP ports and addresses."""

from __future__ import annotations

import ipaddress
import os
import re
import socket
import struct
from collections.abc import Iterable

from ray_slots.system import store

_TABLES = ("/proc/net/tcp", "/proc/net/tcp6")


def in_use(port: int) -> bool:
    with socket.socket() as probe:
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # TIME_WAIT is not use.
        try:
            probe.bind(("", port))
        except OSError:
            return True
    return False


def taken(ports: Iterable[int]) -> int | None:
    return next(filter(in_use, ports), None)


def join_address(ip: str, port: int) -> str:
    return f"[{ip}]:{port}" if ":" in ip else f"{ip}:{port}"


def listeners(port: int) -> set[str]:
    """The addresses at which something listens on this port."""
    found = set()
    for table in _TABLES:
        for digits in re.findall(rf"(?m)^ *\d+: (\w+):{port:04X} \S+ 0A ", store.text(table)):
            words = [int(word, 16) for word in re.findall(".{8}", digits)]
            ip = ipaddress.ip_address(struct.pack(f"={len(words)}I", *words))
            found.add(str(getattr(ip, "ipv4_mapped", None) or ip))
    return found


def has_callers(port: int) -> bool:
    """Whether a connection to this port of ours is open."""
    return any(re.search(rf"(?m)^ *\d+: \w+:{port:04X} \S+ 01 ", store.text(t)) for t in _TABLES)


def unanswered() -> set[int]:
    """The inodes of this user's connections that have sent the same data three times in vain."""
    rows = (line.split() for table in _TABLES for line in store.text(table).splitlines()[1:])
    return {int(row[9]) for row in rows if int(row[6], 16) >= 3 and int(row[7]) == os.getuid()}


def family(ip: str) -> socket.AddressFamily:
    return socket.AF_INET6 if ":" in ip else socket.AF_INET


def reset_on_close(connection: socket.socket) -> None:
    """So that the other end does not take the part that it has for the whole."""
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))

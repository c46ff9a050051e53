"""A block of ports for each node."""

from __future__ import annotations

import socket
from collections.abc import Iterable

from ray_slots.core.model import PORT_UNIT, HostSettings
from ray_slots.host import locks
from ray_slots.host.boot import HostError

_LARGEST_BLOCK = 400
_ROLES = (
    "node_manager",
    "object_manager",
    "agent_http",
    "agent_grpc",
    "runtime_env",
    "metrics",
    "service",
)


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


def reserve(
    settings: HostSettings, nodes: int, cpus: int, wanted: dict[str, int]
) -> tuple[dict[str, int], list[socket.socket]]:
    """Lock a block that is wholly unused. `wanted` ports are used where they are free."""
    first = -(-settings.first_port // PORT_UNIT) * PORT_UNIT
    room = settings.last_port + 1 - first
    # Ray takes a port for each worker process, and a node may run more of them than it has CPUs.
    size = min(max(200, min(4 * cpus, _LARGEST_BLOCK)), room // nodes)
    size = max(PORT_UNIT, size - size % PORT_UNIT)
    for start in range(first, first + room - size + 1, size):
        block = range(start, start + size)
        held = locks.take_all(f"ports/{port}" for port in block[::PORT_UNIT])
        if held is None:
            continue
        if taken(block) is None:
            break
        locks.release(held)
    else:
        raise HostError(
            f"no {size} consecutive ports are free in {settings.first_port}-{settings.last_port};"
            " widen or move `ports`"
        )
    spare = iter(block)
    ports = {}
    for role, port in wanted.items():
        lock = None if port in block else locks.take(f"port/{port}")
        held += [lock] if lock else []
        ports[role] = port if lock and not in_use(port) else next(spare)
    ports.update({role: next(spare) for role in _ROLES if role not in ports})
    return {**ports, "first_worker": next(spare), "last_worker": block[-1]}, held

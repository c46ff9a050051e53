"""The address that Ray's traffic uses for each host."""

from __future__ import annotations

import functools
import ipaddress
import socket

from ray_slots.fleet.fleet import Fleet
from ray_slots.system import ports

# Ray swaps 127.0.0.1 for the machine's outward address. It leaves the rest of loopback alone.
LOOPBACK = "127.0.0.2"


def node_ip(fleet: Fleet, name: str) -> str:
    """By default, the one at which SSH found the host."""
    connection = fleet.connections[name]
    facts = connection.facts if connection.vm else fleet.facts(name)  # A VM's can change.
    ip = connection.host.node_ip or (facts.ssh_server_ip if facts else None)
    if not ip or (not connection.host.node_ip and _is_loopback(ip)):
        ip = _outward_ip(fleet) if name == fleet.spec.head else _beside_head(fleet, name) or ip
    return LOOPBACK if not ip or ip in ("127.0.0.1", "::1") else ip


def _beside_head(fleet: Fleet, name: str) -> str | None:
    ours, heads = fleet.connections[name].facts, fleet.connections[fleet.spec.head].facts
    same_machine = ours and heads and ours.machine == heads.machine
    return node_ip(fleet, fleet.spec.head) if same_machine else None


def _outward_ip(fleet: Fleet) -> str | None:
    """The head is this machine: its address is the one that faces its workers."""
    for name, connection in fleet.connections.items():
        facts = fleet.facts(name)
        remote = connection.host.node_ip or (facts and facts.ssh_server_ip)
        if remote and not _is_loopback(remote):
            return _facing(remote) or (facts and facts.ssh_client_ip) or None
    return None


def _is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip.partition("%")[0]).is_loopback


@functools.cache
def _facing(remote: str) -> str | None:
    with socket.socket(ports.family(remote), socket.SOCK_DGRAM) as s:
        return None if s.connect_ex((remote, 9)) else str(s.getsockname()[0])  # Sends nothing.

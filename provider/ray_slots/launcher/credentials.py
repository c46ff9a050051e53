"""What the head needs to reach its workers: the launcher's hops, and the keys the file names."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from ray_slots.errors import SlotsError
from ray_slots.fleet.connection import Connection
from ray_slots.fleet.fleet import Fleet
from ray_slots.model.hops import DEFAULT_KEYS, Hop, Hops
from ray_slots.protocol.codec import digest
from ray_slots.transport.hops import resolve


def for_head(fleet: Fleet, folder: str) -> tuple[dict[str, Hops], dict[str, str]]:
    """Each worker's hops as the head must take them, and the files to put in its `folder`."""
    files: dict[str, str] = {}
    facts = fleet.connections[fleet.spec.head].facts
    assert facts
    remote = [n for n, c in fleet.connections.items() if c.host.login and n != fleet.spec.head]

    def carried(connection: Connection) -> Hops:
        from ray_slots.transport.known_hosts import KnownKeys  # It needs paramiko.

        login, vm = connection.host.login, connection.host.vm
        assert login
        if connection.up or not vm:
            hops = connection.current_hops()
        else:
            hops = resolve(replace(login, address=login.address or vm.instance), f"gce/{vm}")
        copies = {}
        if login.key:  # A key that only ~/.ssh/config or the agent has stays on this machine.
            name = f"{folder}/{digest(login.key)}"
            copies[login.key] = os.path.join(facts.cluster_dir, name)
            for suffix in ("", "-cert.pub"):
                path = os.path.expanduser(login.key) + suffix
                # Few keys have a certificate.
                with contextlib.suppress(FileNotFoundError), open(path) as file:
                    files[name + suffix] = file.read()

        def moved(hop: Hop) -> Hop:
            return replace(
                hop,
                keys=tuple(copies.get(key, key) for key in (*hop.keys, *DEFAULT_KEYS)),
                trusted=KnownKeys(hop).lines(),
                known_hosts=(os.path.join(facts.cluster_dir, "known_hosts"),),
            )

        return tuple(map(moved, hops))

    found = fleet.each(remote, carried)
    for name, result in found.items():
        if isinstance(result, SlotsError):
            raise SlotsError(f"host {name}: {result.message}")
    return {name: hops for name, hops in found.items() if isinstance(hops, tuple)}, files

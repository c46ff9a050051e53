"""What the commands that contact hosts have in common."""

from __future__ import annotations

import contextlib
import difflib
from collections.abc import Iterator

import click

from ray_slots.cli import output
from ray_slots.errors import SlotsError
from ray_slots.fleet.connection import Access
from ray_slots.fleet.fleet import Fleet
from ray_slots.model.nodes import HEAD
from ray_slots.model.spec import FleetSpec


@contextlib.contextmanager
def connected(
    spec: FleetSpec, target: str | None = None, to_change: bool = False
) -> Iterator[Fleet]:
    """The fleet, once each host has been tried; with a `target`, only its host is awaited."""
    host = target and (spec.head if target == HEAD else target.partition("/")[0])
    if host and host not in spec.hosts:
        raise _unknown(target or "", list(spec.hosts))
    with contextlib.closing(Fleet(Access(read_only=not to_change))) as fleet:
        with output.progress(f"Contacting {host or 'the hosts'}"):
            fleet.configure(spec)
            fleet.await_contact([host] if host else None)
        yield fleet


def slots_of(fleet: Fleet, target: str, head_too: bool = False) -> tuple[str, list[str]]:
    """A slot's or a host's name, as the host and its slots."""
    if head_too and target in (HEAD, fleet.spec.head_slot):
        return fleet.spec.head, [fleet.spec.head_slot]
    host = target.partition("/")[0]
    if host not in fleet.spec.hosts:
        raise _unknown(target, list(fleet.spec.hosts))
    if fleet.is_off(host):
        raise SlotsError(f"host {host} is off, and its records are on it; try again when it is on")
    fleet.connections[host].link()
    listed = [*fleet.cache.slots(host), *fleet.cache.slots_in_use(host)]
    names = list(dict.fromkeys(slot.name for slot, _ in listed))
    if target != host and target not in names:
        raise _unknown(target, names)
    return host, names if target == host else [target]


def _unknown(target: str, names: list[str]) -> click.UsageError:
    near = difflib.get_close_matches(target, names, 5, 0) or ["none"]
    return click.UsageError(f"there is no slot or host `{target}`; the nearest: {', '.join(near)}")

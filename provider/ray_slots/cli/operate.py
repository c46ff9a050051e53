"""`cordon`, `uncordon`, `drain` and `instance`."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator

import click

from ray_slots.cli import output
from ray_slots.cli.hosts import connected, slots_of
from ray_slots.config.reading import file
from ray_slots.errors import SlotsError
from ray_slots.fleet import releases, remote
from ray_slots.fleet.connection import Connection
from ray_slots.fleet.fleet import Fleet
from ray_slots.model.nodes import HEAD, SlotStatus
from ray_slots.protocol import calls
from ray_slots.system.users import signature

_BEYOND_GRACE_S = 60.0
_JSON_KEYS = {"list": "instances", "restart": "replaced"}
_NO_REASON = "no reason given"


@contextlib.contextmanager
def _changing(path: str, target: str) -> Iterator[tuple[Fleet, Connection, tuple[str, ...]]]:
    """The target's host and slots, which are shown afterwards."""
    with connected(file.load(path).fleet, target, to_change=True) as fleet:
        host, slots = slots_of(fleet, target)
        yield fleet, fleet.connections[host], tuple(slots)
        changed = [status for slot, status in fleet.cache.slots_in_use(host) if slot.name in slots]
    rows = [[status.name, status.state.value, status.reason] for status in changed]
    output.show(output.table(["SLOT", "STATE", "DETAIL"], rows))


def cordon(path: str, target: str, reason: str) -> None:
    with _changing(path, target) as (_, host, slots):
        host.insist(calls.Cordon(slots, reason or _NO_REASON, signature()))


def uncordon(path: str, target: str, reason: str) -> None:
    with _changing(path, target) as (_, host, slots):
        host.insist(calls.Uncordon(slots, reason or _NO_REASON, signature()))


def drain(path: str, target: str, reason: str, deadline_s: float, wait: bool) -> None:
    why, who = reason or _NO_REASON, signature()
    cause = f"drained by {who}, with a deadline of {deadline_s:g} s ({why})"
    with _changing(path, target) as (fleet, host, slots):
        for node in filter(
            None, (slot_status.node for slot_status in _on_their_gpus(fleet, host, slots))
        ):
            releases.require_ours(node)
        host.insist(calls.Cordon(slots, why, who))
        emptied = tuple(slot_status.name for slot_status in _on_their_gpus(fleet, host, slots))
        host.insist(calls.DrainSlots(emptied, deadline_s, cause))
        if wait:
            _await_empty(fleet, host, slots, deadline_s)


def _on_their_gpus(fleet: Fleet, host: Connection, slots: tuple[str, ...]) -> list[SlotStatus]:
    """Those slots, and any of another size that has a node on one of their GPUs."""
    present = fleet.cache.slots_in_use(host.host.name)
    gpus = {gpu for slot, _ in present if slot.name in slots for gpu in slot.gpus}
    return [
        status
        for slot, status in present
        if slot.name in slots or (status.node and gpus.intersection(slot.gpus))
    ]


def _await_empty(fleet: Fleet, host: Connection, slots: tuple[str, ...], deadline_s: float) -> None:
    def left() -> list[SlotStatus]:
        statuses = _on_their_gpus(fleet, host, slots)
        return [
            slot_status
            for slot_status in statuses
            if slot_status.node or slot_status.occupant or not slot_status.is_known
        ]

    deadline = time.monotonic() + deadline_s
    ours_end_by = deadline + host.host.settings.timing.grace_s + _BEYOND_GRACE_S
    told: set[str] = set()
    with output.progress("Waiting for the work to end"):
        while True:
            fleet.cache.wait(lambda: not left(), 1)
            if not left():
                host.insist(calls.Refresh(gpus_of=slots))  # A cordoned GPU is not read routinely.
            if not (stuck := left()):
                return
            for occupant in {
                slot_status.occupant for slot_status in stuck if slot_status.occupant
            } - told:
                click.echo(output.printable(f"Waiting, as {occupant}."), err=True)
                told.add(occupant)
            are_others = all(
                slot_status.occupant for slot_status in stuck
            )  # Only their owners can end those.
            if time.monotonic() > (deadline if are_others else ours_end_by):
                reasons = (
                    f"{slot_status.name} is {slot_status.state.value}: {slot_status.reason}"
                    for slot_status in stuck
                )
                text = f"the deadline has passed, but {'; '.join(reasons)}"
                raise SlotsError(output.printable(text))


def instance(path: str, as_json: bool, operation: str, *arguments: str | None) -> None:
    spec = file.load(path).fleet
    stage = spec.stages.get(str(arguments[0])) if operation == "restart" else None
    reloads = tuple(spec.preload.keys() & {str(arguments[0]), stage.slot_type}) if stage else ()
    with connected(spec, None if reloads else HEAD) as fleet:
        link = fleet.connections[fleet.spec.head].link()
        head = fleet.head_node()
        if not head or not head.node.ray_up:
            raise SlotsError(f"the cluster is not running; start it with `ray up {path}`")
        releases.require_ours(head.node)
        if reloads:
            reload = calls.ReloadPreloads(reloads, fleet.runtime.token(8))
            fleet.each(fleet.reachable(), lambda connection: connection.call(reload))
        with output.progress(f"Asking the head to {operation}"):
            value = remote.ask_stages(link, head, operation, *filter(None, arguments))
    if as_json:
        output.show_json({_JSON_KEYS.get(operation, "address"): value})
    elif operation == "list":
        rows = [
            [
                *(instance[key] for key in ("type", "address", "slot", "rank")),
                *output.vitals(instance),
                output.how_started(instance),
            ]
            for instance in value
        ]
        headings = ["TYPE", "ADDRESS", "SLOT", "RANK", *output.VITALS, "START"]
        output.show(output.table(headings, rows))
    else:
        click.echo(f"Instances replaced: {value}" if operation == "restart" else value)

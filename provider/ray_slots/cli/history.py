"""`events` and `logs`."""

from __future__ import annotations

import contextlib
import sys
import time

import click

from ray_slots.cli import output, timeline
from ray_slots.cli.hosts import connected, slots_of
from ray_slots.config import file
from ray_slots.core.codec import decode
from ray_slots.core.lifecycle import Event
from ray_slots.errors import SlotsError
from ray_slots.fleet.retry import _retry


def events(path: str, target: str | None, as_json: bool, drawing: str | None) -> None:
    with connected(file.load(path).fleet, target) as fleet:
        hosts = [name for name in fleet.spec.hosts if not fleet.is_off(name)]
        slots = [slot.name for slot, _ in fleet.board.slots()]
        if target:
            host, slots = slots_of(fleet, target, head_too=True)
            hosts = [host]
        results = fleet.each(hosts, lambda connection: connection.call("history"))
    found = []
    for result in results.values():
        if isinstance(result, SlotsError):
            click.echo(f"Error: the history is incomplete: {result.message}", err=True)
        else:
            found += [decode(Event, each) for each in result if not target or each["slot"] in slots]
    found.sort(key=lambda event: event.time)
    if drawing:
        try:
            with open(drawing, "w", encoding="utf-8") as out:
                out.write(timeline.draw(slots, found, time.time()))
        except OSError as error:
            raise SlotsError(f"cannot write {drawing}: {error.strerror}") from None
    if as_json:
        output.show_json({"cluster": fleet.spec.cluster, "events": found})
    elif not drawing:
        rows = [
            [
                time.strftime("%F %T", time.localtime(e.time)),
                e.slot,
                e.target.value,
                e.node_id,
                e.cause,
            ]
            for e in found
        ]
        output.show(output.table(["TIME", "SLOT", "STATE", "NODE", "CAUSE"], rows))
    sys.exit(any(isinstance(result, SlotsError) for result in results.values()))


def logs(path: str, target: str, follow: bool) -> None:
    with connected(file.load(path).fleet, target) as fleet:
        host, slots = slots_of(fleet, target, head_too=True)
        if len(slots) != 1:
            raise click.UsageError(f"name one slot: {', '.join(slots) or 'head'}")
        read = _retry(fleet.connections[host].call)
        part = read("log", slot=slots[0], offset=None)
        click.echo(f"Ray's own logs are on {host}, in {part['ray_logs']}", err=True)
        click.echo(part["text"], nl=False)
        with contextlib.suppress(KeyboardInterrupt):
            while follow:
                time.sleep(0.5)
                part = read("log", slot=slots[0], offset=part["offset"])
                click.echo(part["text"], nl=False)

"""`events` and `logs`."""

from __future__ import annotations

import contextlib
import sys
import time
from dataclasses import replace

import click

from ray_slots.cli import output, timeline
from ray_slots.cli.hosts import connected, slots_of
from ray_slots.config.reading import file
from ray_slots.errors import SlotsError
from ray_slots.fleet.connection import Connection
from ray_slots.model.nodes import HEAD, home_slot
from ray_slots.protocol import calls

_LogRequest = calls.HostLog | calls.SlotLog | calls.StageLog


def events(path: str, target: str | None, as_json: bool, drawing: str | None) -> None:
    with connected(file.load(path).fleet, target) as fleet:
        hosts = [name for name in fleet.spec.hosts if not fleet.is_off(name)]
        slots = [slot.name for slot, _ in fleet.cache.slots()]
        joined = {
            slot.name for slot, _ in fleet.cache.slots() if slot.is_joined or slot.is_on_demand
        }
        if target:
            host, slots = slots_of(fleet, target, head_too=True)
            hosts, slots = [host], list(map(home_slot, slots))
        results = fleet.each(hosts, lambda connection: connection.call(calls.History()))
    found = []
    for result in results.values():
        if isinstance(result, SlotsError):
            click.echo(f"Error: the history is incomplete: {result.message}", err=True)
        else:
            found += [event for event in result if not target or home_slot(event.slot) in slots]
    found.sort(key=lambda event: event.time)
    if drawing:
        unused = joined - {event.slot for event in found if event.node_id}
        slots = [slot for slot in slots if slot not in unused]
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
    spec = file.load(path).fleet
    if target in spec.stages and target not in (HEAD, *spec.hosts):
        with connected(spec) as fleet:
            for host in spec.hosts.keys() - set(fleet.reachable()):
                click.echo(f"Host {host} is off or does not answer, and is left out.", err=True)
            hosts = (fleet.connections[name] for name in fleet.reachable())
            return _show_logs([(host, calls.StageLog(target, None)) for host in hosts], follow)
    with connected(spec, target) as fleet:
        host, slots = slots_of(fleet, target, head_too=True)
        wanted: list[_LogRequest] = []
        if target == host != HEAD:
            wanted.append(calls.HostLog(None))
        if len(slots) == 1:  # A host with one slot stands for that slot too.
            wanted.append(calls.SlotLog(slots[0], None))
        else:
            click.echo(f"Its slots have logs of their own: {', '.join(slots) or HEAD}", err=True)
        _show_logs([(fleet.connections[host], names_wanted) for names_wanted in wanted], follow)


def _show_logs(wanted: list[tuple[Connection, _LogRequest]], follow: bool) -> None:
    with contextlib.suppress(KeyboardInterrupt):  # How following ends.
        while True:
            wanted = [(host, _show_log(host, names_wanted)) for host, names_wanted in wanted]
            if not follow:
                break
            time.sleep(0.5)


def _show_log(host: Connection, request: _LogRequest) -> _LogRequest:
    """Returns the request for what comes next."""
    part = host.insist(request)
    if request.offset is None and part.ray_logs:
        click.echo(f"Ray's own logs are on {host.host.name}, in {part.ray_logs}", err=True)
    click.echo(part.text, nl=False)
    return replace(request, offset=part.offset)


def job_output(path: str, job: str) -> None:
    with connected(file.load(path).fleet) as fleet:
        results = fleet.each(fleet.reachable(), lambda host: host.call(calls.JobLog(job)))
    found = [outcome for outcome in results.values() if isinstance(outcome, calls.JobOutput)]
    if not found:
        asked = [name for name, outcome in results.items() if outcome is None]
        missed = ", ".join(name for name in fleet.spec.hosts if name not in asked)
        hint = f"it may be on {missed}, which did not answer" if missed else "check its id"
        raise SlotsError(f"no host has the output of job {job!r}; {hint}")
    newest = max(found, key=lambda output: output.changed_at)
    click.echo(f"It ran on {newest.slot}.", err=True)
    click.echo(newest.text, nl=False)

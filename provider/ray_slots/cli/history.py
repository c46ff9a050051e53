"""`events` and `logs`."""

from __future__ import annotations

import contextlib
import sys
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import click

from ray_slots.cli import desk, jobs, output, timeline
from ray_slots.cli.hosts import connected, slots_of
from ray_slots.cli.run import Follower
from ray_slots.config.reading import file
from ray_slots.errors import SlotsError, TransientError
from ray_slots.fleet.connection import Connection
from ray_slots.model.jobs import Job
from ray_slots.model.nodes import HEAD, home_slot
from ray_slots.protocol import calls
from ray_slots.protocol.jobs import FindJob

_LogRequest = calls.HostLog | calls.SlotLog | calls.StageLog


class _Line(NamedTuple):
    time: float
    slot: str
    state: str
    node_id: str | None
    cause: str


def _lines_of(job: Job) -> Iterator[_Line]:
    assert job.place and job.started_at
    slot, node_id = job.place.slot, job.place.node_id
    began = f"{jobs.title(job)} began {jobs.whereabouts(job)}"
    yield _Line(job.started_at, slot, "job", node_id, began)
    if job.end and job.ended_at:
        yield _Line(job.ended_at, slot, "job", node_id, f"{jobs.title(job)} ended: {job.end.cause}")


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
        ran = [job for job in jobs.of_head(fleet, with_ended=True) if job.place]
    ran = [job for job in ran if job.place and (not target or job.place.slot in slots)]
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
        output.show_json(
            {"cluster": fleet.spec.cluster, "events": found, "jobs": list(map(jobs.listed, ran))}
        )
    elif not drawing:
        lines = [_Line(e.time, e.slot, e.target.value, e.node_id, e.cause) for e in found]
        lines += [line for job in ran for line in _lines_of(job)]
        rows = [
            [time.strftime("%F %T", time.localtime(line.time)), *line[1:]]
            for line in sorted(lines, key=lambda line: line.time)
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


def job_output(path: str, job_id: str, follow: bool) -> None:
    with contextlib.suppress(KeyboardInterrupt), desk.opened(path) as ask:  # How following ends.
        if not (job := _find(ask, job_id)):
            return _show_from_its_slot(path, job_id)
        if job.place:
            click.echo(output.printable(f"It ran {jobs.whereabouts(job)}."), err=True)
        follower = Follower(ask, job)
        if follow:
            follower.to_its_end()
        else:
            follower.so_far()


def _find(ask: desk.AskDesk, job_id: str) -> Job | None:
    with contextlib.suppress(TransientError):  # Another host may have the end of its output.
        return ask(FindJob(job_id))
    return None


def _show_from_its_slot(path: str, job: str) -> None:
    """For a job of which the head's host has no record, as with one that Ray has run by itself."""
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

"""`queue` and `cancel`, and jobs as other commands show them."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import click

from ray_slots.cli import desk, output, which_file
from ray_slots.errors import SlotsError
from ray_slots.model.jobs import Job
from ray_slots.protocol.jobs import CancelJobs, FindJob, ListJobs
from ray_slots.system.users import signature

if TYPE_CHECKING:
    from ray_slots.fleet.fleet import Fleet

_COMMAND_WIDTH = 60


def of_head(fleet: Fleet, with_ended: bool) -> Sequence[Job]:
    """None if its host does not answer, which the caller shows in its own way."""
    head = [fleet.spec.head] if fleet.spec.head in fleet.reachable() else []
    answers = fleet.each(head, lambda connection: connection.call(ListJobs(with_ended))).values()
    return next((found for found in answers if not isinstance(found, SlotsError)), ())


def title(job: Job) -> str:
    return f"job {job.id} ({job.name})" if job.name else f"job {job.id}"


def listed(job: Job) -> dict[str, Any]:
    """For `--json`."""
    place, end = job.place, job.end
    return {
        "id": job.id,
        "name": job.name,
        "command": job.command,
        "state": job.state.value,
        "gpus": job.gpus,
        "time_limit_s": job.time_s or None,
        "submitted_at": job.submitted_at,
        "started_at": job.started_at,
        "ended_at": job.ended_at,
        "position": job.position or None,
        "why": job.why,
        "slot": place and place.slot,
        "node_id": place and place.node_id,
        "gpu_ids": place.gpus if place else (),
        "exit_code": end and end.exit_code,
        "cause": end and end.cause,
        "kept_folder": (end and end.kept_folder) or None,
    }


def whereabouts(job: Job) -> str:
    assert job.place
    gpus = f", GPU {','.join(job.place.gpus)}" if job.place.gpus else ""
    return f"on {job.place.slot}{gpus}"


def _detail(job: Job) -> str:
    if job.end:
        kept = f"; its files are in {job.end.kept_folder}" if job.end.kept_folder else ""
        return job.end.cause + kept
    if job.place:
        return whereabouts(job) + (", and being cancelled" if job.cancelled_by else "")
    return job.why or "the queue does not answer"


def _row(job: Job, with_ended: bool) -> list[object]:
    code = job.end and job.end.exit_code
    is_long = len(job.command) > _COMMAND_WIDTH
    return [
        job.id,
        job.name or "-",
        job.state.value,
        f"{job.gpus:g}",
        output.moment(job.ended_at or job.started_at or job.submitted_at),
        *(["-" if code is None else code] if with_ended else []),
        job.command[: _COMMAND_WIDTH - 3] + "..." if is_long else job.command,
        _detail(job),
    ]


def queue(path: str, with_ended: bool, as_json: bool) -> None:
    found: Sequence[Job] = ()
    if path != which_file.own() or os.path.exists(path):
        with desk.opened(path) as ask:
            found = ask(ListJobs(with_ended))
    if as_json:
        return output.show_json({"jobs": [listed(job) for job in found]})
    exits = ["EXIT"] if with_ended else []
    headings = ["ID", "NAME", "STATE", "GPUS", "SINCE", *exits, "COMMAND", "DETAIL"]
    output.show(output.table(headings, [_row(job, with_ended) for job in found]))


def cancel(path: str, wanted: Sequence[str]) -> None:
    """By id, or all that have a name. If one is unknown, none is cancelled."""
    with desk.opened(path) as ask:
        live = ask(ListJobs(with_ended=False))
        chosen: dict[int, Job] = {}
        for word in wanted:
            found = [job for job in live if job.id == word]
            found = found or [job for job in live if job.name == word]
            if not found and ask(FindJob(word)) is None:
                raise click.UsageError(f"there is no job {word!r}; `ray-slots queue` lists them")
            if not found:
                click.echo(output.printable(f"Job {word} has ended already."))
            chosen.update({job.number: job for job in found})
        try:
            cancelled = ask(CancelJobs(tuple(chosen), signature())) if chosen else ()
        except SlotsError as error:
            raise SlotsError(f"{error.message}; see `ray-slots status`") from None
    for job in cancelled:
        click.echo(output.printable(f"Cancelled {title(job)}."))

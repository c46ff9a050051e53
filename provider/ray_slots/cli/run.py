"""`run`, and following a job's output."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import time
from collections.abc import Iterator, Sequence

import click

from ray_slots.cli import desk, which_file
from ray_slots.cli.desk import AskDesk
from ray_slots.errors import Refused, SlotsError, TransientError
from ray_slots.model.jobs import Job, JobCommand, JobState
from ray_slots.protocol.jobs import CancelJobs, FollowJob, SubmitJob
from ray_slots.system.runtime import REAL
from ray_slots.system.users import signature

_QUEUE_S = 120.0  # For that of a head which is starting.
_RETRY_S = 0.1
_UNITS_S = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 7 * 86400}
_LONGEST_S = 366 * 86400
_OUT_OF_TIME, _INTERRUPTED = 124, 130  # Exit codes, as `timeout` and a shell have them.


def seconds(text: str) -> float:
    """A bare number is refused: it is minutes to Slurm, and seconds to `timeout`."""
    part = r"\s*([0-9]{1,9}(?:\.[0-9]+)?)\s*(s|m|h|d|w)(?:ec|in|r)?"
    parts = re.findall(part, text.lower()) if re.fullmatch(f"(?:{part})+\\s*", text.lower()) else []
    total = sum(float(amount) * _UNITS_S[unit] for amount, unit in parts)
    if not 0 < total <= _LONGEST_S:
        problem = "is no time of up to a year; give its unit, as in 90s, 45m, 2h30m or 3d"
        raise click.BadParameter(f"{text[:40]!r} {problem}", param_hint="--time")
    return total


def run(
    path: str,
    words: Sequence[str],
    resources: dict[str, float],
    name: str,
    time_limit: str | None,
    detach: bool,
) -> None:
    try:
        command = JobCommand(tuple(words), os.getcwd(), dict(os.environ))
    except FileNotFoundError:
        raise SlotsError("the current folder has been removed; change to one that exists") from None
    time_s = 0 if time_limit is None else seconds(time_limit)
    with _submitted(path, SubmitJob(REAL.token(8), command, name, resources, time_s)) as (ask, job):
        if detach:
            return click.echo(job.id)
        job = _attend(ask, job)
    assert job.end
    if not job.end.is_plain_exit:
        click.echo(f"Job {job.id} has ended: {job.end.cause}.", err=True)
    sys.exit(_exit_code(job))


def _exit_code(job: Job) -> int:
    assert job.end
    if job.end.is_out_of_time:
        return _OUT_OF_TIME
    if job.state is JobState.CANCELLED:
        return _INTERRUPTED
    return job.end.exit_code or int(job.state is JobState.FAILED)


@contextlib.contextmanager
def _submitted(path: str, request: SubmitJob) -> Iterator[tuple[AskDesk, Job]]:
    if (ask := desk.shortcut(path)) and (job := _try_to_submit(ask, request)):
        yield ask, job
        return
    deadline = time.monotonic() + _QUEUE_S
    while time.monotonic() < deadline:
        if path == which_file.own():
            from ray_slots.cli import own_cluster

            own_cluster.ensure_up(path)
        with desk.linked(path) as fleet:
            ask = fleet.connections[fleet.spec.head].insist
            while desk.is_running(fleet) and time.monotonic() < deadline:
                if job := _try_to_submit(ask, request):
                    desk.note_shortcut(path, fleet)
                    yield ask, job
                    return
                time.sleep(_RETRY_S)
            if not (desk.is_running(fleet) or path == which_file.own()):
                raise SlotsError(f"the cluster is not running; start it with `ray up {path}`")
    raise SlotsError("the head's queue of jobs does not answer; `ray-slots doctor` may say why")


def _try_to_submit(ask: AskDesk, request: SubmitJob) -> Job | None:
    """None if there is no queue just now."""
    try:
        return ask(request)
    except Refused as error:
        if not error.soon:
            raise
    return None


def _attend(ask: AskDesk, job: Job) -> Job:
    """Ctrl-C cancels it, and a second one leaves it to end alone."""
    follower = Follower(ask, job)
    try:
        return follower.to_its_end()
    except KeyboardInterrupt:
        ask(CancelJobs((job.number,), signature()))
        click.echo(f"\nJob {job.id} is being cancelled. Press Ctrl-C again not to wait.", err=True)
    try:
        return follower.to_its_end()
    except KeyboardInterrupt:
        sys.exit(_INTERRUPTED)


class Follower:
    """Copies a job's output to ours."""

    def __init__(self, ask: AskDesk, job: Job) -> None:
        self._ask = ask
        self._job = job
        self._offset = 0
        self._said = ""

    def so_far(self) -> None:
        while self._copy(may_wait=False):
            continue

    def to_its_end(self) -> Job:
        self._say_what_it_waits_for()
        while True:
            try:
                if not self._copy(may_wait=True) and self._job.state.is_over:
                    return self._job
            except TransientError as error:  # The job goes on meanwhile.
                self._say(f"The head does not answer, and is tried again: {error.message}")
                time.sleep(1)

    def _copy(self, may_wait: bool) -> bool:
        news = self._ask(FollowJob(self._job.number, self._offset, may_wait))
        self._job = news.job
        self._say_what_it_waits_for()
        self._offset += len(news.output)
        click.echo(news.output, nl=False)
        return bool(news.output)

    def _say_what_it_waits_for(self) -> None:
        job = self._job
        if job.state is JobState.WAITING and job.position:
            self._say(f"Job {job.id} is number {job.position} in the queue: {job.why}.")
        elif self._said:
            self._say("")

    def _say(self, text: str) -> None:
        """On a terminal, in one line that is written over."""
        if text != self._said and sys.stderr.isatty():
            from ray_slots.cli.output import printable

            line = printable(text)[: max(20, os.get_terminal_size(2).columns - 1)]
            click.echo(f"\r\x1b[K{line}", nl=False, err=True)
        elif text and not self._said:
            click.echo(text, err=True)
        self._said = text

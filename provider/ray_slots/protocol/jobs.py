"""What can be asked about jobs. The queue answers on the head's host, and a link passes it on."""

from __future__ import annotations

import contextlib
import os
import time
from dataclasses import dataclass, field
from typing import Optional, TypeVar

from ray_slots.model.jobs import Job, JobCommand, JobState
from ray_slots.protocol import control, paths
from ray_slots.protocol.job_files import JobFiles
from ray_slots.protocol.messages import Handlers, Request
from ray_slots.system import store
from ray_slots.system.errors import HostError

R = TypeVar("R")
_ANSWER_S = 20.0
_LOOK_S = 2.0  # So long does a question wait for news of a job.
_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.01, 0.1


@dataclass(frozen=True)
class SubmitJob(Request[Job]):
    """It is safe to repeat."""

    token: str
    command: JobCommand
    name: str = ""
    resources: dict[str, float] = field(default_factory=dict)
    time_s: float = 0


@dataclass(frozen=True)
class CancelJobs(Request[tuple[Job, ...]]):
    """The answer has those of them that had not ended."""

    numbers: tuple[int, ...]
    who: str


@dataclass(frozen=True)
class LiveJobs(Request[tuple[Job, ...]]):
    only: int | None = None


@dataclass(frozen=True)
class ListJobs(Request[tuple[Job, ...]]):
    """The oldest first."""

    with_ended: bool


@dataclass(frozen=True)
class FindJob(Request[Optional[Job]]):
    """The newest that has this id."""

    id: str


@dataclass(frozen=True)
class JobNews:
    job: Job
    output: bytes  # If there is none and the job has ended, no more will come.


@dataclass(frozen=True)
class FollowJob(Request[JobNews]):
    number: int
    offset: int
    may_wait: bool = True


class JobDesk:
    """On the head's host. What has ended is read from files, and needs no running cluster."""

    def __init__(self, host_dir: str) -> None:
        self._host_dir = host_dir
        self._files = JobFiles(host_dir)

    def add_to(self, handlers: Handlers) -> None:
        handlers.add(SubmitJob, self._submit)
        handlers.add(CancelJobs, self._cancel)
        handlers.add(ListJobs, self._list)
        handlers.add(FindJob, self._find)
        handlers.add(FollowJob, self._follow)

    def _ask_queue(self, request: Request[R]) -> R:
        """An error that is `soon` says that no queue has answered."""
        address_file = os.path.join(self._host_dir, paths.QUEUE_ADDRESS_FILE)
        try:
            if not (path := store.text(address_file)):
                raise FileNotFoundError("it is not running")
            return control.ask(path, request, _ANSWER_S)
        except OSError as error:
            raise HostError(f"the queue of jobs does not answer: {error}", soon=True) from None
        except HostError as error:  # One that has just closed has taken its address away.
            raise HostError(str(error), soon=not store.text(address_file)) from None

    def _submit(
        self, token: str, command: JobCommand, name: str, resources: dict[str, float], time_s: float
    ) -> Job:
        return self._ask_queue(SubmitJob(token, command, name, resources, time_s))

    def _cancel(self, numbers: tuple[int, ...], who: str) -> tuple[Job, ...]:
        return self._ask_queue(CancelJobs(numbers, who))

    def _live(self, only: int | None = None) -> tuple[Job, ...] | None:
        with contextlib.suppress(HostError):  # The records then say what was last known.
            return self._ask_queue(LiveJobs(only))
        return None

    def _list(self, with_ended: bool) -> tuple[Job, ...]:
        live = self._live()
        if live is not None and not with_ended:
            return live
        known = {job.number: job for job in live or ()}
        every = (known.get(number) or self._files.load(number) for number in self._files.numbers())
        return tuple(job for job in every if job and (with_ended or not job.state.is_over))

    def _find(self, id: str) -> Job | None:
        return next((job for job in self._files.newest_first() if job.id == id), None)

    def _follow(self, number: int, offset: int, may_wait: bool) -> JobNews:
        began = time.monotonic()
        while job := self._files.load(number):
            output = self._files.read_output(number, offset)
            waited_s = time.monotonic() - began
            if output or job.state.is_over or waited_s > _LOOK_S or not may_wait:
                is_pending = job.state in (JobState.WAITING, JobState.STARTING)
                live = self._live(number) if is_pending else None
                return JobNews(live[0] if live else job, output)
            time.sleep(min(max(_SHORTEST_POLL_S, waited_s / 20), _LONGEST_POLL_S))
        raise HostError(f"the record of job number {number} has been removed")

"""The jobs that have not ended, in their order, and what the scheduler is told of them."""

from __future__ import annotations

import collections
from dataclasses import replace

from ray_slots.model.jobs import Job, JobNeeds, JobOrders, JobState, JobVerdict, QueuedJob

_SHOWN_OF_A_SIZE = 64  # To the scheduler. The next ones move up as these start.
_START_AND_END_S = 5.0


class JobQueue:
    def __init__(self, basis: int) -> None:
        self.jobs: dict[int, Job] = {}  # By number, the oldest first.
        self.verdicts: dict[int, JobVerdict] = {}  # The scheduler's last.
        self.newest = 0
        self.newest_judged = 0
        self._basis = basis

    def put(self, job: Job) -> None:
        before = self.jobs.get(job.number)
        if before and before.pin != job.pin:
            self._basis += 1
            self.verdicts.pop(job.number, None)
        self.newest = max(self.newest, job.number)
        self.jobs[job.number] = job
        if job.state.is_over:
            del self.jobs[job.number]

    def count_waiting(self) -> int:
        return sum(job.state is JobState.WAITING for job in self.jobs.values())

    def hear(self, orders: JobOrders) -> bool:
        """Whether they answer the queue as it is now."""
        if orders.basis != self._basis:
            return False
        self.verdicts = {verdict.number: verdict for verdict in orders.verdicts}
        self.newest_judged = orders.newest
        return True

    def needs(self, grace_s: float, to_monotonic_s: float) -> JobNeeds:
        """`to_monotonic_s` is what to add to the wall clock."""
        admitted = []
        by_size: dict[str, list[Job]] = collections.defaultdict(list)
        for job in filter(lambda job: job.needs_a_slot, self.jobs.values()):
            if job.state is JobState.WAITING:
                by_size[repr((job.resources, job.selector))].append(job)
            else:
                admitted.append(_queued(job, grace_s, to_monotonic_s))
        waiting = []
        for alike in by_size.values():
            listed = [_queued(job, grace_s, to_monotonic_s) for job in alike[:_SHOWN_OF_A_SIZE]]
            waiting += [*listed[:-1], replace(listed[-1], unlisted=len(alike) - len(listed))]
        waiting.sort(key=lambda job: job.number)
        return JobNeeds(self._basis, self.newest, tuple(waiting), tuple(admitted))

    def shown(self, only: int | None = None) -> list[Job]:
        """Each job that waits has its position and its reason."""
        shown, position = [], 0
        for number, job in self.jobs.items():
            position += job.state is JobState.WAITING
            if only not in (None, number):
                continue
            verdict = self.verdicts.get(number)
            why = verdict.why if verdict else ""
            if job.state is JobState.WAITING:
                usual = "earlier jobs are waiting" if position > 1 else "it has just come"
                shown.append(replace(job, position=position, why=why or usual))
            elif job.state is JobState.STARTING:
                shown.append(replace(job, why=why or "its environment is being set up"))
            else:
                shown.append(job)
        return shown


def _queued(job: Job, grace_s: float, to_monotonic_s: float) -> QueuedJob:
    longest_s = job.time_s + grace_s + _START_AND_END_S if job.time_s else None
    has_end = job.time_s and job.started_at is not None
    return QueuedJob(
        number=job.number,
        id=job.id,
        resources=job.resources,
        selector=job.selector,
        pin=job.pin,
        longest_s=longest_s,
        ends_by=(job.started_at or 0) + to_monotonic_s + job.time_s if has_end else None,
        is_running=job.state is JobState.RUNNING,
    )

"""Each job's record and output, on the head's host. They outlast the cluster."""

from __future__ import annotations

import contextlib
import os
import shutil
import time
from collections.abc import Iterator
from dataclasses import replace

from ray_slots.model.jobs import Job, JobCommand, JobEnd, JobState
from ray_slots.protocol import paths, records
from ray_slots.system import store

KEPT_JOBS = 2000  # Of those that have ended.
KEPT_BYTES = 4 * 2**30  # Of their output. That of the newest always stays.
_CHUNK_BYTES = 2**20


class JobFiles:
    def __init__(self, host_dir: str) -> None:
        self._host_dir = host_dir
        self._folder = os.path.join(host_dir, paths.JOBS)

    def _record_path(self, number: int) -> str:
        return os.path.join(self._folder, str(number), "record.json")

    def _command_path(self, number: int) -> str:
        return os.path.join(self._host_dir, paths.JOB_COMMANDS, f"{number}.json")

    def output_path(self, number: int) -> str:
        return os.path.join(self._folder, str(number), "output")

    def numbers(self) -> list[int]:
        names = os.listdir(self._folder) if os.path.isdir(self._folder) else []
        return sorted(int(name) for name in names if name.isdecimal())

    def load(self, number: int) -> Job | None:
        with contextlib.suppress(records.Damaged):  # As after a power cut. The others still count.
            return records.load(Job, self._record_path(number))
        return None

    def newest_first(self) -> Iterator[Job]:
        return filter(None, map(self.load, reversed(self.numbers())))

    def save(self, job: Job) -> None:
        store.write_private(self._record_path(job.number), records.dumps(job))
        if job.state.is_over:
            store.remove(self._command_path(job.number))

    def save_command(self, number: int, command: JobCommand) -> None:
        store.write_private(self._command_path(number), records.dumps(command))

    def load_command(self, number: int) -> JobCommand | None:
        return records.load(JobCommand, self._command_path(number))

    def output_size(self, number: int) -> int:
        path = self.output_path(number)
        return os.path.getsize(path) if os.path.exists(path) else 0

    def read_output(self, number: int, offset: int) -> bytes:
        return store.chunk(self.output_path(number), offset, _CHUNK_BYTES)

    def end_all(self, cause: str, sparing_epoch: str = "") -> None:
        """Put on record the end of the jobs that no queue is left to see."""
        for job in self.newest_first():
            if not job.state.is_over and job.epoch != sparing_epoch:
                self.save(ended(job, JobEnd(JobState.FAILED, cause)))

    def remove_oldest(self) -> None:
        size = 0
        over = (job for job in self.newest_first() if job.state.is_over)
        for count, job in enumerate(over, start=1):
            if count > KEPT_JOBS or size > KEPT_BYTES:
                shutil.rmtree(os.path.dirname(self._record_path(job.number)), ignore_errors=True)
            else:
                size += self.output_size(job.number)


def ended(job: Job, end: JobEnd) -> Job:
    return replace(job, state=end.state, end=end, ended_at=time.time())

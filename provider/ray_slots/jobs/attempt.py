"""One job that has been given its resources, from the making of its runner to its end."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError, RuntimeEnvSetupError

from ray_slots.jobs.runner import JobProgress, Runner
from ray_slots.model.demand import MARKS_AMOUNT, job_mark
from ray_slots.model.jobs import Job, JobCommand, JobEnd, JobPlace, JobState, Ruling
from ray_slots.policy.job_queue import JobQueue
from ray_slots.protocol.job_files import JobFiles
from ray_slots.ray_compat import jobs, reserved
from ray_slots.system import envvars, log, store

_LOOK_S = 0.2
_RETRY_S = 1.0


class SentBack(Exception):
    """Why a job that has not begun waits again, at its old place."""


class RunnerDied(SentBack):
    """The same, where that may happen each time."""


@functools.cache
def _runner_class() -> Any:
    return ray.remote(Runner)


class JobAttempt:
    def __init__(
        self, number: int, queue: JobQueue, files: JobFiles, save: Callable[[Job], None]
    ) -> None:
        self._number = number
        self._queue = queue
        self._files = files
        self._save = save
        self._runner: Any = None
        self._group = self._job.runner if self._job.is_reserved else ""

    @property
    def _job(self) -> Job:
        return self._queue.jobs[self._number]

    def cancel(self) -> None:
        """Once the job's record says who has asked."""
        if self._runner and self._job.state is JobState.RUNNING:
            self._runner.stop.remote(self._job.cancelled_by)

    async def begin(self) -> JobEnd | None:
        """None if it runs. It may have done so since before this queue began."""
        command = self._files.load_command(self._number)
        if command is None:
            return JobEnd(JobState.FAILED, "its command has been removed from the head")
        if self._job.state is JobState.RUNNING:
            with contextlib.suppress(ValueError):  # `follow` says that it has gone.
                self._runner = ray.get_actor(self._job.runner, jobs.RUNNERS_NAMESPACE)
        else:
            try:
                self._runner = self._make_runner(command)
                place = await self._await_runner()
            except (RuntimeEnvSetupError, ValueError, TypeError, TimeoutError) as error:
                return JobEnd(JobState.FAILED, f"it could not be started: {error}")
            except RayError as error:
                raise RunnerDied(" ".join(str(error).split())) from None
            if place is None:
                return JobEnd(JobState.CANCELLED, f"{self._job.cancelled_by} cancelled it")
            running = JobState.RUNNING
            self._save(replace(self._job, state=running, place=place, started_at=time.time()))
        if self._runner:
            self._runner.start.options(max_task_retries=-1).remote(command)
        return None

    def _make_runner(self, command: JobCommand) -> Any:
        job = self._job
        resources = {**job.resources, job_mark(job.number): MARKS_AMOUNT}
        if not (job.needs_a_slot or jobs.may_run_anywhere()):
            resources.update(jobs.HEAD_ONLY)
        runtime_env = jobs.runners_runtime_env(job, command)
        if command.env is not None:  # Its Python is the caller's, so no preload is of use.
            runtime_env["env_vars"][envvars.NO_MODULES] = "1"
        options = _runner_class().options(
            **reserved.options(job.runner, resources, {**job.selector, **job.pin}, job.is_reserved),
            namespace=jobs.RUNNERS_NAMESPACE,
            get_if_exists=True,
            runtime_env=runtime_env,
            max_concurrency=4,
            enable_task_events=False,
        )
        return options.remote(job)

    async def _await_runner(self) -> JobPlace | None:
        """None if the job was cancelled meanwhile. Only a start has a deadline, and no wait."""
        answer = asyncio.ensure_future(self._call("place"))
        placed_at = None
        try:
            while not self._job.cancelled_by:
                if answer.done():
                    place: JobPlace = answer.result()
                    return place
                verdict = self._queue.verdicts.get(self._number)
                if verdict and verdict.ruling is Ruling.LOST:
                    raise SentBack(verdict.why)
                if not self._job.needs_a_slot or (verdict and verdict.ruling is Ruling.PLACED):
                    placed_at = placed_at or time.monotonic()
                if placed_at and time.monotonic() > placed_at + jobs.start_timeout_s():
                    remedy = "raise RAY_JOB_START_TIMEOUT_SECONDS under `env`"
                    raise TimeoutError(f"its runtime_env was not set up in time; {remedy}")
                await asyncio.wait([answer], timeout=_LOOK_S)
        finally:
            answer.cancel()
        return None

    async def _call(self, method: str, *arguments: object) -> Any:
        while True:
            try:
                return await getattr(self._runner, method).remote(*arguments)
            except ActorUnavailableError:  # Silence is not death.
                await asyncio.sleep(_RETRY_S)

    async def follow(self) -> JobEnd:
        offset = self._files.output_size(self._number)
        with contextlib.suppress(RayError):  # Said below.
            while self._runner:
                if self._job.cancelled_by:
                    self.cancel()
                progress: JobProgress = await self._call("progress", offset)
                output, end = progress
                offset += len(output)
                store.append(self._files.output_path(self._number), output)
                if end:
                    return end
        slot = self._job.place.slot if self._job.place else "its slot"
        cause = f"its runner or its node on {slot} has died; `ray-slots events` has a node's cause"
        return JobEnd(JobState.FAILED, cause)

    async def give_back(self, has_all_output: bool) -> None:
        """The job's resources. Its end has to be on record by now."""
        if self._runner:
            with log.failure("remove a job's output from its node", RayError):
                if has_all_output:
                    await self._runner.forget_output.remote()
            ray.kill(self._runner)
        if self._group:
            reserved.release(self._group)

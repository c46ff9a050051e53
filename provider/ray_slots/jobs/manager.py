"""The queue of jobs. It lives in the event loop of the head's dashboard agent.

Each change is written down before it is acted on, so the next head's agent goes on from there.
"""

from __future__ import annotations

import asyncio
import os
import secrets
import shlex
import time
from collections.abc import Callable, Coroutine
from dataclasses import replace
from typing import Any

from ray_slots.jobs import unused
from ray_slots.jobs.attempt import JobAttempt, RunnerDied, SentBack
from ray_slots.model.jobs import (
    MOST_WAITING,
    Job,
    JobCommand,
    JobEnd,
    JobNeeds,
    JobOrders,
    JobState,
    Ruling,
)
from ray_slots.policy.job_queue import JobQueue
from ray_slots.protocol import control, latest, paths
from ray_slots.protocol import plan as plans
from ray_slots.protocol.job_files import JobFiles, ended
from ray_slots.protocol.jobs import CancelJobs, LiveJobs, SubmitJob
from ray_slots.protocol.messages import Handlers
from ray_slots.protocol.node_shell import own_spec
from ray_slots.ray_compat import jobs
from ray_slots.system import envvars, log, store
from ray_slots.system.errors import HostError, describe
from ray_slots.system.runtime import REAL

_VERDICT_S = 2.0  # For the scheduler to say that no slot could ever serve a new job.
_LOOK_S = 0.01
_MOST_RETURNS = 10  # To the queue, of a job whose runner never starts.
_PRUNE_EVERY = 100  # Jobs.
_QUEUE_SOCKET = "queue.sock"


class JobManager:
    def __init__(self, ray_jobs: jobs.RayJobs) -> None:
        self._spec = spec = own_spec()
        self._host_dir = paths.host_dir(spec.settings)
        self._epoch = plans.read(os.environ[envvars.PLAN]).epoch
        self._ray_jobs = ray_jobs
        self._loop = asyncio.get_running_loop()
        self._to_monotonic_s = time.monotonic() - time.time()
        self._queue = JobQueue(basis=secrets.randbits(40))
        self._attempts: dict[int, JobAttempt] = {}
        self._returns: dict[int, int] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._submitting = asyncio.Lock()
        self._changed = asyncio.Event()
        self._is_closed = False
        self._scheduler = latest.Latest[JobNeeds, JobOrders](JobOrders, self._hear)
        self.files = JobFiles(self._host_dir)
        self._recover()
        listener = control.listen_at(spec.path(_QUEUE_SOCKET))
        REAL.spawn("taking jobs", control.serve, listener, self._answer)
        REAL.spawn("following the scheduler", self._scheduler.call, paths.jobs_line(self._epoch))
        self._spawn(self._tell_scheduler())
        self._spawn(self._pin_packages())
        self._spawn(unused.end_cluster_when_unused(self._queue, self._close_if_empty))
        self._write_address(spec.path(_QUEUE_SOCKET))

    def _write_address(self, path: str) -> None:
        store.write_private(os.path.join(self._host_dir, paths.QUEUE_ADDRESS_FILE), path.encode())

    def _recover(self) -> None:
        self.files.end_all("Ray was started afresh on the head", sparing_epoch=self._epoch)
        self._queue.newest = max(self.files.numbers(), default=0)
        for job in reversed([job for job in self.files.newest_first() if not job.state.is_over]):
            self._queue.put(job)
            if job.state is not JobState.WAITING:
                self._begin(job.number)
        self._changed.set()

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        async def reported() -> None:
            try:
                await work
            except Exception:
                log.crash("the queue of jobs")

        task = self._loop.create_task(reported())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _save(self, job: Job) -> None:
        self._queue.put(job)
        self._changed.set()
        with log.failure("write a job's record", OSError):  # A full disk must end no work.
            self.files.save(job)

    # Requests.

    def _answer(self, call: control.Call) -> None:
        """In a thread of its own."""

        def in_loop(work: Callable[..., Any]) -> Callable[..., Any]:
            async def run(given: dict[str, Any]) -> Any:
                result = work(**given)
                return await result if asyncio.iscoroutine(result) else result

            return lambda **given: asyncio.run_coroutine_threadsafe(run(given), self._loop).result()

        handlers = Handlers()
        handlers.add(SubmitJob, in_loop(self._submit_command))
        handlers.add(CancelJobs, in_loop(self.cancel))
        handlers.add(LiveJobs, in_loop(self._queue.shown))
        call.answer(handlers)

    async def _submit_command(self, token: str, command: JobCommand, **more: Any) -> Job:
        """For `ray-slots run`, which hears at once if no slot could ever serve its job."""
        try:
            job = await self.submit(command, id="", token=token, **more)
        except ValueError as error:
            raise HostError(str(error)) from None
        deadline = time.monotonic() + _VERDICT_S
        while job.needs_a_slot and self._queue.newest_judged < job.number:
            if time.monotonic() > deadline:
                break
            await asyncio.sleep(_LOOK_S)
        verdict = self._queue.verdicts.get(job.number)
        if verdict and verdict.ruling is Ruling.HOPELESS:
            await self._end(job.number, JobEnd(JobState.FAILED, verdict.why))
            raise HostError(verdict.why)
        return next(iter(self._queue.shown(job.number)), job)

    async def submit(
        self,
        command: JobCommand,
        id: str,
        resources: dict[str, float],
        selector: dict[str, str] | None = None,
        name: str = "",
        time_s: float = 0,
        token: str = "",
    ) -> Job:
        """Without an id, its number is its id. ValueError says why it is refused."""
        async with self._submitting:
            if repeated := self._repeated(token):
                return repeated
            self._require_room()
            is_shell_text = command.env is None
            job = Job(
                number=self._queue.newest,
                id=id,
                name=name or command.metadata.get("job_name", ""),
                command=command.words[-1] if is_shell_text else shlex.join(command.words),
                epoch=self._epoch,
                submitted_at=time.time(),
                resources=resources,
                selector=selector or {},
                time_s=time_s,
                token=token,
            )
            job = await self._enter(job, command)
        if not job.needs_a_slot:
            self._admit(job, pin={})
        if job.number % _PRUNE_EVERY == 0:
            REAL.spawn("removing old jobs", self.files.remove_oldest)
        return job

    def _repeated(self, token: str) -> Job | None:
        newest = self._queue.newest
        ended_lately = map(self.files.load, range(newest, max(0, newest - 3), -1))
        known = (*self._queue.jobs.values(), *filter(None, ended_lately)) if token else ()
        return next((job for job in known if job.token == token), None)

    def _require_room(self) -> None:
        if self._is_closed:
            raise ValueError("the cluster has long been unused, and is ending")
        if self._queue.count_waiting() >= MOST_WAITING:
            remedy = "submit more when some have ended, or have each job do more"
            raise ValueError(f"{MOST_WAITING:,} jobs are waiting, which is the most; {remedy}")

    async def _enter(self, job: Job, command: JobCommand) -> Job:
        given_id = job.id
        while True:
            job = replace(job, number=job.number + 1, id=given_id or str(job.number + 1))
            self.files.save_command(job.number, command)
            if await self._ray_jobs.add(job, command):
                break
            if given_id:
                raise ValueError(f"a job with the id {given_id} already exists; choose another")
        self._save(job)
        return job

    def cancel(self, numbers: tuple[int, ...], who: str) -> tuple[Job, ...]:
        cancelled = [self._queue.jobs[number] for number in numbers if number in self._queue.jobs]
        for job in cancelled:
            if attempt := self._attempts.get(job.number):
                self._save(replace(job, cancelled_by=job.cancelled_by or who))
                attempt.cancel()
            else:
                self._spawn(
                    self._end(job.number, JobEnd(JobState.CANCELLED, f"{who} cancelled it"))
                )
        return tuple(cancelled)

    def find(self, id: str) -> Job | None:
        live = (job for job in self._queue.jobs.values() if job.id == id)
        on_record = (job for job in self.files.newest_first() if job.id == id)
        return next(live, None) or next(on_record, None)

    def _close_if_empty(self) -> bool:
        self._is_closed = not (self._queue.jobs or self._submitting.locked())
        if self._is_closed:
            self._write_address("")
        return self._is_closed

    # The scheduler.

    async def _tell_scheduler(self) -> None:
        while await self._changed.wait():
            self._changed.clear()
            began = time.thread_time()
            grace_s = self._spec.settings.timing.grace_s
            self._scheduler.send(self._queue.needs(grace_s, self._to_monotonic_s))
            await asyncio.sleep(4 * (time.thread_time() - began))  # However long the queue.

    def _hear(self, orders: JobOrders | None) -> None:
        if orders:
            self._loop.call_soon_threadsafe(self._follow_orders, orders)

    def _follow_orders(self, orders: JobOrders) -> None:
        for verdict in orders.verdicts if self._queue.hear(orders) else ():
            job = self._queue.jobs.get(verdict.number)
            if job and job.state is JobState.WAITING and verdict.ruling is Ruling.ADMITTED:
                self._admit(job, verdict.pin, verdict.is_reserved)

    async def _pin_packages(self) -> None:
        while True:
            await asyncio.sleep(jobs.pinned_s() / 3)
            waiting = [job for job in self._queue.jobs.values() if job.place is None]
            with log.failure("keep the packages of waiting jobs", Exception):
                await asyncio.to_thread(self._pin_each, waiting)

    def _pin_each(self, waiting: list[Job]) -> None:
        commands = filter(None, (self.files.load_command(job.number) for job in waiting))
        for command in {command.runtime_env: command for command in commands}.values():
            self._ray_jobs.pin_packages(command)

    # Each job.

    def _admit(self, job: Job, pin: dict[str, str], is_reserved: bool = False) -> None:
        runner = f"{job.number}-{secrets.token_hex(4)}"
        self._save(
            replace(job, state=JobState.STARTING, pin=pin, is_reserved=is_reserved, runner=runner)
        )
        self._begin(job.number)

    def _begin(self, number: int) -> None:
        self._attempts[number] = JobAttempt(number, self._queue, self.files, self._save)
        self._spawn(self._see_through(number))

    async def _see_through(self, number: int) -> None:
        attempt, has_run = self._attempts[number], False
        try:
            self._ray_jobs.connect()
            end = await attempt.begin()
            if end is None:
                node = self._spec.node
                job = self._queue.jobs[number]
                await self._ray_jobs.note_running(job, node.ip, node.ports["agent_http"])
                end = await attempt.follow()
                has_run = end.exit_code is not None
        except SentBack as cause:
            end = self._send_back(number, cause)
        except Exception as error:
            log.crash("running a job")
            end = JobEnd(JobState.FAILED, f"the queue has failed at it: {describe(error)}")
        del self._attempts[number]
        noting = self._end(number, end) if end else asyncio.sleep(0)
        await asyncio.gather(attempt.give_back(has_run), noting)

    def _send_back(self, number: int, why: SentBack) -> JobEnd | None:
        job = self._queue.jobs[number]
        log.note(f"job {job.id} has not started, and waits again: {why}")
        self._returns[number] = self._returns.get(number, 0) + isinstance(why, RunnerDied)
        if job.cancelled_by:
            return JobEnd(JobState.CANCELLED, f"{job.cancelled_by} cancelled it")
        if self._returns[number] > _MOST_RETURNS or not job.needs_a_slot:
            return JobEnd(JobState.FAILED, f"it could not be started: {why}")
        self._save(replace(job, state=JobState.WAITING, pin={}, runner=""))
        return None

    def _end(self, number: int, end: JobEnd) -> Coroutine[Any, Any, None]:
        """It is on our record at once, and on Ray's when the result has been awaited."""
        job = ended(self._queue.jobs[number], end)
        self._returns.pop(number, None)
        self._save(job)
        return self._ray_jobs.note_end(job, self.files.output_path(number))


def main() -> None:
    """As the head's dashboard agent starts."""
    log.begin(paths.host_dir(own_spec().settings), "queue of jobs")
    jobs.take_over(JobManager)

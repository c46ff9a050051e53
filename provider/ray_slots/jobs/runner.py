"""The actor that has one job's resources. It runs the command, and hands its output to the head."""

from __future__ import annotations

import contextlib
import errno
import os
import signal
import subprocess
import threading
import time
from dataclasses import replace
from typing import IO, NamedTuple

import ray

from ray_slots.jobs import environment
from ray_slots.model.jobs import Job, JobCommand, JobEnd, JobPlace, JobState
from ray_slots.protocol import control
from ray_slots.protocol.node_shell import own_spec
from ray_slots.protocol.paths import host_dir
from ray_slots.ray_compat import jobs
from ray_slots.system import envvars, log, procs, store, working_dirs
from ray_slots.system.errors import HostError, describe
from ray_slots.system.programs import Program
from ray_slots.system.runtime import REAL

_CHUNK_BYTES = 2**20
_NEWS_S = 2.0
_SHORTEST_POLL_S, _LONGEST_POLL_S = 0.005, 0.1
_NOT_FOUND, _NOT_RUNNABLE, _SIGNALLED = 127, 126, 128  # Exit codes, as a shell has them.
_UNLESS_TOLD = 'read -r _ || exec "$@"'


class JobProgress(NamedTuple):
    output: bytes
    end: JobEnd | None  # Only with the last of the output.


class Runner:
    """Each call is safe to repeat."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._spec = spec = own_spec()
        log.begin(host_dir(spec.settings), f"runner of job number {job.number}")
        # The host keeps its end, should the head never hear of it.
        self._output = jobs.output_path(job)
        self._mark = f"job-{job.runner}"
        self._starting = threading.Lock()
        self._stop_for: JobEnd | None = None
        self._is_to_end = threading.Event()
        self._end: JobEnd | None = None
        self._has_ended = threading.Event()

    def place(self) -> JobPlace:
        gpus = environment.own_gpus() if self._job.gpus else ()
        ray_node_id = ray.get_runtime_context().get_node_id()
        return JobPlace(self._spec.launch.slot.name, self._spec.node.id, gpus, ray_node_id)

    def start(self, command: JobCommand) -> None:
        if self._starting.acquire(blocking=False):
            REAL.spawn("running a job", self._run, command)

    def stop(self, who: str) -> None:
        self._stop_for = self._stop_for or JobEnd(JobState.CANCELLED, f"{who} cancelled it")
        self._is_to_end.set()

    def progress(self, offset: int) -> JobProgress:
        """Waits a little for news."""
        began = time.monotonic()
        while True:
            end = self._end
            output = store.chunk(self._output, offset, _CHUNK_BYTES)
            waited_s = time.monotonic() - began
            if output or end or waited_s > _NEWS_S:
                return JobProgress(output, end if len(output) < _CHUNK_BYTES else None)
            self._has_ended.wait(min(max(_SHORTEST_POLL_S, waited_s / 10), _LONGEST_POLL_S))

    def forget_output(self) -> None:
        """The head has all of it."""
        store.remove(self._output)

    def _run(self, command: JobCommand) -> None:
        try:
            with open(self._output, "ab", buffering=0) as output:
                self._end = self._with_kept_folder(self._outcome(command, output), output)
        except Exception as error:  # Or the head would wait for it for ever.
            log.crash("running a job")
            self._end = JobEnd(JobState.FAILED, f"its runner has failed: {describe(error)}")
        self._has_ended.set()

    def _outcome(self, command: JobCommand, output: IO[bytes]) -> JobEnd:
        host = self._spec.launch.slot.host
        if command.folder and not os.path.isdir(command.folder):
            remedy = "copy or mount it at the same path there, or send it with `file_mounts`"
            return JobEnd(JobState.FAILED, f"host {host} has no folder {command.folder}; {remedy}")
        env = environment.for_command(self._job, command, self._spec)
        procs.become_subreaper()
        signal.pthread_sigmask(signal.SIG_SETMASK, [])  # Ray blocks SIGINT, and that is inherited.
        with self._watchdog() as watchdog:
            try:
                process = subprocess.Popen(
                    command.words,
                    cwd=command.folder or None,
                    env={**env, envvars.OWNED_PROCESS: self._mark},
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                    start_new_session=True,
                )
            except OSError as error:
                code = _NOT_FOUND if error.errno == errno.ENOENT else _NOT_RUNNABLE
                cause = f"`{command.words[0]}` cannot be run on host {host}: {error.strerror}"
                return JobEnd(JobState.FAILED, cause, code)
            end = self._await(process, jobs.how_to_stop(env, self._spec.settings.timing.grace_s))
            assert watchdog.stdin
            with contextlib.suppress(BrokenPipeError):  # It has ended with the node's work.
                watchdog.stdin.write(b"\n")
        return end

    def _watchdog(self) -> subprocess.Popen[bytes]:
        sweep = [*Program.JOB_SWEEP.command, self._mark, self._spec.scope]
        self._watching = subprocess.Popen(
            ["/bin/sh", "-c", _UNLESS_TOLD, "ray-slots: job-sweep", *sweep],
            stdin=subprocess.PIPE,
            bufsize=0,
            start_new_session=True,
        )
        return self._watching

    def _await(self, process: subprocess.Popen[bytes], stopping: jobs.Stopping) -> JobEnd:
        """Until all that it has started is gone, since the GPUs then go to the next job."""

        def await_exit() -> None:
            while (child := os.wait())[0] != process.pid:
                continue  # An orphan, which would stay a zombie for as long as the job runs.
            process.returncode = os.waitstatus_to_exitcode(child[1])
            self._is_to_end.set()

        waiting = REAL.spawn("waiting for a job", await_exit)
        if not self._is_to_end.wait(self._job.time_s or None):
            cause = f"it reached its time limit of {self._job.time_s:g} s"
            self._stop_for = JobEnd(JobState.FAILED, cause, is_out_of_time=True)
        stop_for = self._stop_for if process.returncode is None else None
        if node_ends_for := self._why_node_ends():
            stop_for = stop_for or JobEnd(JobState.FAILED, f"its node was ended: {node_ends_for}")
            while self._find():  # They have had SIGTERM, and many exit at once on a second.
                time.sleep(_LONGEST_POLL_S)
        while procs.end(self._find, stopping.grace_s, ask=signal.Signals[stopping.signal_name]):
            continue  # One that is stuck in the driver survives SIGKILL, and keeps its GPU.
        waiting.join()
        code = process.returncode
        end = stop_for or _by_itself(code)
        return replace(end, exit_code=code if code >= 0 else _SIGNALLED - code)

    def _find(self) -> set[procs.Process]:
        tree, scope = procs.Tree(), self._spec.scope
        below = tree.below([os.getpid()], scope, without=[self._watching.pid])
        return below | tree.marked(envvars.OWNED_PROCESS, self._mark, scope)

    def _why_node_ends(self) -> str:
        with log.failure("ask whether the node is ending", OSError, HostError):
            return control.ask(self._spec.scope, control.Describe()).cause
        return ""

    def _with_kept_folder(self, end: JobEnd, output: IO[bytes]) -> JobEnd:
        folder = os.getcwd()
        if not working_dirs.has_output(folder):
            return end
        place = f"{folder} on host {self._spec.launch.slot.host}"
        output.write(
            os.fsencode(f"\nray-slots: what was saved stays in {place}, until you delete it.\n")
        )
        return replace(end, kept_folder=folder)


def _by_itself(code: int) -> JobEnd:
    if code < 0:
        return JobEnd(JobState.FAILED, f"its command was killed: {signal.strsignal(-code)}")
    state = JobState.FAILED if code else JobState.SUCCEEDED
    return JobEnd(state, f"its command ended with exit code {code}", is_plain_exit=True)

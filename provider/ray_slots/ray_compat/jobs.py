"""Ray's job API, with our queue behind it in the place of Ray's job manager.

Ray makes a job's actor at once, so jobs have no order, and it keeps a job's output on the job's
node. Here its records, its HTTP API and its commands stay as they are.
"""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import importlib
import json
import os
from collections.abc import AsyncIterator, Callable, Mapping
from typing import Any, NamedTuple, Protocol

from ray_slots.model.jobs import Job, JobCommand, JobState
from ray_slots.protocol.job_files import JobFiles
from ray_slots.ray_compat import session
from ray_slots.system import store
from ray_slots.system.ports import join_address

HEAD_ONLY = {"node:__internal_head__": 0.001}
RUNNERS_NAMESPACE = "_ray_internal_slots"  # With this beginning, Ray does not list it.
_STATUSES = {JobState.SUCCEEDED: "SUCCEEDED", JobState.FAILED: "FAILED"}
_TAIL_S = 0.1
_LAST_OUTPUT_BYTES = 4000


def _module(name: str) -> Any:
    return importlib.import_module(f"ray.dashboard.modules.job.{name}")


class Queue(Protocol):
    """What Ray's API needs of ours."""

    files: JobFiles

    async def submit(
        self, command: JobCommand, id: str, resources: dict[str, float], selector: dict[str, str]
    ) -> Job: ...

    def cancel(self, numbers: tuple[int, ...], who: str) -> tuple[Job, ...]: ...

    def find(self, id: str) -> Job | None: ...


def take_over(make_queue: Callable[[RayJobs], Queue]) -> None:
    """In the head's dashboard agent."""
    agent = _module("job_agent").JobAgent

    def get_job_manager(self: Any) -> Any:
        if not self._job_manager:
            ray_jobs = RayJobs(self._dashboard_agent)
            self._job_manager = _JobManager(ray_jobs, make_queue(ray_jobs))
        return self._job_manager

    async def run(self: Any, _: object) -> None:
        get_job_manager(self)

    agent.get_job_manager, agent.run = get_job_manager, run


class RayJobs:
    """Ray's own record of each job, which `ray job list` and the dashboard show."""

    def __init__(self, agent: Any) -> None:
        self._agent = agent
        self.infos = _module("common").JobInfoStorageClient(agent.gcs_client, agent.log_dir)

    def connect(self) -> None:
        """As a driver, and as the agent itself would."""
        ray = importlib.import_module("ray")
        if not ray.is_initialized():
            ray.init(
                address=self._agent.gcs_address,
                log_to_driver=False,
                configure_logging=False,
                namespace="_ray_internal_dashboard",
                _skip_env_hook=True,
            )

    async def add(self, job: Job, command: JobCommand) -> bool:
        """False if its id is taken."""
        common, resources = _module("common"), dict(job.resources)
        info = common.JobInfo(
            entrypoint=job.command,
            status=common.JobStatus.PENDING,
            message="Job has not started yet. `ray-slots queue` says what it waits for.",
            start_time=int(1000 * job.submitted_at),
            metadata=command.metadata,
            runtime_env=json.loads(command.runtime_env),
            entrypoint_num_cpus=resources.pop("CPU", 0),
            entrypoint_num_gpus=resources.pop("GPU", 0),
            entrypoint_memory=int(resources.pop("memory", 0)),
            entrypoint_resources=resources or None,
        )
        return bool(await self.infos.put_info(job.id, info, overwrite=False))

    def pin_packages(self, command: JobCommand) -> None:
        """Keep a waiting job's uploaded `working_dir` and modules for another while."""
        env = json.loads(command.runtime_env)
        for uri in (env.get("working_dir"), *(env.get("py_modules") or ())):
            if str(uri).startswith("gcs://"):
                self._agent.gcs_client.pin_runtime_env_uri(uri, pinned_s())

    async def note_running(self, job: Job, agent_ip: str, agent_port: int) -> None:
        """Ray asks that agent for the job's output."""
        assert job.place
        whereabouts = {
            "driver_agent_http_address": f"http://{join_address(agent_ip, agent_port)}",
            "driver_node_id": job.place.ray_node_id,
        }
        await self._put_status(job, "RUNNING", jobinfo_replace_kwargs=whereabouts)

    async def note_end(self, job: Job, output_path: str) -> None:
        assert job.end
        message = f"The job has ended: {job.end.cause}."
        last = store.tail(output_path, _LAST_OUTPUT_BYTES).decode(errors="replace")
        if job.state is JobState.FAILED and last:
            message += " Its output ends:\n" + "".join(last.splitlines(keepends=True)[-10:])
        status = _STATUSES.get(job.state, "STOPPED")
        await self._put_status(job, status, message=message, driver_exit_code=job.end.exit_code)

    async def _put_status(self, job: Job, status: str, **more: Any) -> None:
        known = await self.infos.get_status(job.id, timeout=None)
        if known is not None and not known.is_terminal():
            wanted = _module("common").JobStatus[status]
            await self.infos.put_status(job.id, wanted, timeout=None, **more)


def pinned_s() -> int:
    """Ray deletes an uploaded package that no actor has used for this long."""
    return max(1, int(os.environ.get("RAY_RUNTIME_ENV_TEMPORARY_REFERENCE_EXPIRATION_S", 600)))


class _JobManager:
    """With the methods that Ray's `JobAgent` calls."""

    def __init__(self, ray_jobs: RayJobs, queue: Queue) -> None:
        self._infos = ray_jobs.infos
        self._queue = queue

    def job_info_client(self) -> Any:
        return self._infos

    async def submit_job(self, entrypoint: str, submission_id: str | None, **given: Any) -> str:
        amounts = {
            **(given["entrypoint_resources"] or {}),
            "CPU": given["entrypoint_num_cpus"],
            "GPU": given["entrypoint_num_gpus"],
            "memory": given["entrypoint_memory"],
        }
        command = JobCommand(
            words=("/bin/sh", "-c", entrypoint),
            runtime_env=json.dumps(given["runtime_env"] or {}),
            metadata=given["metadata"] or {},
        )
        job = await self._queue.submit(
            command,
            id=submission_id or _module("job_manager").generate_job_id(),
            resources={name: amount for name, amount in amounts.items() if amount},
            selector=given.get("entrypoint_label_selector") or {},
        )
        return job.id

    def stop_job(self, job_id: str) -> bool:
        job = self._queue.find(job_id)
        return bool(job and self._queue.cancel((job.number,), "`ray job stop`"))

    async def delete_job(self, job_id: str) -> bool:
        status = await self._infos.get_status(job_id)
        if status is None or not status.is_terminal():
            raise RuntimeError(f"job {job_id} is {status}; stop it before you delete it")
        await self._infos.delete_info(job_id)
        return True

    def get_job_logs(self, job_id: str) -> str:
        job = self._queue.find(job_id)
        return store.text(self._queue.files.output_path(job.number)) if job else ""

    async def tail_job_logs(self, job_id: str) -> AsyncIterator[str]:
        job, offset = self._queue.find(job_id), 0
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        while job:
            status = await self._infos.get_status(job_id)
            data = self._queue.files.read_output(job.number, offset)
            offset += len(data)
            if data:
                yield decoder.decode(data)
            elif status is None or status.is_terminal():
                return
            else:
                await asyncio.sleep(_TAIL_S)


def runners_runtime_env(job: Job, command: JobCommand) -> dict[str, Any]:
    """The job's own. Its processes are not nice, and on the head they see what the head does."""
    env: dict[str, Any] = json.loads(command.runtime_env)
    added = {"RAY_worker_niceness": "0"}
    if not job.needs_a_slot:
        added["RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"] = "1"
    return {**env, "env_vars": {**(env.get("env_vars") or {}), **added}}


def for_driver(job: Job, command: JobCommand, env: Mapping[str, str]) -> dict[str, str]:
    """`env`, for a command whose `ray.init()` is to join this cluster as this job."""
    ray = importlib.import_module("ray")
    metadata = {"job_submission_id": job.id, "job_name": job.name or job.id, **command.metadata}
    config = {"runtime_env": json.loads(command.runtime_env), "metadata": metadata}
    own = ("RAY_JOB_ID", "RAY_RAYLET_PID", "RAY_OVERRIDE_NODE_ID_FOR_TESTING")
    return {
        "PYTHONUNBUFFERED": "1",
        **{name: value for name, value in env.items() if name not in own},
        "RAY_ADDRESS": ray.get_runtime_context().gcs_address,
        "RAY_JOB_CONFIG_JSON_ENV_VAR": json.dumps(config),
    }


def output_path(job: Job) -> str:
    """In a worker: where Ray would have it. The link `session.LATEST` comes and goes."""
    folder = importlib.import_module("ray._private.worker").global_worker.node.get_logs_dir_path()
    return os.path.join(folder, session.JOB_LOGS.replace("*", f"{job.number}"))


class Stopping(NamedTuple):
    signal_name: str
    grace_s: float


def how_to_stop(env: Mapping[str, str], usual_grace_s: float) -> Stopping:
    """Ray has a variable for each of the two."""
    is_sigint = env.get("RAY_JOB_STOP_SIGNAL") == "SIGINT"
    with contextlib.suppress(KeyError, ValueError):  # It is not set, or is no number.
        usual_grace_s = float(env["RAY_JOB_STOP_WAIT_TIME_S"])
    return Stopping("SIGINT" if is_sigint else "SIGTERM", usual_grace_s)


def start_timeout_s() -> float:
    """For a job that has its resources, and whose `runtime_env` is being set up."""
    return float(os.environ.get("RAY_JOB_START_TIMEOUT_SECONDS", 900))


def may_run_anywhere() -> bool:
    """For a job that asks for nothing."""
    return os.environ.get("RAY_JOB_ALLOW_DRIVER_ON_WORKER_NODES") == "1"

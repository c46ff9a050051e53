"""A simulated cluster's jobs: the real queue, with a stand-in for the manager around it."""

from dataclasses import dataclass, replace

from ray_slots.model.jobs import Job, JobState, Ruling
from ray_slots.policy.job_queue import JobQueue

_LOOK_S, _GRACE_S = 0.05, 30


@dataclass(eq=False)
class Submitted:
    number: int
    seconds: float
    submitted_at: float
    work: object = None  # Its runner, once it has been admitted.

    @property
    def began_at(self):
        return self.work and self.work.began_at

    @property
    def is_done(self):
        return bool(self.work and self.work.is_done)


class SimulatedJobs:
    def __init__(self, cluster):
        self.queue, self.returns = JobQueue(basis=0), 0
        self._cluster, self._clock, self._gcs = cluster, cluster.clock, cluster.gcs
        self._submitted, self._scheduler, self._has_changed = {}, None, False
        self._look()

    def submit(self, seconds, gpus=1, node_type=None, time_s=0):
        number = self.queue.newest + 1
        resources = {"GPU": gpus, **({node_type: 1} if node_type else {})}
        self._put(Job(number, str(number), "", "", "", self._clock.now, resources, time_s=time_s))
        self._submitted[number] = Submitted(number, seconds, self._clock.now)
        return self._submitted[number]

    def why(self, submitted):
        return self.queue.shown(submitted.number)[0].why

    def _put(self, job):
        self.queue.put(job)
        self._has_changed = True

    def _look(self):
        for job in [each for each in self.queue.jobs.values() if each.pin]:
            work = self._submitted[job.number].work
            if work.is_done:
                self._put(replace(job, state=JobState.SUCCEEDED))
            elif work.began_at and job.state is JobState.STARTING:
                self._put(replace(job, state=JobState.RUNNING, started_at=work.began_at))
        scheduler = self._cluster.autoscaler.scheduling
        if scheduler and (self._has_changed or scheduler is not self._scheduler):
            self._scheduler, self._has_changed = scheduler, False
            scheduler.jobs.send = lambda orders: self._clock.soon(lambda: self._follow(orders))
            scheduler.jobs.hear(self.queue.needs(_GRACE_S, to_monotonic_s=0))
        self._clock.after(_LOOK_S, self._look)

    def _follow(self, orders):
        for verdict in orders.verdicts if self.queue.hear(orders) else ():
            job, submitted = self.queue.jobs.get(verdict.number), self._submitted[verdict.number]
            if verdict.ruling is Ruling.ADMITTED and job.state is JobState.WAITING:
                self._put(replace(job, state=JobState.STARTING, pin=verdict.pin))
                node_type = next((name for name in job.resources if name != "GPU"), None)
                more = {"cpus": 0, "kind": "actor", "labels": verdict.pin, "job": job.number}
                more["is_reserved"] = verdict.is_reserved
                submitted.work = self._gcs.submit(node_type, submitted.seconds, job.gpus, **more)
            elif verdict.ruling is Ruling.LOST and not submitted.began_at:
                self.returns += 1
                self._gcs.end(submitted.work)
                self._put(replace(job, state=JobState.WAITING, pin={}))

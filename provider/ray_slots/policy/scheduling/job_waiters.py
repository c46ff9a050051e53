"""Jobs as waiters. Ray hears of a job only once it is admitted here, which gives them an order.

A later job passes an earlier one only on GPUs that the earlier one is not waiting for, or if its
time limit shows that it will be done before the earlier one could start.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence

from ray_slots.model.demand import Bundle, Demand, DemandKind
from ray_slots.model.jobs import JobNeeds, JobOrders, JobVerdict, QueuedJob, Ruling
from ray_slots.model.nodes import NODE_LABEL, SLOT_LABEL, slot_label
from ray_slots.policy.scheduling import fitting, reasons
from ray_slots.policy.scheduling.job_reservations import Reservations
from ray_slots.policy.scheduling.observation import Observation
from ray_slots.policy.scheduling.serving import Server
from ray_slots.policy.scheduling.waiters import Waiter


class JobWaiters:
    def __init__(self, observed: Observation, server: Server, now: float) -> None:
        self._observed = observed
        self._needs = needs = observed.jobs or JobNeeds()
        self._server = server
        self._chooser = server.chooser
        self._now = now
        self._placed = {number for node in observed.ray.nodes.values() for number in node.jobs}
        # As for a moment after a job's start, and after the GCS's. Ray then shows too much room.
        running = {job.number for job in needs.admitted if job.is_running}
        self._is_ray_behind = not running <= self._placed
        self._line = collections.deque((job, job.bundle) for job in needs.waiting)
        self._waiters: dict[Bundle, Waiter] = {}  # One for each size of job.
        self._reservations = Reservations(observed, server, now)
        self._pending = {
            str(job.number): job
            for job in needs.admitted
            if not (job.is_running or job.number in self._placed)
        }
        self._verdicts: list[JobVerdict] = []
        # By size: the shortest time limit with which a job has been refused. None is no limit.
        self._refused: dict[Bundle, float | None] = {}

    def demands(self) -> list[Demand]:
        counts: collections.Counter[Bundle] = collections.Counter()
        for job, size in self._line:
            counts[size] += 1 + job.unlisted
        admitted = [
            Demand(DemandKind.ADMITTED_JOB, (job.bundle,), name=job.id, id=number)
            for number, job in self._pending.items()
        ]
        return [*admitted, *(Demand(DemandKind.JOBS, (size,), n) for size, n in counts.items())]

    def line_up(self, waiters: Sequence[Waiter]) -> None:
        """To other work, all jobs together are one waiter."""
        gpus = sum(fitting.whole_gpus(job.bundle) for job in self._needs.admitted)
        for waiter in waiters:
            if waiter.kind is DemandKind.JOBS:
                self._waiters[waiter.whole] = waiter
                waiter.gpus_had = gpus
                waiter.history.served_at = self._now if gpus else waiter.history.served_at

    def serve_once(self) -> bool:
        """The next job that can be given GPUs. False if there is none."""
        while self._line:
            job, size = self._line.popleft()
            waiter = self._waiters[size]
            if self._could_differ(job, size) and self._serve(job, waiter):
                waiter.lacking -= 1
                for other in self._waiters.values():
                    other.gpus_had += 0 if other is waiter else fitting.whole_gpus(size)
                return True
            if self._line:
                self._reservations.make(job, size)
        return False

    def _could_differ(self, job: QueuedJob, size: Bundle) -> bool:
        """From an earlier one of its size that has been refused."""
        if size not in self._refused:
            return True
        refused_s = self._refused[size]
        return job.longest_s is not None and (refused_s is None or job.longest_s < refused_s)

    def _serve(self, job: QueuedJob, waiter: Waiter) -> bool:
        with self._reservations.against(job):
            if node := self._node_with_room(waiter.whole):
                self._chooser.draft.assign(waiter.whole, node)
                waiter.gpus_had += fitting.whole_gpus(waiter.whole)
                return self._admit(job, waiter, self._pin(node))
            pick = self._chooser.choose(waiter, waiter.whole, not waiter.has_taken_busy_gpus)
            if pick is None:
                self._refuse(job, waiter)
                return False
        self._server.give(waiter, pick)
        if not pick.cost.waits_for_work:
            return self._admit(job, waiter, {SLOT_LABEL: slot_label(pick.offer.slot.name)})
        why = reasons.held(waiter, [pick], self._chooser, self._now)
        self._verdicts.append(JobVerdict(job.number, Ruling.WAITS, why))
        return True

    def _admit(self, job: QueuedJob, waiter: Waiter, pin: dict[str, str]) -> bool:
        if not self._is_ray_behind:
            verdict = JobVerdict(job.number, Ruling.ADMITTED, "", pin, bool(waiter.rivals))
            self._verdicts.append(verdict)
        return True

    def _refuse(self, job: QueuedJob, waiter: Waiter) -> None:
        observed = self._observed
        running = [node.total for node in observed.ray.nodes.values()]
        never = reasons.hopeless(waiter, observed.offers, running)
        why = never or reasons.blocked(waiter, observed.offers, self._chooser)
        waiter.why = waiter.why or why
        if never:
            alike = [job, *(later for later, size in self._line if size == waiter.whole)]
            self._verdicts += [JobVerdict(other.number, Ruling.HOPELESS, why) for other in alike]
        else:
            self._verdicts.append(JobVerdict(job.number, Ruling.WAITS, why))
        self._refused[waiter.whole] = 0 if never else job.longest_s

    def _node_with_room(self, size: Bundle) -> str | None:
        """A key of `Draft.unused`."""

        def is_open(key: str) -> bool:
            node = self._server.nodes.get(key)
            if node is None:  # The head, one that was started by hand, or one of this round's.
                return key not in self._server.awaited_slots
            all_gpus = self._server.all_gpus_of(node)
            is_promised = size.gpus and any(map(self._chooser.promised_away, all_gpus))
            return not (is_promised or node.is_unreachable)

        draft = self._chooser.draft
        return draft.first_fit(size, list(filter(is_open, draft.unused)))

    def _pin(self, key: str) -> dict[str, str]:
        labels = self._chooser.draft.unused[key].labels
        label = NODE_LABEL if NODE_LABEL in labels else SLOT_LABEL
        return {label: labels[label]}

    def answer(self, waiters: Sequence[Waiter]) -> JobOrders:
        verdicts = self._verdicts.copy()
        for job in self._needs.admitted:
            if job.number in self._placed and not job.is_running:
                verdicts.append(JobVerdict(job.number, Ruling.PLACED))
        for waiter in waiters:
            if waiter.kind is not DemandKind.ADMITTED_JOB:
                continue
            if waiter.has_lost_its_slot(self._now):
                why = reasons.blocked(waiter, self._observed.offers, self._chooser)
                verdicts.append(JobVerdict(int(waiter.demand.id), Ruling.LOST, why))
            elif waiter.why:
                verdicts.append(JobVerdict(int(waiter.demand.id), Ruling.WAITS, waiter.why))
        return JobOrders(self._needs.basis, self._needs.newest, tuple(verdicts))

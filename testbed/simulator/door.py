"""The front door's real lanes, their clients, and services that only take time."""

import functools
import heapq
import itertools
from dataclasses import dataclass, field

from ray_slots.model.door import DoorReport, DoorStage
from ray_slots.policy import flow
from ray_slots.policy.dispatch import Lane, Names, Unavailable


@dataclass(eq=False)
class Request:
    stage: str
    seconds: float
    came_at: float
    job: str = ""
    is_finished: bool = True  # What its reply says of that job.
    sent_to: list = field(default_factory=list)
    began_at: float | None = None
    ended_at: float | None = None
    outcome: str = ""
    then: object = None
    run: object = None


@dataclass(eq=False)
class Run:
    flow: object
    costs: dict  # Each stage's seconds. They may change meanwhile.
    came_at: float
    size: int  # Of each reply.
    then: object
    ended_at: float | None = None


@dataclass(eq=False)
class Service:
    wish: object
    report: object
    is_up: bool = False
    is_stopping: bool = False
    free_at: list = field(default_factory=lambda: [0])  # One for each request that it does at once.
    requests: dict = field(default_factory=dict)


class SimulatedDoor:
    def __init__(self, clock, find_service, on_report, faults):
        self.requests, self.lanes, self.flows = [], {}, {}
        self._clock, self._find_service, self._on_report = clock, find_service, on_report
        self._faults = faults
        self._serial, self._reported, self._is_tick_due = 0, None, False

    def configure(self, table):
        self._serial, self._reported = table.serial, None
        stages = {each.name: each for each in table.stages}
        for name in {*stages, *self.lanes}:
            found = stages.get(name) or DoorStage(name, refusal="removed")
            self.lanes.setdefault(name, Lane(found)).stage = found
        for name, pipeline in table.pipelines.items():
            self.flows.setdefault(name, flow.Flow(name, pipeline, self.lanes))
        self.tick()

    def tick(self):
        now, self._is_tick_due = self._clock.now, False
        for name in sorted(self.lanes):
            for request, outcome in self.lanes[name].advance(now):
                self._dispatch(request, outcome)
        counts = flow.take_counts(self.lanes, self.flows.values(), now)
        has_events = any(lane.has_events for lane in counts.values())
        if self._reported != (report := DoorReport(self._serial, counts)) or has_events:
            self._reported = report
            self._on_report(report)

    def break_requests(self, service):
        service.is_up = False
        for request, grant in list(service.requests.items()):
            self._answer(service, request, grant, "broken")

    def request(self, name, seconds=0.05, **more):
        self.requests.append(request := Request(name, seconds, self._clock.now, **more))
        self._arrive(request)
        if not self.lanes[name].is_open:
            self._clock.after(0.001, self.tick)
        return request

    def _arrive(self, request):
        try:
            outcome = self.lanes[request.stage].arrive(
                request, Names((request.job,), is_step=bool(request.run)), self._clock.now
            )
        except Unavailable as cause:
            outcome = cause
        if outcome:
            self._dispatch(request, outcome)

    def _dispatch(self, request, grant):
        lane, now = self.lanes[request.stage], self._clock.now
        if isinstance(grant, Unavailable):
            return self._end(request, f"503 {grant}")
        backend = grant.backend
        service = self._find_service(backend)
        if not (service and service.is_up):
            lane.shun(backend, now)
            lane.release(grant, now, is_answered=False)
            return self._arrive(request)
        request.sent_to.append(backend.id)
        service.requests[request] = grant
        if len(service.requests) > (lane.stage.max_requests or len(service.requests)):
            self._faults.append(f"{backend.id} has more than `max_requests`")
        request.began_at = max(now, service.free_at[0])
        ends_at = request.began_at + request.seconds
        heapq.heapreplace(service.free_at, ends_at)
        self._clock.after(ends_at - now, lambda: self._answer(service, request, grant, "200"))

    def _answer(self, service, request, grant, outcome):
        if service.requests.pop(request, None):
            lane, now = self.lanes[request.stage], self._clock.now
            if request.job and outcome == "200":
                lane.note_job(request.job, grant.backend, request.is_finished, now)
            lane.release(grant, now, is_answered=outcome == "200")
            self._end(request, outcome)
            if not self._is_tick_due:
                self._is_tick_due = True
                self._clock.after(0.001, self.tick)

    def _end(self, request, outcome):
        if request.outcome or len(request.sent_to) > 1:
            self._faults.append(f"a request to {request.stage} was sent or answered twice")
        request.outcome, request.ended_at = outcome, self._clock.now
        if request.then:
            self._clock.after(0.001, request.then)

    def keep_asking(self, name, seconds, until_s):
        """A client that sends each request when the last has been answered."""
        if self._clock.now < until_s:
            self.request(name, seconds, then=lambda: self.keep_asking(name, seconds, until_s))

    def keep_asking_in_turn(self, steps, until_s):
        """A client of a pipeline. `steps` has each stage's seconds, and may change meanwhile."""
        names = itertools.cycle(list(steps))

        def ask():
            if self._clock.now < until_s:
                name = next(names)
                self.request(name, steps[name], then=ask)

        ask()

    def run(self, pipeline, costs, size=1, then=None):
        run = Run(self.flows[pipeline], costs, self._clock.now, size, then)
        self._reach(run, 0)
        return run

    def _reach(self, run, step):
        if step:
            run.flow.note_reply(step - 1, run.size)
        if step < len(run.flow.lanes):
            run.flow.reach(run, step)
        else:
            run.flow.leave(run)
            run.ended_at = self._clock.now
            if run.then:
                self._clock.after(0.001, run.then)
        self._let_in(run.flow)

    def _let_in(self, flow):
        for run in flow.advance():
            name = flow.pipeline.steps[step := flow.runs[run]]
            then = functools.partial(self._reach, run, step + 1)
            self.request(name, run.costs[name], run=run, then=then)

    def keep_running(self, pipeline, costs, runs):
        """A client that begins each run when the last has ended. They are added to `runs`."""
        again = functools.partial(self.keep_running, pipeline, costs, runs)
        runs.append(self.run(pipeline, costs, then=again))

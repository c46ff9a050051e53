"""The front door's real lanes, their clients, and services that only take time."""

from dataclasses import dataclass, field

from ray_slots.model.door import DoorReport, DoorStage
from ray_slots.policy.dispatch import Lane, Unavailable


@dataclass(eq=False)
class Request:
    stage: str
    seconds: float
    came_at: float
    job: str = ""
    sent_to: list = field(default_factory=list)
    began_at: float | None = None
    ended_at: float | None = None
    outcome: str = ""
    then: object = None


@dataclass(eq=False)
class Service:
    wish: object
    report: object
    is_up: bool = False
    is_stopping: bool = False
    free_at: float = 0  # It works on one request at a time.
    requests: dict = field(default_factory=dict)


class SimulatedDoor:
    def __init__(self, clock, find_service, on_report, faults):
        self.requests, self.lanes = [], {}
        self._clock, self._find_service, self._on_report = clock, find_service, on_report
        self._faults = faults
        self._serial, self._reported = 0, None

    def configure(self, table):
        self._serial, self._reported = table.serial, None
        stages = {each.name: each for each in table.stages}
        for name in {*stages, *self.lanes}:
            found = stages.get(name) or DoorStage(name, refusal="removed")
            self.lanes.setdefault(name, Lane(found)).stage = found
        self.tick()

    def tick(self):
        now = self._clock.now
        for name in sorted(self.lanes):
            for request, outcome in self.lanes[name].advance(now):
                self._dispatch(request, outcome)
        counts = {name: lane.take_counts(now) for name, lane in self.lanes.items()}
        if self._reported != (report := DoorReport(self._serial, counts)):
            self._reported = report
            self._on_report(report)

    def break_requests(self, service):
        service.is_up = False
        for request, backend in list(service.requests.items()):
            self._answer(service, request, backend, "broken")

    def request(self, name, seconds=0.05, job="", then=None):
        self.requests.append(request := Request(name, seconds, self._clock.now, job, then=then))
        self._arrive(request)
        return request

    def _arrive(self, request):
        try:
            outcome = self.lanes[request.stage].arrive(
                request, request.job, request.came_at, self._clock.now
            )
        except Unavailable as cause:
            outcome = cause
        if outcome:
            self._dispatch(request, outcome)

    def _dispatch(self, request, backend):
        lane = self.lanes[request.stage]
        if isinstance(backend, Unavailable):
            return self._end(request, f"503 {backend}")
        service = self._find_service(backend)
        if not (service and service.is_up):
            lane.release(backend, self._clock.now, was_refused=True)
            return self._arrive(request)
        request.sent_to.append(backend.id)
        service.requests[request] = backend
        if len(service.requests) > (lane.stage.max_requests or len(service.requests)):
            self._faults.append(f"{backend.id} has more than `max_requests`")
        request.began_at = max(self._clock.now, service.free_at)
        service.free_at = request.began_at + request.seconds
        done = service, request, backend, "200"
        self._clock.after(service.free_at - self._clock.now, lambda: self._answer(*done))

    def _answer(self, service, request, backend, outcome):
        if service.requests.pop(request, None):
            lane = self.lanes[request.stage]
            if request.job and outcome == "200":
                lane.note_job(request.job, backend, self._clock.now)
            lane.release(backend, self._clock.now)
            self._end(request, outcome)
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

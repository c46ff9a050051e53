"""The door's table, and the requests that wait in it. `policy/dispatch.py` decides."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable

from ray_slots.model.door import Backend, DoorStage, DoorTable, LaneCounts
from ray_slots.policy.dispatch import Lane, Unavailable
from ray_slots.stages.door import measures


class Lanes:
    def __init__(self, on_news: Callable[[], None]) -> None:
        """`on_news` is called when the controller should hear of the counts at once."""
        self.table = DoorTable()
        self.by_route: dict[str, Lane] = {}
        self.by_model: dict[str, Lane] = {}
        self._lanes: dict[str, Lane] = {}  # Also of removed stages, while they have requests.
        self._on_news = on_news
        self._cold_since: dict[str, float] = {}

    def configure(self, table: DoorTable) -> None:
        self.table = table
        stages = {stage.name: stage for stage in table.stages}
        for name in stages.keys() - self._lanes.keys():
            self._add_lane(stages[name])
        for name, lane in self._lanes.items():
            lane.stage = stages.get(name) or DoorStage(name, refusal="it has left the cluster file")
        lanes = [self._lanes[name] for name in stages]
        self.by_route = {lane.stage.route: lane for lane in lanes if lane.stage.route}
        self.by_model = {model: lane for lane in lanes for model in lane.stage.models}
        self.advance()

    def _add_lane(self, stage: DoorStage) -> None:
        lane = self._lanes[stage.name] = Lane(stage)
        measures.QUEUE.labels(stage.name).set_function(lambda: len(lane.held))
        measures.IN_FLIGHT.labels(stage.name).set_function(lambda: lane.requests - len(lane.held))

    def advance(self) -> None:
        for lane in self._lanes.values():
            self._advance(lane)

    def _advance(self, lane: Lane) -> None:
        now = time.monotonic()
        for ticket, outcome in lane.advance(now) if lane.held else ():
            assert isinstance(ticket, _Ticket)
            ticket.outcome = outcome
            ticket.is_decided.set()
            began = self._cold_since.pop(lane.stage.name, None)
            if began and isinstance(outcome, Backend):
                measures.COLD_STARTS.labels(lane.stage.name).observe(now - began)

    async def acquire(self, lane: Lane, job: str, since: float) -> Backend:
        ticket = _Ticket()
        now = time.monotonic()
        if backend := lane.arrive(ticket, job, since, now):
            return backend
        ticket.is_decided = asyncio.Event()
        if not lane.is_open:
            if len(lane.held) == 1:
                self._cold_since[lane.stage.name] = now
            self._on_news()
        try:
            await ticket.is_decided.wait()
        except asyncio.CancelledError:
            lane.withdraw(ticket)
            if isinstance(ticket.outcome, Backend):
                self.release(lane, ticket.outcome)
            raise
        if not isinstance(ticket.outcome, Backend):
            raise ticket.outcome or Unavailable()
        return ticket.outcome

    def release(self, lane: Lane, backend: Backend, was_refused: bool = False) -> None:
        lane.release(backend, time.monotonic(), was_refused)
        self._advance(lane)
        if backend.id not in lane.in_flight and any(other.held for other in self._lanes.values()):
            self._on_news()

    def take_counts(self) -> dict[str, LaneCounts]:
        return {name: lane.take_counts(time.monotonic()) for name, lane in self._lanes.items()}


class _Ticket:
    is_decided: asyncio.Event
    outcome: Backend | Unavailable | None = None

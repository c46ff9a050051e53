"""The door's table, and the requests that wait in it. `policy/dispatch.py` decides."""

from __future__ import annotations

import asyncio
import functools
import time
from collections.abc import Callable

from ray_slots.model.door import DoorStage, DoorTable, LaneCounts
from ray_slots.model.spec import Pipeline
from ray_slots.policy import flow
from ray_slots.policy.dispatch import Grant, Lane, Names, Unavailable
from ray_slots.policy.flow import Flow
from ray_slots.stages.door import measures
from ray_slots.stages.door.pin_journal import PinJournal

_NEWS_S = 0.02  # The least between two reports that are only of measurements.


class Lanes:
    def __init__(self, journal: PinJournal, on_news: Callable[[], None]) -> None:
        """`on_news` is called when the controller should hear of the counts at once."""
        self.table = DoorTable()
        self.by_route: dict[str, Lane | Flow] = {}
        self.by_model: dict[str, Lane | Flow] = {}
        self._flows: dict[tuple[str, Pipeline], Flow] = {}
        self._lanes: dict[str, Lane] = {}  # Also of removed stages, while they have requests.
        self._journal = journal
        self.on_news = on_news
        self._cold_since: dict[str, float] = {}
        self._counted_at = 0.0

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
        self._configure_pipelines(table.pipelines)
        self.advance()

    def _configure_pipelines(self, pipelines: dict[str, Pipeline]) -> None:
        """One that has changed or gone is kept while it has runs."""
        wanted = pipelines.items()
        self._flows = {key: old for key, old in self._flows.items() if old.runs or key in wanted}
        for name, pipeline in wanted:
            found = self._flows.setdefault((name, pipeline), Flow(name, pipeline, self._lanes))
            self.by_route.update({pipeline.route: found} if pipeline.route else {})
            self.by_model.update(dict.fromkeys(pipeline.models, found))
        measures.PIPELINES.flows = [self._flows[key] for key in wanted]

    def _add_lane(self, stage: DoorStage) -> None:
        lane = Lane(stage, functools.partial(self._journal.add, stage.name))
        lane.pins = self._journal.pins[stage.name]
        self._lanes[stage.name] = lane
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
            if began and isinstance(outcome, Grant):
                measures.COLD_STARTS.labels(lane.stage.name).observe(now - began)

    async def acquire(self, lane: Lane, names: Names) -> Grant:
        ticket = _Ticket()
        now = time.monotonic()
        if grant := lane.arrive(ticket, names, now):
            return grant
        ticket.is_decided = asyncio.Event()
        if not lane.is_open:
            if len(lane.held) == 1:
                self._cold_since[lane.stage.name] = now
            self.on_news()
        try:
            await ticket.is_decided.wait()
        except asyncio.CancelledError:
            lane.withdraw(ticket)
            if isinstance(ticket.outcome, Grant):
                self.release(lane, ticket.outcome, is_answered=False)
            raise
        if not isinstance(ticket.outcome, Grant):
            raise ticket.outcome or Unavailable()
        return ticket.outcome

    def release(self, lane: Lane, grant: Grant, is_answered: bool) -> None:
        now = time.monotonic()
        lane.release(grant, now, is_answered)
        self._advance(lane)
        is_empty = grant.backend.id not in lane.in_flight
        may_give_way = is_empty and any(other.held for other in self._lanes.values())
        may_take_more = lane.held and lane.has_measured and now > self._counted_at + _NEWS_S
        if may_give_way or may_take_more:
            self.on_news()

    def take_counts(self) -> dict[str, LaneCounts]:
        self._counted_at = now = time.monotonic()
        return flow.take_counts(self._lanes, self._flows.values(), now)


class _Ticket:
    is_decided: asyncio.Event
    outcome: Grant | Unavailable | None = None

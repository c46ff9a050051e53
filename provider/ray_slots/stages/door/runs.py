"""Takes each run of a pipeline through its steps. What passes between them does not come here."""

from __future__ import annotations

import asyncio
import collections
import contextlib
import json
import os
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from typing import IO, TypeVar

import aiohttp

from ray_slots.model.instances import Courier
from ray_slots.policy.dispatch import Grant, Lane, Names, Unavailable
from ray_slots.policy.flow import MOST_RUNS, Flow
from ray_slots.protocol import courier
from ray_slots.protocol.codec import decode, encode
from ray_slots.protocol.courier import KeptReply, Outcome, StepOrder, WantedReplies
from ray_slots.stages.door import measures, transfers
from ray_slots.stages.door.lanes import Lanes
from ray_slots.stages.door.refusals import Refusal
from ray_slots.system import log
from ray_slots.system.errors import describe

T = TypeVar("T")
_MOST_TRIES = 3  # Of one step of one run.
_LOOK_S, _TIDY_S = 1.0, 10.0
_LONGEST_ERROR = 2000


class _Failed(Exception):
    """Why a step has no reply, though its service has not said so."""

    def __init__(self, cause: str, is_input_lost: bool = False) -> None:
        super().__init__(cause)
        self.is_input_lost = is_input_lost


@dataclass(eq=False)
class PipelineRun:
    target: str
    content_type: str
    body: IO[bytes]
    is_let_in: asyncio.Event = field(default_factory=asyncio.Event)
    input: KeptReply | None = None
    source: Courier | None = None  # That has kept the input.
    numbers: list[int] = field(default_factory=list)  # Of the replies that it needs.


class PipelineRunner:
    def __init__(self, lanes: Lanes) -> None:
        self._lanes = lanes
        self._door = secrets.token_hex(8)
        self._next_number = 0
        self._runs: set[PipelineRun] = set()
        self._untidy: set[str] = set()  # Hosts.
        self._is_untidy = asyncio.Event()
        self._session = transfers.session()

    async def run(
        self,
        flow: Flow,
        run: PipelineRun,
        deliver: Callable[[aiohttp.ClientResponse], Awaitable[T]],
    ) -> T:
        """`deliver` is given the last step's reply. If it raises, that step is run again."""
        if len(flow.runs) >= MOST_RUNS:
            raise Refusal(503, f"{flow.name} already has {MOST_RUNS} requests")
        self._runs.add(run)
        tries: collections.Counter[int] = collections.Counter()
        step = 0
        try:
            while True:
                try:
                    async with self._at_step(flow, run, step) as reply:
                        if courier.OUTCOME not in reply.headers:
                            return await deliver(reply)
                        kept = decode(KeptReply, json.loads(await reply.text()))
                except _Failed as failure:
                    tries[step] += 1
                    text = f"the step {flow.lanes[step].stage.name} has failed"
                    log.note(f"{text}: {failure}")
                    if tries[step] == _MOST_TRIES:
                        raise Refusal(502, f"{text} {_MOST_TRIES} times: {failure}") from None
                    step = 0 if failure.is_input_lost else step
                else:
                    flow.note_reply(step, kept.size)
                    run.input, run.numbers = kept, run.numbers[-1:]
                    step += 1
        finally:
            self._runs.remove(run)
            flow.leave(run)
            self._let_in(flow)
            self._tidy_soon(run.source)

    def _let_in(self, flow: Flow) -> None:
        for run in flow.advance():
            assert isinstance(run, PipelineRun)
            run.is_let_in.set()

    @contextlib.asynccontextmanager
    async def _at_step(
        self, flow: Flow, run: PipelineRun, step: int
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """The courier's word that the reply is kept, or the last step's own reply."""
        lane, is_last = flow.lanes[step], step == len(flow.lanes) - 1
        run.is_let_in.clear()
        flow.reach(run, step)
        self._let_in(flow)
        if not flow.is_open:
            self._lanes.on_news()
        await run.is_let_in.wait()
        try:
            grant = await self._lanes.acquire(lane, Names(is_step=True))
        except Unavailable as why:
            raise Refusal(503, f"the step {lane.stage.name} is unavailable: {why}") from None
        status = 502
        try:
            own = self._courier(grant.backend.slot)
            order = self._order(run, grant, is_first=not step, is_last=is_last)
            async with await self._while_alive(lane, grant, self._post(own, order, run)) as reply:
                status = await _check(reply, lane, is_last)
                yield reply
            if not is_last:
                self._tidy_soon(run.source)
                run.source = own
        except (*transfers.NETWORK_ERRORS, _Failed) as error:
            status = 502
            if isinstance(error, _Failed) and error.is_input_lost:
                raise
            lane.shun(grant.backend, time.monotonic())
            cause = str(error) if isinstance(error, _Failed) else describe(error)
            raise _Failed(f"on {grant.backend.slot}, {cause}") from None
        except Refusal as refusal:
            status = refusal.status
            raise
        finally:
            self._lanes.release(lane, grant, is_answered=status < 300)
            measures.count(lane.stage.name, status, time.monotonic() - grant.sent_at)

    def _courier(self, slot: str) -> Courier:
        for found in self._lanes.table.couriers:
            if found.slot == slot:
                return found
        raise _Failed("its holder has no courier")

    def _order(self, run: PipelineRun, grant: Grant, is_first: bool, is_last: bool) -> StepOrder:
        keep_as = "" if is_last else f"{self._door}-{self._next_number}"
        run.numbers.append(self._next_number)
        self._next_number += 1
        if is_first:
            return StepOrder(grant.backend.id, run.target, keep_as)
        assert run.source
        near = [found for found in self._lanes.table.couriers if found.host == run.source.host]
        source = run.source if run.source in near else next(iter(near), None)
        return StepOrder(grant.backend.id, run.target, keep_as, run.input, source)

    async def _post(
        self, to: Courier, order: StepOrder, run: PipelineRun
    ) -> aiohttp.ClientResponse:
        async def body() -> AsyncIterator[bytes]:
            run.body.seek(0)
            while data := run.body.read(transfers.CHUNK):
                yield data

        given = {courier.SECRET: to.secret, courier.ORDER: json.dumps(encode(order))}
        if not order.input:
            given |= transfers.body_headers(run.body.seek(0, os.SEEK_END), run.content_type)
        return await self._session.post(
            f"http://{to.address}/step",
            data=None if order.input else body(),
            headers=given,
            allow_redirects=False,
        )

    async def _while_alive(self, lane: Lane, grant: Grant, work: Awaitable[T]) -> T:
        """A host that has died closes no connection."""
        task = asyncio.ensure_future(work)
        try:
            while not (await asyncio.wait([task], timeout=_LOOK_S))[0]:
                if all(backend.id != grant.backend.id for backend in lane.stage.backends):
                    raise _Failed("its instance has gone")
            return task.result()
        finally:
            task.cancel()

    # Removing the replies that no run needs, also those of an earlier door.

    def _tidy_soon(self, source: Courier | None) -> None:
        if source:
            self._untidy.add(source.host)
            self._is_untidy.set()

    async def keep_tidy(self) -> None:
        all_at = 0.0
        while True:
            with contextlib.suppress(asyncio.TimeoutError):  # It is time to look at every host.
                await asyncio.wait_for(self._is_untidy.wait(), _TIDY_S)
            by_host = {found.host: found for found in self._lanes.table.couriers}
            hosts, self._untidy = self._untidy & by_host.keys(), set()
            self._is_untidy.clear()
            if time.monotonic() > all_at:
                hosts, all_at = set(by_host), time.monotonic() + _TIDY_S
            numbers = tuple(number for run in self._runs for number in run.numbers)
            wanted = WantedReplies(self._door, self._next_number, numbers)
            await asyncio.gather(*(self._tidy(by_host[host], wanted) for host in hosts))
            await asyncio.sleep(_LOOK_S / 10)

    async def _tidy(self, at: Courier, wanted: WantedReplies) -> None:
        with contextlib.suppress(*transfers.NETWORK_ERRORS):  # It is told again soon.
            reply = await self._session.put(
                f"http://{at.address}/wanted",
                data=json.dumps(encode(wanted)),
                headers={courier.SECRET: at.secret},
                timeout=aiohttp.ClientTimeout(total=_TIDY_S),
            )
            reply.close()


async def _check(reply: aiohttp.ClientResponse, lane: Lane, is_last: bool) -> int:
    """Its status, if the run can go on with it."""
    outcome = Outcome(said) if (said := reply.headers.get(courier.OUTCOME)) else None
    if outcome is Outcome.KEPT or (outcome is None and is_last and reply.status < 400):
        return reply.status
    text = (await reply.content.read(_LONGEST_ERROR)).decode(errors="replace").strip()
    if outcome is Outcome.INPUT_LOST:
        raise _Failed(f"its input could not be fetched: {text}", is_input_lost=True)
    if outcome is Outcome.FAILED:
        raise _Failed(text)
    status = reply.status if reply.status >= 400 else 502
    raise Refusal(status, f"the step {lane.stage.name} answered {reply.status}: {text}")

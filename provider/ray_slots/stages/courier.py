"""The part of a holder that runs a pipeline's steps for the front door.

It gives a service its input, from this host's disk or from another host's courier, and keeps the
reply on disk. So no GPU waits for the next step, and a step can be run again from its input.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import json
import os
import secrets
import socket
from collections.abc import AsyncIterator, Callable

import aiohttp
from aiohttp import web
from aiohttp.typedefs import Handler
from yarl import URL

from ray_slots.protocol import courier
from ray_slots.protocol.codec import decode, encode
from ray_slots.protocol.courier import KeptReply, Outcome, StepOrder, WantedReplies
from ray_slots.stages.door.transfers import (
    CHUNK,
    CONNECT_S,
    NETWORK_ERRORS,
    body_headers,
    pass_on,
    session,
)
from ray_slots.system import ports, store
from ray_slots.system.errors import describe
from ray_slots.system.runtime import REAL

_SILENCE_S = 60


class _InputLost(Exception):
    pass


class CourierServer:
    def __init__(self, ip: str, port: int, folder: str, find: Callable[[str], str | None]) -> None:
        """`find` gives the address of an instance's service."""
        self.address, self.secret = ports.join_address(ip, port), secrets.token_hex(16)
        self._folder = folder
        self._find = find
        store.make_dirs(folder)
        listener = socket.create_server((ip, port), family=ports.family(ip), backlog=1024)
        REAL.spawn("the courier", lambda: asyncio.run(self._serve(listener)))

    async def _serve(self, listener: socket.socket) -> None:
        @web.middleware
        async def only_ours(request: web.Request, handler: Handler) -> web.StreamResponse:
            given = request.headers.get(courier.SECRET, "").encode(errors="replace")
            if not hmac.compare_digest(given, self.secret.encode()):
                raise web.HTTPForbidden
            return await handler(request)

        app = web.Application(middlewares=[only_ours], client_max_size=CHUNK)
        app.router.add_post("/step", self._step)
        app.router.add_get(r"/kept/{name:\w+-\d+}", self._give)
        app.router.add_put("/wanted", self._remove_unwanted)
        runner = web.AppRunner(
            app, handler_cancellation=True, access_log=None, max_field_size=2**20
        )
        await runner.setup()
        async with session() as self._session:
            await web.SockSite(runner, listener).start()
            await asyncio.Event().wait()

    def _path(self, name: str) -> str:
        return os.path.join(self._folder, name)

    async def _give(self, request: web.Request) -> web.StreamResponse:
        return web.FileResponse(self._path(request.match_info["name"]))

    async def _remove_unwanted(self, request: web.Request) -> web.StreamResponse:
        wanted = decode(WantedReplies, await request.json())
        for name in os.listdir(self._folder):
            if not wanted.includes(name):
                await asyncio.to_thread(store.remove, self._path(name))
        return web.Response()

    async def _step(self, request: web.Request) -> web.StreamResponse:
        order = decode(StepOrder, json.loads(request.headers[courier.ORDER]))
        if not (address := self._find(order.instance)):
            return _own(Outcome.FAILED, "it has stopped")
        kept = order.input
        size = kept.size if kept else request.content_length or 0
        content_type = kept.content_type if kept else request.headers.get("Content-Type", "")
        losses: list[str] = []
        try:
            async with self._session.post(
                URL(f"http://{address}{order.target}", encoded=True),
                data=self._input(order, losses) if kept else request.content.iter_any(),
                headers=body_headers(size, content_type),
                allow_redirects=False,
            ) as reply:
                if order.keep_as and reply.status < 300:
                    return await self._keep(reply, order.keep_as)
                if not losses:
                    return await pass_on(reply, request)
        except (*NETWORK_ERRORS, _InputLost) as error:
            if not losses:
                return _own(Outcome.FAILED, describe(error))
        return _own(Outcome.INPUT_LOST, losses[0])

    async def _input(self, order: StepOrder, losses: list[str]) -> AsyncIterator[bytes]:
        """A loss is noted, since aiohttp reports it as a fault of the service's connection."""
        assert order.input
        path = self._path(order.input.name)
        try:
            if os.access(path, os.R_OK):
                with open(path, "rb", buffering=0) as file:
                    while data := file.read(CHUNK):
                        yield data
                return
            if not order.source:
                raise FileNotFoundError("its host has no node left")
            async with self._session.get(
                f"http://{order.source.address}/kept/{order.input.name}",
                headers={courier.SECRET: order.source.secret},
                timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_S, sock_read=_SILENCE_S),
                raise_for_status=True,
            ) as reply:
                async for data in reply.content.iter_any():
                    yield data
        except NETWORK_ERRORS as error:
            losses.append(describe(error))
            raise _InputLost from None

    async def _keep(self, reply: aiohttp.ClientResponse, name: str) -> web.Response:
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(store.remove, self._path(name))
            with open(self._path(name), "wb", opener=store.open_private) as file:
                async for data in reply.content.iter_any():
                    file.write(data)
                kept = KeptReply(name, file.tell(), reply.headers.get("Content-Type", ""))
            on_failure.pop_all()
        return _own(Outcome.KEPT, json.dumps(encode(kept)))


def _own(outcome: Outcome, text: str) -> web.Response:
    return web.Response(text=text, headers={courier.OUTCOME: outcome.value})

"""Listens, checks the token, and finds each request's stage."""

from __future__ import annotations

import asyncio
import socket
import time

from aiohttp import web

from ray_slots.model.spec import FleetSpec
from ray_slots.stages.door import access, measures, proxy
from ray_slots.stages.door.lanes import Lanes, Unavailable
from ray_slots.system import log, ports
from ray_slots.system.runtime import REAL

_CLIENT_LEFT = 499
_SERVES_PORT = 8000
_MOVE_ONE = (
    "Ray Serve's default port is 8000 too. To use both, give Serve another in its `http_options`,"
    " or change `provider.http.listen`"
)


def find_route(routes: dict[str, str], target: str) -> tuple[str, str] | None:
    """The longest route that the request is below, and the request as its service gets it."""
    for route in sorted(routes, key=len, reverse=True):
        rest = target.removeprefix(prefix := route.rstrip("/"))
        if target.startswith(prefix) and rest[:1] in ("", "/", "?"):
            return route, rest if rest.startswith("/") else f"/{rest}"
    return None


def _refusal(status: int, text: str, **headers: str) -> web.Response:
    named = {name.replace("_", "-"): value for name, value in headers.items()}
    return web.Response(status=status, text=f"ray-slots: {text}\n", headers=named)


def serve_notices(fleet: FleetSpec) -> list[str]:
    return [_MOVE_ONE] if fleet.routes and fleet.http.port == _SERVES_PORT else []


class Door:
    def __init__(self, lanes: Lanes) -> None:
        self.url = self.trouble = ""
        self._lanes = lanes
        self._loop: asyncio.AbstractEventLoop | None = None
        self._listeners: dict[tuple[str, int], asyncio.AbstractServer] = {}
        self._parts: tuple[web.Server, proxy.Proxy] | None = None

    def configure(self, fleet: FleetSpec, token: str) -> None:
        """From any thread. Requests in flight go on, also on an address that is closed."""
        if not self._loop:
            if not fleet.routes:
                return
            self._loop = loop = asyncio.new_event_loop()
            self._lanes.pool.on_change = lambda: loop.call_soon_threadsafe(self._lanes.poke)
            REAL.spawn("the front door", loop.run_forever)
        asyncio.run_coroutine_threadsafe(self._configure(fleet, token), self._loop).result()

    async def _configure(self, fleet: FleetSpec, token: str) -> None:
        self._fleet, self._routes, self._token = fleet, fleet.routes, token
        self._parts = self._parts or (self._make_server(), proxy.Proxy())
        wanted = {(fleet.http.ip, fleet.http.port)} if fleet.routes else set()
        for address in self._listeners.keys() - wanted:
            self._listeners.pop(address).close()
        self.url, trouble = f"http://{ports.join_address(fleet.http.ip, fleet.http.port)}", ""
        for address in sorted(wanted - self._listeners.keys()):
            try:
                self._listeners[address] = await asyncio.get_running_loop().create_server(
                    self._parts[0], *address, backlog=socket.SOMAXCONN
                )
            except OSError as error:
                why = str(error.strerror).rpartition(": ")[2]
                trouble = (
                    f"the head cannot listen on {ports.join_address(*address)} ({why}); free that"
                    " address, or change `provider.http.listen`"
                )
                trouble = ". ".join([trouble, *serve_notices(fleet)])
        self.trouble = trouble

    def _make_server(self) -> web.Server:
        return web.Server(
            self._answer,
            handler_cancellation=True,  # A client that leaves closes its service's connection.
            access_log=None,
            auto_decompress=False,
            max_line_size=proxy.LONGEST_HEADER,
            max_field_size=proxy.LONGEST_HEADER,
        )

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if (refusal := self._refuse_access(request)) is not None:
            return refusal
        if not (found := find_route(self._routes, request.raw_path)):
            text = f"no stage is here; the routes are {', '.join(self._routes)}"
            return _refusal(404, ". ".join([text, *serve_notices(self._fleet)]))
        stage, status, began = self._routes[found[0]], _CLIENT_LEFT, time.monotonic()
        try:
            reply = await self._serve(request, stage, *found)
            status = reply.status
            return reply
        except Exception:
            log.crash(f"a request to {stage}")
            status = 500
            raise
        finally:
            measures.REQUESTS.labels(stage, status).inc()
            measures.SECONDS.labels(stage).observe(time.monotonic() - began)

    def _refuse_access(self, request: web.BaseRequest) -> web.Response | None:
        http = self._fleet.http
        if http.token_file and not access.has_token(request.headers, self._token):
            text = "send the token, as `Authorization: Bearer TOKEN`"
            return _refusal(401, text, WWW_Authenticate="Bearer")
        if http.token_file or http.is_open or access.is_from_this_machine(request.headers):
            return None
        text = "the request's Host or Origin is not local; to allow that, give `provider.http` a"
        return _refusal(403, f"{text} `token_file`, or `auth: none`")

    async def _serve(
        self, request: web.BaseRequest, stage: str, route: str, target: str
    ) -> web.StreamResponse:
        assert self._parts
        fleet, lane, headers = self._fleet, self._lanes[stage], proxy.passed_on(request.headers)
        if fleet.http.token_file:
            headers.popall("Authorization")
        headers.add("X-Forwarded-For", request.remote or "")
        headers["X-Forwarded-Prefix"] = route.rstrip("/")
        deadline = time.monotonic() + fleet.hosts[fleet.head].settings.timing.start_timeout_s
        policy = fleet.stages[stage].policy
        assert policy
        with lane.counting():
            while True:
                try:
                    member = await lane.acquire(deadline, policy.target_requests)
                except Unavailable as cause:
                    return _refusal(503, f"{stage} is unavailable: {cause}", Retry_After="1")
                refused, where = False, f"the {stage} on {member.report.slot}"
                try:
                    url, secret = f"http://{member.report.address}{target}", member.report.secret
                    return await self._parts[1].forward(request, headers, url, secret)
                except proxy.NotSent as cause:
                    refused = True
                    log.note(f"{where} has not taken a request: {cause}")
                    if time.monotonic() > deadline:
                        return _refusal(503, f"{where} takes no connection", Retry_After="1")
                except proxy.Broken as cause:
                    log.note(text := f"{where} may have acted on a request, but failed: {cause}")
                    return _refusal(502, text)
                finally:
                    lane.release(member, refused)

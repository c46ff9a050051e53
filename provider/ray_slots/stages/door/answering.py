"""Each request is checked, and then given to a stage or answered by the door."""

from __future__ import annotations

import asyncio
import errno
import socket
import time
from collections.abc import Callable

from aiohttp import web

from ray_slots.policy.dispatch import Grant, Lane, Names, Unavailable
from ray_slots.policy.flow import Flow
from ray_slots.stages import relay
from ray_slots.stages.door import access, conversations, headers, measures, routing
from ray_slots.stages.door.lanes import Lanes
from ray_slots.stages.door.pipelines import PipelineDesk
from ray_slots.stages.door.proxy import Broken, Exchange
from ray_slots.stages.door.refusals import Refusal
from ray_slots.system import log

# What is held in memory to find a request's model: of one body, and of all.
MOST_BODY = 32 * 2**20
_MOST_BODIES = 512 * 2**20
OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)
_CLIENT_LEFT = 499
_UNREACHABLE_S = 90  # For which a ready instance may refuse a request's connection.


class Answerer:
    def __init__(self, lanes: Lanes, desk: PipelineDesk, on_no_files: Callable[[], None]) -> None:
        self._lanes = lanes
        self._desk = desk
        self._on_no_files = on_no_files
        self._holding: set[Exchange] = set()

    async def answer(self, request: web.BaseRequest) -> web.StreamResponse:
        exchange = Exchange(request)
        try:
            response = await self._route(exchange)
        except Refusal as refusal:
            if exchange.response is not None:
                exchange.cut()
                return exchange.response
            is_openai = self._is_for_a_model(exchange)
            response = refusal.as_openai_error() if is_openai else refusal.as_text()
        except ConnectionError:  # The client has left.
            return web.Response(status=_CLIENT_LEFT)
        finally:
            self._holding.discard(exchange)
        if response is not exchange.response:
            _finish_own(response, request)
        return response

    def _is_for_a_model(self, exchange: Exchange) -> bool:
        """A route other than `/` comes before the models."""
        if not self._lanes.by_model:
            return False
        found = routing.find_route(self._lanes.by_route, exchange.target)
        return not found or (found.route == "/" and exchange.target.startswith("/v1/"))

    async def _route(self, exchange: Exchange) -> web.StreamResponse:
        request = exchange.request
        _check_protocol(request)
        is_preflight = _is_preflight(request)
        self._check_access(exchange, is_preflight)
        found = routing.find_route(self._lanes.by_route, exchange.target)
        lane = self._lanes.by_route[found.route] if found else None
        is_for_a_model = self._is_for_a_model(exchange)
        if is_preflight and (is_for_a_model or not (isinstance(lane, Lane) and lane.is_open)):
            return _allow(request)  # It wakes nothing.
        if exchange.target == "*":
            return web.Response(status=204)
        if is_for_a_model:
            response = await self._answer_by_model(exchange, has_route=bool(found))
            if response is not None:
                return response
        is_subresource = request.headers.get("Sec-Fetch-Mode", "navigate") != "navigate"
        may_be_stray = not found or (found.route == "/" and is_subresource)
        if may_be_stray and not is_preflight:
            prefix = routing.route_of_page(self._lanes.by_route, request.headers)
            if prefix:
                return web.Response(status=307, headers={"Location": prefix + exchange.target})
        if not (found and lane):
            raise self._nothing_here()
        return await self._serve(exchange, lane, found.target, prefix=found.route.rstrip("/"))

    def _check_access(self, exchange: Exchange, is_preflight: bool) -> None:
        table = self._lanes.table
        if table.http.token_file:
            carriers = access.token_carriers(exchange.request.headers, table.token)
            exchange.private_headers += carriers
            if not (carriers or is_preflight):
                text = "send the token, as `Authorization: Bearer TOKEN` or `x-api-key: TOKEN`"
                raise Refusal(401, text, "invalid_api_key")
        elif not (table.http.is_open or access.is_from_this_machine(exchange.request.headers)):
            raise Refusal(
                403,
                "the request's Host or Origin is not local; to allow that, give `provider.http` a"
                " `token_file`, or `auth: none`",
            )

    def _nothing_here(self) -> Refusal:
        lanes = self._lanes
        text = "no stage is here"
        if lanes.by_route:
            text += f"; the routes are {', '.join(lanes.by_route)}"
        if lanes.by_model:
            text += f"; give one of these as `model`: {', '.join(lanes.by_model)}"
        if notice := routing.serve_notice(lanes.table.http):
            text += f". {notice}"
        return Refusal(404, text)

    async def _answer_by_model(
        self, exchange: Exchange, has_route: bool
    ) -> web.StreamResponse | None:
        """None if it names no model or job of a stage. It may then be for the route `/`."""
        by_model = self._lanes.by_model
        path = routing.plain_path(exchange.target)
        is_read = exchange.request.method in ("GET", "HEAD")
        if is_read and path == "/v1/models":
            listed = [_listed(model, lane) for model, lane in by_model.items()]
            return web.json_response({"object": "list", "data": listed})
        if (video := await self._desk.videos.answer(exchange.request, path)) is not None:
            return video
        is_lookup = is_read and path.startswith("/v1/models/")
        model = path.removeprefix("/v1/models/") if is_lookup else None
        model = model or routing.query(exchange.target).get("model")
        model = model or await self._field(exchange, "model", MOST_BODY)
        if model is None:
            lane = self._lane_without_a_model(exchange, has_route)
            if not (lane or has_route) and len(exchange.held) > MOST_BODY:
                text = f"`model` is not in the first {MOST_BODY >> 20} MiB; put it in the query"
                raise Refusal(413, text)
        else:
            lane = by_model.get(model)
            if not (lane or has_route):
                text = f"there is no model {model[:200]!r}; the models are {', '.join(by_model)}"
                raise Refusal(404, text, "model_not_found")
            if lane and is_lookup:
                return web.json_response(_listed(model, lane))
            if isinstance(lane, Lane) and lane.stage.served_model:
                await self._rename_model(exchange, lane.stage.served_model)
        return await self._serve(exchange, lane, exchange.target, prefix=None) if lane else None

    async def _rename_model(self, exchange: Exchange, name: str) -> None:
        path, mark, query = exchange.target.partition("?")
        exchange.target = path + mark + routing.with_parameter("model", name, query)
        if await self._field(exchange, "model", MOST_BODY) is not None:
            content_type = exchange.request.headers.get("Content-Type", "")
            body = bytes(exchange.held)
            exchange.replace_held(routing.with_field("model", name, content_type, body))

    def _lane_without_a_model(self, exchange: Exchange, has_route: bool) -> Lane | Flow | None:
        """That which has handed out an id that it names. Or else the only one there is."""
        lanes = set(self._lanes.by_model.values())
        ids = conversations.ids(exchange.target, exchange.held)
        for lane in lanes:
            if isinstance(lane, Lane) and lane.pins.first_known(ids):
                return lane
        is_creation = exchange.request.method == "POST" and exchange.target.startswith("/v1/")
        if not (is_creation and len(lanes) == 1) or has_route:
            return None
        (only,) = lanes
        return (
            only if isinstance(only, Flow) or conversations.is_stateful(exchange.target) else None
        )

    async def _hold(self, exchange: Exchange, most: int) -> None:
        def check_total() -> None:
            if sum(len(holder.held) for holder in self._holding) > _MOST_BODIES:
                raise Refusal(503, f"the door already holds {_MOST_BODIES >> 20} MiB of requests")

        self._holding.add(exchange)
        await exchange.hold(most, on_growth=check_total)

    async def _field(self, exchange: Exchange, name: str, most: int) -> str | None:
        """From the first `most` bytes of the body."""
        await self._hold(exchange, most)
        content_type = exchange.request.headers.get("Content-Type", "")
        return routing.field(name, content_type, bytes(exchange.held)) if exchange.held else None

    async def _names(self, exchange: Exchange, lane: Lane, target: str) -> Names:
        request = exchange.request
        if conversations.is_stateful(target) and "json" in request.content_type:
            await self._hold(exchange, MOST_BODY)
        if names := conversations.gradios_names(target, exchange.held, request.remote or ""):
            return names
        ids = conversations.ids(target, exchange.held) if lane.pins.by_name else ()
        longest = conversations.LONGEST_JOB_BODY
        is_short = 0 < (request.content_length or 0) <= longest
        if lane.stage.job_id and is_short and not lane.pins.first_known(ids):
            ids = (await self._field(exchange, lane.stage.job_id, longest) or "",)
        return Names(known=ids)

    async def _serve(
        self, exchange: Exchange, lane: Lane | Flow, target: str, prefix: str | None
    ) -> web.StreamResponse:
        began = time.monotonic()
        status = _CLIENT_LEFT
        try:
            if isinstance(lane, Flow):
                response = await self._desk.answer(exchange, lane, target)
            else:
                response = await self._pass_to_stage(exchange, lane, target, prefix)
            status = response.status
            return response
        except Refusal as refusal:
            status = refusal.status
            raise
        finally:
            is_closed_websocket = exchange.response is not None and exchange.response.status == 101
            name = lane.name if isinstance(lane, Flow) else lane.stage.name
            measures.count(name, 101 if is_closed_websocket else status, time.monotonic() - began)

    async def _pass_to_stage(
        self, exchange: Exchange, lane: Lane, target: str, prefix: str | None
    ) -> web.StreamResponse:
        access.check_is_public(lane, target)
        names = await self._names(exchange, lane, target)
        grant, connection = await self._connect(lane, names)
        is_answered = False
        try:
            response = await _forward(exchange, lane, grant, connection, target, prefix)
            is_answered = response.status < 400
            return response
        finally:
            self._lanes.release(lane, grant, is_answered)

    async def _connect(self, lane: Lane, names: Names) -> tuple[Grant, socket.socket]:
        """An instance that refuses has had nothing of the request, so another may be given it."""
        refused_at: dict[str, float] = {}  # By instance: when it first did.
        while True:
            try:
                grant = await self._lanes.acquire(lane, names)
            except Unavailable as cause:
                raise Refusal(503, f"{lane.stage.name} is unavailable: {cause}") from None
            backend = grant.backend
            try:
                return grant, await relay.connect(backend.address, backend.secret)
            except (OSError, asyncio.TimeoutError) as error:
                is_out_of_files = isinstance(error, OSError) and error.errno in OUT_OF_FILES
                if not is_out_of_files:
                    lane.shun(backend, time.monotonic())
                self._lanes.release(lane, grant, is_answered=False)
                if is_out_of_files:
                    self._on_no_files()
                    raise Refusal(503, "the door has too many connections") from None
                instance = f"the {lane.stage.name} on {backend.slot}"
                if (
                    grant.sent_at
                    > refused_at.setdefault(backend.id, grant.sent_at) + _UNREACHABLE_S
                ):
                    raise Refusal(503, f"{instance} takes no connection") from None
                log.note(f"{instance} has not taken a request: {error}")
            except BaseException:
                self._lanes.release(lane, grant, is_answered=False)
                raise


async def _forward(
    exchange: Exchange,
    lane: Lane,
    grant: Grant,
    connection: socket.socket,
    target: str,
    prefix: str | None,
) -> web.StreamResponse:
    def on_message() -> None:
        lane.stays_open(grant, lane.stage.quiet_s, time.monotonic())

    reader = None
    if lane.stage.job_id or grant.job or conversations.is_stateful(target):
        reader = conversations.ReplyReader(lane, grant, exchange.request.method, target)
        exchange.private_headers.append("accept-encoding")  # Or the reply could not be read.
    if conversations.is_heartbeat(target):
        on_message()
    backend = grant.backend
    try:
        return await exchange.forward(
            connection, backend.address, target, prefix, reader, on_message
        )
    except Broken as cause:
        text = f"the {lane.stage.name} on {backend.slot} may have acted on a request, but failed"
        log.note(f"{text}: {cause}")
        raise Refusal(502, f"{text}: {cause}") from None


def _check_protocol(request: web.BaseRequest) -> None:
    if request.version.major != 1:
        raise Refusal(505, "only HTTP/1.0 and HTTP/1.1 are served")
    if request.method == "CONNECT":
        raise Refusal(400, "the door serves only paths of its own")
    if coding := request.headers.get("Transfer-Encoding"):
        if request.version < (1, 1):
            raise Refusal(400, "HTTP/1.0 has no Transfer-Encoding")
        if coding.lower() != "chunked":
            raise Refusal(501, "the only transfer coding that passes is chunked")


def _is_preflight(request: web.BaseRequest) -> bool:
    if request.method != "OPTIONS" or request.body_exists or headers.wants_websocket(request):
        return False
    return "Origin" in request.headers and "Access-Control-Request-Method" in request.headers


def _allow(preflight: web.BaseRequest) -> web.Response:
    allowed = {
        "Access-Control-Allow-Methods": preflight.headers["Access-Control-Request-Method"],
        "Access-Control-Allow-Headers": preflight.headers.get("Access-Control-Request-Headers", ""),
    }
    return web.Response(status=204, headers=allowed)


def _finish_own(response: web.StreamResponse, request: web.BaseRequest) -> None:
    """For an answer that is the door's own."""
    if response.status != 403 and (origin := request.headers.get("Origin")):
        response.headers["Access-Control-Allow-Origin"] = origin
        response.headers["Vary"] = "Origin"
    if response.status in (400, 501, 505) or not request.content.is_eof():
        response.force_close()  # Where the next request begins is not sure.


def _listed(model: str, lane: Lane | Flow) -> dict[str, object]:
    return {
        "id": model,
        "object": "model",
        "created": 0,
        "owned_by": "ray-slots",
        "loaded": lane.is_open,
    }

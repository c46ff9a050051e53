"""One client's connection: its requests are checked, given to a stage, or answered by the door."""

from __future__ import annotations

import asyncio
import email.utils
import errno
import json
import math
import time
from collections.abc import Callable
from http import HTTPStatus
from urllib.parse import unquote

from ray_slots.model.door import Backend
from ray_slots.policy.dispatch import Lane, Unavailable
from ray_slots.stages import relay
from ray_slots.stages.connection import Connection
from ray_slots.stages.door import access, measures, messages, routing
from ray_slots.stages.door.lanes import Lanes
from ray_slots.stages.door.messages import Fields, Refused, RequestHead
from ray_slots.stages.door.proxy import LONGEST_JOB_BODY, Broken, Exchange
from ray_slots.system import log

MOST_BODY, _MOST_BODIES = 32 * 2**20, 512 * 2**20  # Held to find a model: of one, and of all.
OUT_OF_FILES = (errno.EMFILE, errno.ENFILE)
_CLIENT_LEFT = 499
_LINGER_S = 30.0  # For a client to finish a body that nobody wants, and read its answer.
_UNREADABLE = "GET / HTTP/1.1\nHost: localhost\nConnection: close\n"


class Client:
    held_bytes: dict[Client, int] = {}

    def __init__(
        self, connection: Connection, peer: str, lanes: Lanes, on_no_files: Callable[[], None]
    ) -> None:
        self.connection = connection
        self.waiting_since: float | None = None  # For a request's head.
        self._peer, self._lanes, self._on_no_files = peer, lanes, on_no_files
        self._is_openai = False

    async def serve(self) -> None:
        connection, task, exchange = self.connection, asyncio.current_task(), None
        assert task
        try:
            while not exchange or (exchange.is_whole and exchange.keeps_alive):
                self.waiting_since, connection.on_end, exchange = time.monotonic(), None, None
                self._is_openai = False
                try:
                    if (text := await messages.read_head(connection)) is None:
                        return
                    self.waiting_since, connection.on_end = None, task.cancel
                    exchange = Exchange(connection, self._peer, RequestHead(text))
                    await self._answer(exchange)
                except Refused as refusal:
                    exchange = exchange or Exchange(
                        connection, self._peer, RequestHead(_UNREADABLE)
                    )
                    if not exchange.status:
                        await self._refuse(exchange, refusal)
                finally:
                    self.held_bytes.pop(self, None)
            if exchange.is_whole:  # To close with some of the request unread would be a reset.
                connection.on_end = None
                connection.end_sending()
                await asyncio.wait_for(self._discard_rest(), _LINGER_S)
        except (OSError, EOFError, asyncio.CancelledError, asyncio.TimeoutError):  # It has left.
            pass
        except Exception:
            log.crash("serving a client")
        finally:
            # Only a client of HTTP/1.0 could take what it has for the whole.
            connection.close(bool(exchange and exchange.request.is_old and not exchange.is_whole))

    async def _discard_rest(self) -> None:
        while await self.connection.read():
            continue

    async def _reply(self, exchange: Exchange, status: int, body: bytes, fields: Fields) -> None:
        if status != 403 and (origin := exchange.request.named.get("origin")):
            fields += [("Access-Control-Allow-Origin", origin), ("Vary", "Origin")]
        fields.append(("Date", email.utils.formatdate(usegmt=True)))
        fields += [("Content-Length", str(len(body)))] if status != 204 else []
        exchange.body.at_hand()
        head = exchange.reply_head(status, HTTPStatus(status).phrase, fields)
        await self.connection.send(head if exchange.request.method == "HEAD" else head + body)
        exchange.is_whole = True

    async def _reply_json(
        self, exchange: Exchange, status: int, value: object, *more: tuple[str, str]
    ) -> None:
        fields = [("Content-Type", "application/json"), *more]
        await self._reply(exchange, status, json.dumps(value).encode(), fields)

    async def _refuse(self, exchange: Exchange, refusal: Refused) -> None:
        fields = {
            401: [("WWW-Authenticate", "Bearer")],
            502: [("X-Should-Retry", "false")],  # OpenAI's clients would send it again.
            503: [("Retry-After", "1")],
        }.get(refusal.status, [])
        text = f"ray-slots: {refusal}"
        if not self._is_openai:
            fields += [
                ("Content-Type", "text/plain; charset=utf-8"),
                ("X-Content-Type-Options", "nosniff"),
            ]
            return await self._reply(exchange, refusal.status, f"{text}\n".encode(), fields)
        kind = "server_error" if refusal.status >= 500 else "invalid_request_error"
        error = {"message": text, "type": kind, "param": None, "code": refusal.code or None}
        await self._reply_json(exchange, refusal.status, {"error": error}, *fields)

    def _check_access(self, exchange: Exchange, is_preflight: bool) -> None:
        table, headers = self._lanes.table, exchange.request.named
        if table.http.token_file:
            exchange.dropped += (carriers := access.token_carriers(headers, table.token))
            if not (carriers or is_preflight):
                text = "send the token, as `Authorization: Bearer TOKEN` or `x-api-key: TOKEN`"
                raise Refused(401, text, "invalid_api_key")
        elif not (table.http.is_open or access.is_from_this_machine(headers)):
            text = (
                "the request's Host or Origin is not local; to allow that, give `provider.http` a"
            )
            raise Refused(403, f"{text} `token_file`, or `auth: none`")

    async def _answer(self, exchange: Exchange) -> None:
        lanes, request, headers = self._lanes, exchange.request, exchange.request.named
        found = routing.find_route(lanes.by_route, request.target)
        is_api = request.target.startswith("/v1/") and not (found and found[0] != "/")
        self._is_openai = bool(lanes.by_model) and (is_api or not found)
        asks = request.method == "OPTIONS" and "access-control-request-method" in headers
        is_preflight = asks and "origin" in headers and not (request.size or request.is_websocket)
        self._check_access(exchange, is_preflight)
        if request.method == "CONNECT" or not (request.target[0] == "/" or request.target == "*"):
            raise Refused(400, "the door serves only paths of its own")
        lane = lanes.by_route[found[0]] if found else None
        if is_preflight and (self._is_openai or not lane or not lane.is_open):
            allowed = [
                ("Access-Control-Allow-Methods", headers["access-control-request-method"]),
                ("Access-Control-Allow-Headers", headers.get("access-control-request-headers", "")),
            ]
            return await self._reply(exchange, 204, b"", allowed)  # It wakes nothing.
        is_last_hop = request.method in ("OPTIONS", "TRACE") and not headers.get(
            "max-forwards", "1"
        ).strip("0")
        if request.target == "*" or is_last_hop:
            return await self._reply(exchange, 204, b"", [])
        if self._is_openai and await self._answer_by_model(exchange, has_route=bool(found)):
            return None
        is_stray = not found or (
            found[0] == "/" and headers.get("sec-fetch-mode", "navigate") != "navigate"
        )
        if (
            is_stray
            and not is_preflight
            and (prefix := routing.route_of_page(lanes.by_route, headers))
        ):
            return await self._reply(exchange, 307, b"", [("Location", prefix + request.target)])
        if not (found and lane):
            raise self._nothing_here()
        await self._serve(exchange, lane, found[1], found[0].rstrip("/"))

    def _nothing_here(self) -> Refused:
        lanes, text = self._lanes, "no stage is here"
        if lanes.by_route:
            text += f"; the routes are {', '.join(lanes.by_route)}"
        if lanes.by_model:
            text += f"; give one of these as `model`: {', '.join(lanes.by_model)}"
        return Refused(404, ". ".join(filter(None, [text, routing.serve_notice(lanes.table.http)])))

    async def _answer_by_model(self, exchange: Exchange, has_route: bool) -> bool:
        """False if it names none."""
        request, by_model = exchange.request, self._lanes.by_model
        path = request.target.partition("?")[0].rstrip("/")
        listed = {
            m: {"id": m, "object": "model", "created": 0, "owned_by": "ray-slots"} for m in by_model
        }
        if request.method in ("GET", "HEAD") and path == "/v1/models":
            await self._reply_json(exchange, 200, {"object": "list", "data": [*listed.values()]})
            return True
        is_lookup = request.method in ("GET", "HEAD") and path.startswith("/v1/models/")
        model = unquote(path.removeprefix("/v1/models/")) if is_lookup else None
        model = model or routing.query(request.target).get("model")
        model = model or await self._field(exchange, "model", MOST_BODY)
        if model is None:
            named = routing.words(request.target)
            lane = next((e for e in by_model.values() if any(map(e.has_job, named))), None)
            if not (lane or has_route or len(exchange.held) <= MOST_BODY):
                raise Refused(
                    413, f"`model` is not in the first {MOST_BODY >> 20} MiB; put it in the query"
                )
        elif not (lane := by_model.get(model)) and not has_route:
            text = f"there is no model {model[:200]!r}; the models are {', '.join(by_model)}"
            raise Refused(404, text, "model_not_found")
        if lane and is_lookup:
            await self._reply_json(exchange, 200, listed[str(model)])
        elif lane:
            await self._serve(exchange, lane, request.target, None)
        return bool(lane)

    async def _field(self, exchange: Exchange, name: str, most: int) -> str | None:
        def on_growth() -> None:
            self.held_bytes[self] = len(exchange.held)
            if sum(self.held_bytes.values()) > _MOST_BODIES:
                raise Refused(503, f"the door already holds {_MOST_BODIES >> 20} MiB of requests")

        await exchange.hold(most, on_growth)
        kind = exchange.request.named.get("content-type", "")
        return routing.field(name, kind, bytes(exchange.held)) if exchange.held else None

    async def _job(self, exchange: Exchange, lane: Lane) -> str:
        named = routing.words(exchange.request.target)
        if not any(map(lane.has_job, named)) and 0 < exchange.request.size <= LONGEST_JOB_BODY:
            named.append(await self._field(exchange, lane.stage.job_id, LONGEST_JOB_BODY) or "")
        exchange.dropped.append("accept-encoding")  # Or the reply could not be read.
        return next(filter(lane.has_job, named), "")

    async def _serve(self, exchange: Exchange, lane: Lane, target: str, prefix: str | None) -> None:
        name, began, status = lane.stage.name, time.monotonic(), _CLIENT_LEFT
        try:
            job = await self._job(exchange, lane) if lane.stage.job_id else ""
            backend, service = await self._connect(lane, job, began)
            try:
                on_json = _job_noter(lane, backend) if lane.stage.job_id else None
                await exchange.forward(service, target, prefix, backend.address, on_json)
            except Broken as cause:
                where = f"the {name} on {backend.slot}"
                log.note(text := f"{where} may have acted on a request, but failed: {cause}")
                raise Refused(502, text) from None
            finally:
                self._lanes.release(lane, backend)
            status = exchange.status
        except Refused as refusal:
            status = refusal.status
            raise
        finally:
            measures.count(name, status, time.monotonic() - began)

    async def _connect(self, lane: Lane, job: str, since: float) -> tuple[Backend, Connection]:
        """An instance that refuses has had nothing of the request, so another may be given it."""
        give_up_at = math.inf
        while True:
            try:
                backend = await self._lanes.acquire(lane, job, since)
            except Unavailable as cause:
                raise Refused(503, f"{lane.stage.name} is unavailable: {cause}") from None
            try:
                return backend, await relay.connect(backend.address, backend.secret)
            except BaseException as error:
                is_ours = isinstance(error, OSError) and error.errno in OUT_OF_FILES
                is_refusal = isinstance(error, (OSError, asyncio.TimeoutError)) and not is_ours
                self._lanes.release(lane, backend, is_refusal)
                if is_ours:
                    self._on_no_files()
                    raise Refused(503, "the door has too many connections") from None
                if not is_refusal:
                    raise
                if time.monotonic() > give_up_at:
                    where = f"the {lane.stage.name} on {backend.slot}"
                    raise Refused(503, f"{where} takes no connection") from None
                give_up_at = min(give_up_at, time.monotonic() + lane.stage.hold_s)
                log.note(
                    f"the {lane.stage.name} on {backend.slot} has not taken a request: {error}"
                )


def _job_noter(lane: Lane, backend: Backend) -> Callable[[bytes], None]:
    def note(reply: bytes) -> None:
        if job := routing.field(lane.stage.job_id, "", reply):
            lane.note_job(job[:1000], backend, time.monotonic())

    return note

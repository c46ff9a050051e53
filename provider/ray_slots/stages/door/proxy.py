"""Passes one request to a service, and its reply back, each as it comes (RFC 9110, section 7.6).

Each request has a connection of its own. On a kept one, a service that had just closed it could not
be told from one that had died with the request in hand.
"""

from __future__ import annotations

import asyncio
import contextlib
import email.utils
import re
from collections.abc import Callable

from ray_slots.stages.connection import Connection, copy
from ray_slots.stages.door import messages, routing
from ray_slots.stages.door.messages import (
    CHUNKED,
    Body,
    Fields,
    Refused,
    ReplyHead,
    RequestHead,
    head_bytes,
)

LONGEST_JOB_BODY = 2**20
_CLOSE_S = 2.0


class Broken(Exception):
    """The service may have acted on the request, and has not answered it whole."""


class Exchange:
    """One request of a client's."""

    def __init__(self, client: Connection, peer: str, request: RequestHead) -> None:
        self.client, self.request = client, request
        self.body = Body(client, request.size)
        self.held = bytearray()  # The beginning of the body, if the door has had to read it.
        self.status = 0  # Once the client has had a head.
        self.keeps_alive = request.keeps_alive
        self.is_whole = False  # The reply, as the client has had it.
        self.dropped: list[str] = []  # Headers that are not for the service.
        self._peer = peer
        self._upload_error: Exception | None = None
        self._awaits_leave = request.named.get("expect", "").lower() == "100-continue"

    async def _give_leave(self) -> None:
        if self._awaits_leave and not (self.request.is_old or self.body.is_read):
            self._awaits_leave = False
            await self.client.send(b"HTTP/1.1 100 Continue\r\n\r\n")

    async def hold(self, most: int, on_growth: Callable[[], None]) -> None:
        await self._give_leave()
        while len(self.held) <= most and (data := await self.body.read()):
            self.held += data
            on_growth()

    def reply_head(self, status: int, reason: str, fields: Fields) -> bytes:
        self.status, self.keeps_alive = status, self.keeps_alive and self.body.is_read
        if self.request.is_old or not self.keeps_alive:
            fields.append(("Connection", "keep-alive" if self.keeps_alive else "close"))
        return head_bytes(f"HTTP/1.{int(not self.request.is_old)} {status} {reason}", fields)

    def _request_head(self, target: str, prefix: str | None, address: str) -> bytes:
        request, named = self.request, self.request.named
        fields = request.passed_on([*self.dropped, "x-forwarded-prefix", "max-forwards"])
        if "host" not in named:
            fields.append(("Host", address))
        if request.size == CHUNKED:
            fields.append(("Transfer-Encoding", "chunked"))
        elif "content-length" in named:
            fields.append(("Content-Length", str(request.size)))
        if (hops := named.get("max-forwards", "")).isdecimal() and len(hops) < 10:
            counts = request.method in ("OPTIONS", "TRACE")
            fields.append(("Max-Forwards", str(int(hops) - counts)))
        if request.is_websocket:
            fields += [("Connection", "upgrade"), ("Upgrade", "websocket")]
        else:
            fields.append(("Connection", "close"))
        fields += [("Via", f"{request.version} ray-slots"), ("X-Forwarded-For", self._peer)]
        if prefix is not None:
            fields.append(("X-Forwarded-Prefix", prefix))
        return head_bytes(f"{request.method} {target} HTTP/1.1", fields)

    async def _upload(self, service: Connection, first: bytes) -> None:
        frame = messages.chunk if self.request.size == CHUNKED else bytes
        try:
            await service.send(first + frame(bytes(self.held)))
            await self._give_leave()
            async for data in self.body:
                await service.send(frame(data))
            if self.request.size == CHUNKED:
                await service.send(self.body.last_chunk())
        except OSError:  # A service may answer, and close, before it has read all.
            pass
        except (Refused, EOFError) as error:
            self._upload_error = error
            service.close(abruptly=True)

    async def forward(
        self,
        service: Connection,
        target: str,
        prefix: str | None,
        address: str,
        on_json: Callable[[bytes], None] | None,
    ) -> None:
        """It closes `service`. `on_json` gets a short JSON reply before the client does."""
        first, upload = self._request_head(target, prefix, address), None
        try:
            self.held += self.body.at_hand()
            if self.body.is_read and self.request.size != CHUNKED and len(self.held) < 2**14:
                with contextlib.suppress(OSError):  # The lack of a reply will say so.
                    await service.send(first + self.held)
            else:
                upload = asyncio.ensure_future(self._upload(service, first))
            reply = await self._await_reply(service)
            if reply.status == 101:
                await self._tunnel(service, reply)
            else:
                await self._pass_reply(service, reply, prefix, on_json)
        finally:
            if upload:
                upload.cancel()
            if self.is_whole and not service.has_ended and not (upload and not upload.done()):
                service.close_after_peer(_CLOSE_S)
            else:
                service.close()

    async def _await_reply(self, service: Connection) -> ReplyHead:
        while True:
            try:
                text = await messages.read_head(service)
                reply = ReplyHead(text, self.request.method) if text else None
            except Refused as error:
                raise Broken(f"in its reply, {error}") from None
            if not reply:
                raise self._upload_error or Broken("it closed the connection without an answer")
            if reply.status == 101 and not self.request.is_websocket:
                raise Broken("it changed the protocol unasked")
            if reply.status >= 200 or reply.status == 101:
                return reply
            if not self.request.is_old:
                line = f"HTTP/1.1 {reply.status} {reply.reason}"
                await self.client.send(head_bytes(line, reply.passed_on()))

    async def _tunnel(self, service: Connection, reply: ReplyHead) -> None:
        fields = [*reply.passed_on(), ("Connection", "Upgrade"), ("Upgrade", "websocket")]
        self.status, self.keeps_alive, self.client.on_end = 101, False, None
        await self.client.send(head_bytes(f"HTTP/1.1 101 {reply.reason}", fields))
        both = [
            asyncio.ensure_future(copy(*p))
            for p in ((self.client, service), (service, self.client))
        ]
        try:
            await asyncio.wait(both, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for each in both:
                each.cancel()
            service.close()
        self.is_whole = True

    def _reply_fields(self, reply: ReplyHead, prefix: str | None) -> Fields:
        fields, host = reply.passed_on(), self.request.named.get("host", "")
        for place, (name, value) in enumerate(fields) if prefix else ():
            if name.lower() in ("location", "content-location"):
                fields[place] = name, routing.under_route(value, prefix or "", host)
            elif name.lower() == "set-cookie" and (
                path := re.search(r"(?i); *path=(/[^;]+)", value)
            ):
                moved = routing.under_route(path[1], prefix or "", host)
                fields[place] = name, value[: path.start(1)] + moved + value[path.end(1) :]
        if "date" not in reply.named:
            fields.append(("Date", email.utils.formatdate(usegmt=True)))
        if reply.size >= 0 and (length := reply.named.get("content-length")):
            fields.append(("Content-Length", str(reply.size) if reply.has_body else length))
        return fields

    async def _pass_reply(
        self,
        service: Connection,
        reply: ReplyHead,
        prefix: str | None,
        on_json: Callable[[bytes], None] | None,
    ) -> None:
        fields, body = self._reply_fields(reply, prefix), Body(service, reply.size)
        is_chunked = reply.size < 0 and not self.request.is_old
        if is_chunked:
            fields.append(("Transfer-Encoding", "chunked"))
        self.keeps_alive &= is_chunked or reply.size >= 0
        data, kept = body.at_hand(), bytearray()
        on_json = on_json if "json" in reply.named.get("content-type", "") else None
        head = self.reply_head(reply.status, reply.reason, fields)
        while True:
            if on_json and len(kept) <= LONGEST_JOB_BODY:
                kept += data
                if data.rstrip().endswith(b"}") and len(kept) <= LONGEST_JOB_BODY:
                    on_json(bytes(kept))
            if is_chunked:
                data = messages.chunk(data) + (body.last_chunk() if body.is_read else b"")
            await self.client.send(head + data)
            if body.is_read:
                self.is_whole = True
                return
            try:
                head, data = b"", await body.read()
            except (EOFError, Refused):
                raise Broken("its reply was cut short") from None

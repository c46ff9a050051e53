"""Passes one request to a service, and its reply back, each as it comes.

Each request has a connection of its own. On a kept one, a service that had just closed it could not
be told from one that had died with the request in hand.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import socket
from collections.abc import AsyncGenerator, Callable
from typing import IO

from aiohttp import ClientError, StreamReader, web
from aiohttp.http import HttpProcessingError, RawResponseMessage

from ray_slots.stages.door import headers
from ray_slots.stages.door.aiohttp_parts import ClientSide, ServiceSide, Upgraded, Writer
from ray_slots.stages.door.conversations import ReplyReader
from ray_slots.stages.door.refusals import Refusal
from ray_slots.system import ports

_ADDED_BY_AIOHTTP = ("Content-Type", "Server")
_PING_AND_PONG = (0x89, 0x8A)  # A WebSocket frame's first byte.
_MALFORMED = (HttpProcessingError, web.RequestPayloadError)


class Broken(Exception):
    """The service may have acted on the request, and has not answered it whole."""


class Exchange:
    """One request of a client's."""

    def __init__(self, request: web.BaseRequest) -> None:
        assert isinstance(request.protocol, ClientSide) and isinstance(request.writer, Writer)
        self.request = request
        # A proxy's clients may name the host too.
        is_path = request.raw_path.startswith(("/", "*"))
        self.target = request.raw_path if is_path else request.rel_url.raw_path_qs or "/"
        self.held = bytearray()  # The beginning of the body, if the door has had to read it.
        self.private_headers: list[str] = []  # Not for the service.
        self._added_bytes = 0  # By `replace_held`.
        self.response: web.StreamResponse | None = None  # Once the client has had its head.
        self._client = request.protocol
        self._writer = request.writer
        self._is_old = request.version < (1, 1)
        self._awaits_leave = request.headers.get("Expect", "").lower() == "100-continue"
        self._upload_refusal: Refusal | None = None

    async def _body(self) -> AsyncGenerator[bytes, None]:
        """What has not been read yet."""
        if self._awaits_leave and not (self._is_old or self.request.content.is_eof()):
            self._awaits_leave = False
            await self._writer.write_headers("HTTP/1.1 100 Continue", {})
        try:
            while data := await self.request.content.readany():
                yield data
        except _MALFORMED:
            raise Refusal(400, "a chunk of the request is malformed") from None

    async def hold(self, most: int, on_growth: Callable[[], None]) -> None:
        """Read the body into `held`, until that has more than `most` bytes."""
        if len(self.held) > most:
            return
        async with contextlib.aclosing(self._body()) as body:
            async for data in body:
                self.held += data
                on_growth()
                if len(self.held) > most:
                    break

    async def save(self, file: IO[bytes], most: int) -> None:
        """All of the body."""
        too_long = Refusal(413, f"the request is over {most >> 20} MiB, which is the most")
        if (self.request.content_length or 0) > most:
            raise too_long
        file.write(self.held)
        self.held = bytearray()
        async with contextlib.aclosing(self._body()) as body:
            async for data in body:
                file.write(data)
                if file.tell() > most:
                    raise too_long

    def replace_held(self, body: bytes) -> None:
        self._added_bytes += len(body) - len(self.held)
        self.held = bytearray(body)

    async def forward(
        self,
        connection: socket.socket,
        address: str,
        target: str,
        prefix: str | None,
        reader: ReplyReader | None,
        on_message: Callable[[], None],
    ) -> web.StreamResponse:
        """It closes `connection`. `on_message` is called as a WebSocket opens, and is used."""
        make_side = functools.partial(ServiceSide, connection, self.request.method)
        _, service = await asyncio.get_running_loop().create_connection(make_side, sock=connection)
        upload = None
        is_whole = False
        try:
            given = headers.for_service(self.request, address, prefix, self.private_headers)
            if self._added_bytes and (length := self.request.content_length):
                given["Content-Length"] = str(length + self._added_bytes)
            with contextlib.suppress(ConnectionError):  # The lack of a reply will say so.
                await service.writer.write_headers(
                    f"{self.request.method} {target} HTTP/1.1", given
                )
            if self.request.body_exists:
                upload = asyncio.ensure_future(self._upload(service))
            reply, body = await self._await_reply(service)
            if reply.code == 101:
                return await self._tunnel(service, reply, on_message)
            if reader:
                reader.begin(reply.code, reply.headers)
            response = await self._begin(reply, prefix)
            await self._download(service, body, reader)
            is_whole = True
            return response
        finally:
            is_uploading = upload is not None and upload.cancel()
            if is_whole and not is_uploading:
                service.close_after_peer()
            elif service.transport:
                service.transport.abort()

    def cut(self) -> None:
        """End the client's connection in the middle of a reply."""
        if transport := self.request.transport:
            if self._is_old:  # Its client would take the end of the connection for the reply's.
                ports.reset_on_close(transport.get_extra_info("socket"))
            transport.close()

    async def _upload(self, service: ServiceSide) -> None:
        if "Transfer-Encoding" in self.request.headers:
            service.writer.enable_chunking()
        try:
            await service.writer.write(bytes(self.held))
            async for data in self._body():
                await service.writer.write(data)
            trailers = self._client.parser.trailers_of(self.request.content)
            await service.writer.end(headers.trailers_passed_on(trailers))
        except OSError:  # A service may answer, and close, before it has read all.
            pass
        except Refusal as refusal:
            self._upload_refusal = refusal
            if service.transport:
                service.transport.abort()

    async def _await_reply(self, service: ServiceSide) -> tuple[RawResponseMessage, StreamReader]:
        while True:
            try:
                reply, body = await service.read()
            except HttpProcessingError as error:
                raise Broken(f"its reply is malformed: {error.message}") from None
            except (ClientError, OSError):
                closed = Broken("it closed the connection without an answer")
                raise self._upload_refusal or closed from None
            if reply.headers.get("Transfer-Encoding", "chunked").lower() != "chunked":
                raise Broken("its reply has another transfer coding than chunked")
            if reply.code == 101 and not (
                service.upgraded and headers.wants_websocket(self.request)
            ):
                raise Broken("it changed the protocol unasked")
            if reply.code >= 200 or reply.code == 101:
                return reply, body
            if not self._is_old:
                line = f"HTTP/1.1 {reply.code} {reply.reason}"
                await self._writer.write_headers(line, headers.passed_on(reply.headers))

    async def _begin(self, reply: RawResponseMessage, prefix: str | None) -> web.StreamResponse:
        given = headers.for_client(reply.headers, prefix, self.request.headers.get("Host", ""))
        response = web.StreamResponse(status=reply.code, reason=reply.reason, headers=given)
        ends_with_connection = self._is_old and response.content_length is None
        if ends_with_connection or not self.request.content.is_eof():
            response.force_close()
        self._writer.unwanted = [name for name in _ADDED_BY_AIOHTTP if name not in given]
        self.response = response
        await response.prepare(self.request)
        return response

    async def _download(
        self, service: ServiceSide, body: StreamReader, reader: ReplyReader | None
    ) -> None:
        while data := await _next_part(body):
            if reader:
                reader.hear(data)
            await self._writer.write(data)
        if service.has_cut(body):
            raise Broken("its reply was cut short")
        await self._writer.end(headers.trailers_passed_on(service.parser.trailers_of(body)))

    async def _tunnel(
        self, service: ServiceSide, reply: RawResponseMessage, on_message: Callable[[], None]
    ) -> web.StreamResponse:
        on_message()
        given = headers.passed_on(reply.headers)
        given.update(headers.UPGRADE)
        response = web.StreamResponse(status=101, reason=reply.reason, headers=given)
        response.force_close()
        self.response = response
        await response.prepare(self.request)
        copies = [
            asyncio.ensure_future(_copy(Upgraded(self._client).stream, service.writer, on_message)),
            asyncio.ensure_future(_copy(Upgraded(service).stream, self._writer, on_message)),
        ]
        try:
            await asyncio.wait(copies, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for copy in copies:
                copy.cancel()
        return response


async def _next_part(body: StreamReader) -> bytes:
    try:
        return await body.readany()
    except (ClientError, HttpProcessingError):
        raise Broken("its reply was cut short") from None


async def _copy(source: StreamReader, target: Writer, on_message: Callable[[], None]) -> None:
    with contextlib.suppress(OSError):  # Either end may close a WebSocket.
        while data := await source.readany():
            if not _is_keepalive(data):
                on_message()
            await target.write(data)


def _is_keepalive(data: bytes) -> bool:
    """Whether it is one ping or pong and nothing else (RFC 6455, section 5.2)."""
    if len(data) < 2 or data[0] not in _PING_AND_PONG:
        return False
    is_masked, length = divmod(data[1], 128)
    return len(data) == 2 + 4 * is_masked + length

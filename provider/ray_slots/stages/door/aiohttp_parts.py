"""aiohttp's two ends of a connection, with the little more that a proxy needs of them.

aiohttp drops trailers and the bytes of a header that are not UTF-8, and it limits a head's lines
but not their sum. Its compiled parser cannot be extended, so its Python one is used. This is the
only file that relies on attributes which aiohttp keeps for subclasses.
"""

from __future__ import annotations

import asyncio
import collections
import contextlib
import socket
from collections.abc import Awaitable, Callable, Collection, Mapping
from typing import Any

from aiohttp import StreamReader, http_parser, web
from aiohttp.client_proto import ResponseHandler
from aiohttp.http import HttpProcessingError, StreamWriter
from aiohttp.http_exceptions import LineTooLong

from ray_slots.stages.door.refusals import Refusal
from ray_slots.system import log

LONGEST_HEAD = 2**17
_BUFFER = 2**16  # With twice this unread, the sender is held back.
_IDLE_S = 120.0  # For a request's head. Clients give up a kept connection sooner.
_LINGER_S = 30.0  # For a client to finish a body that nobody wants, and read its answer.
_CLOSE_S = 2.0
_MOST_PIPELINED = 64


class _HeadTooLong(HttpProcessingError):
    def __init__(self, is_in_first_line: bool) -> None:
        message = f"the head is longer than {LONGEST_HEAD // 1024} KiB"
        super().__init__(code=414 if is_in_first_line else 431, message=message)


class _Parser(http_parser.HttpParser[Any]):
    def __init__(self, protocol: Any, **options: Any) -> None:
        super().__init__(
            protocol,
            asyncio.get_running_loop(),
            limit=_BUFFER,
            max_line_size=LONGEST_HEAD,
            max_field_size=LONGEST_HEAD,
            max_headers=LONGEST_HEAD,
            auto_decompress=False,
            **options,
        )
        self._trailers: collections.deque[tuple[object, Mapping[str, str]]]
        self._trailers = collections.deque(maxlen=_MOST_PIPELINED)
        parse_headers = self._headers_parser.parse_headers

        def parse_and_keep_trailers(lines: list[bytes]) -> Any:
            parsed = parse_headers(lines)
            if self.unfinished_body is not None:  # Headers inside a body are its trailers.
                self._trailers.append((self.unfinished_body, parsed[0]))
            return parsed

        self._headers_parser.parse_headers = parse_and_keep_trailers  # type: ignore[method-assign]

    @property
    def unfinished_body(self) -> object:
        return self._payload_parser.payload if self._payload_parser else None

    def trailers_of(self, body: StreamReader) -> Mapping[str, str]:
        return next((trailers for owner, trailers in self._trailers if owner is body), {})

    def feed_data(self, data: bytes, *more: Any, **options: Any) -> Any:
        try:
            parsed = super().feed_data(data, *more, **options)
        except LineTooLong:
            raise _HeadTooLong(is_in_first_line=not self._lines) from None
        _require_short([*self._lines, self._tail])
        return parsed

    def parse_headers(self, lines: list[bytes]) -> Any:
        _require_short(self._lines)
        return super().parse_headers(lines)

    def pause_reading(self) -> None:
        """Nothing is decompressed here, so it is enough that the socket is not read."""


def _require_short(lines: list[bytes]) -> None:
    if sum(map(len, lines)) > LONGEST_HEAD:
        raise _HeadTooLong(is_in_first_line=len(lines) == 1)


class _RequestParser(_Parser, http_parser.HttpRequestParserPy):
    pass


class _ReplyParser(_Parser, http_parser.HttpResponseParserPy):
    pass


class Writer(StreamWriter):
    """Writes one message, with each header as it was read."""

    unwanted: Collection[str] = ()  # The names of headers that aiohttp adds by itself.

    async def write_headers(self, status_line: str, headers: Mapping[str, str]) -> None:
        if self.transport is None or self.transport.is_closing():
            raise ConnectionResetError("the connection has closed")
        self.transport.write(self._lines(status_line, headers))

    async def end(self, trailers: Mapping[str, str]) -> None:
        if self.chunked and trailers:
            self.chunked = False
            await self.write(self._lines("0", trailers))
        await self.write_eof()

    def _lines(self, first: str, headers: Mapping[str, str]) -> bytes:
        lines = [f"{name}: {value}" for name, value in headers.items() if name not in self.unwanted]
        return "\r\n".join([first, *lines, "", ""]).encode(errors="surrogateescape")


class ClientSide(web.RequestHandler):
    """A client's connection. If it ends, the task that answers its request is cancelled."""

    def __init__(self, server: web.Server) -> None:
        super().__init__(
            server,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            keepalive_timeout=_IDLE_S,
            lingering_time=_LINGER_S,
        )
        self.parser = _RequestParser(self, payload_exception=web.RequestPayloadError)
        self._parser = self.parser

    async def finish_response(self, request: web.BaseRequest, *more: Any) -> Any:
        """While the rest of an unwanted body is read, the client should see that we have done."""
        finished = await super().finish_response(request, *more)
        if self.transport and not request.content.is_eof():
            with contextlib.suppress(OSError):  # It has left.
                self.transport.write_eof()
        return finished

    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        if not isinstance(exc, HttpProcessingError):
            return super().handle_error(request, status, exc, message)
        if isinstance(exc, _HeadTooLong):
            response = Refusal(exc.code, exc.message).as_text()
        else:
            response = Refusal(400, f"the request is malformed: {exc.message}").as_text()
        response.force_close()
        return response

    def log_exception(self, *_: Any, exc_info: BaseException | None = None, **__: Any) -> None:
        if exc_info is None:
            log.note("a request was left without an answer")
        elif not isinstance(exc_info, web.RequestPayloadError):  # The client has been told of that.
            log.crash("serving a client", (type(exc_info), exc_info, exc_info.__traceback__))


def server(answer: Callable[[web.BaseRequest], Awaitable[web.StreamResponse]]) -> web.Server:
    """For `ClientSide`. Each request's `writer` is a `Writer`."""
    loop = asyncio.get_running_loop()

    def make_request(message: Any, body: Any, side: Any, _: Any, task: Any) -> web.BaseRequest:
        return web.BaseRequest(message, body, side, Writer(side, loop), task, loop)

    return web.Server(answer, request_factory=make_request, handler_cancellation=True)


class ServiceSide(ResponseHandler):
    """A connection to a service, for one request."""

    def __init__(self, connection: socket.socket, method: str) -> None:
        loop = asyncio.get_running_loop()
        super().__init__(loop)
        self.writer = Writer(self, loop)
        self._cut_body: object = None
        self.parser = _ReplyParser(self, response_with_body=method != "HEAD", read_until_eof=True)
        self._parser = self.parser
        self._socket = connection
        self._closing: asyncio.TimerHandle | None = None

    def connection_lost(self, exc: BaseException | None) -> None:
        if exc is not None:
            # asyncio gives up at the first send that fails, though the service may have answered.
            with contextlib.suppress(OSError):  # There is no more.
                while data := self._socket.recv(_BUFFER):
                    self.data_received(data)
            self._cut_body = self.parser.unfinished_body
        if self._closing:
            self._closing.cancel()
        super().connection_lost(exc)

    def has_cut(self, body: StreamReader) -> bool:
        """aiohttp takes a reset for the end of a body that has no length."""
        return body is self._cut_body

    def close_after_peer(self) -> None:
        """Whoever closes first has to keep the port for a minute, and we would run out."""
        if self.is_connected():
            self._closing = asyncio.get_running_loop().call_later(_CLOSE_S, self.close)


class Upgraded:
    """What arrives on a connection once it has become a WebSocket. It stands in for a parser."""

    def __init__(self, side: ClientSide | ServiceSide) -> None:
        self.stream = StreamReader(side, _BUFFER, loop=asyncio.get_running_loop())
        if isinstance(side, ServiceSide):
            side.set_parser(self, self.stream)
        else:
            side.set_parser(self)  # type: ignore[arg-type]
        if side.transport is None:
            self.feed_eof()

    def feed_data(self, data: bytes) -> tuple[bool, bytes]:
        self.stream.feed_data(data)
        return False, b""

    def feed_eof(self) -> None:
        self.stream.feed_eof()

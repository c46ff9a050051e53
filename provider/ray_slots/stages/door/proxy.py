"""Passes one request to a service, and its reply back, each as it comes.

Each request has a connection of its own. On a kept one, a service that had just closed it could not
be told from one that had died with the request in hand.
"""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import aiohttp
from aiohttp import web
from aiohttp.client_proto import ResponseHandler
from multidict import CIMultiDict
from yarl import URL

from ray_slots.stages import relay

LONGEST_HEADER = 2**16
_CONNECT_S = 5
_PER_HOP = {
    *("connection", "keep-alive", "proxy-connection", "proxy-authenticate", "proxy-authorization"),
    *("te", "trailer", "transfer-encoding", "upgrade", "expect"),
}


class NotSent(Exception):
    """The service has had nothing of the request, so another may be given it."""


class Broken(Exception):
    """The service may have acted on the request, and has not answered."""


@dataclass
class _Attempt:
    secret: str  # Of the instance's relay, if it has one.
    has_connected: bool = False


_attempt: ContextVar[_Attempt] = ContextVar("attempt")


class _Connector(aiohttp.BaseConnector):
    async def _create_connection(self, request: Any, *rest: Any) -> ResponseHandler:
        attempt = _attempt.get()
        if attempt.has_connected:  # aiohttp would send a GET or a PUT again.
            raise Broken("it closed the connection without an answer")
        connecting = relay.connect(request.url.host, request.url.port, attempt.secret)
        connection = await asyncio.wait_for(connecting, _CONNECT_S)
        attempt.has_connected = True
        _, handler = await self._loop.create_connection(self._factory, sock=connection)
        return handler


def passed_on(headers: Mapping[str, str]) -> CIMultiDict[str]:
    named = {each.strip().lower() for each in headers.get("Connection", "").split(",")}
    own = _PER_HOP | named - {"content-length"}
    return CIMultiDict((name, value) for name, value in headers.items() if name.lower() not in own)


async def _body(request: web.BaseRequest) -> AsyncIterator[bytes]:
    if request.headers.get("Expect", "").lower() == "100-continue" and request.transport:
        request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    async for chunk in request.content.iter_any():
        yield chunk


class Proxy:
    """Make this in the door's thread."""

    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=_Connector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            auto_decompress=False,
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            max_line_size=LONGEST_HEADER,
            max_field_size=LONGEST_HEADER,
        )

    async def forward(
        self, request: web.BaseRequest, headers: Mapping[str, str], url: str, secret: str
    ) -> web.StreamResponse:
        _attempt.set(attempt := _Attempt(secret))
        try:
            answer = await self._session.request(
                request.method,
                URL(url, encoded=True),
                headers=headers,
                data=_body(request) if request.body_exists else None,
                allow_redirects=False,
            )
        except (aiohttp.ClientError, OSError, asyncio.TimeoutError) as error:
            raise (Broken if attempt.has_connected else NotSent)(str(error)) from None
        try:
            return await _send_back(request, answer)
        finally:
            answer.close()


async def _send_back(
    request: web.BaseRequest, answer: aiohttp.ClientResponse
) -> web.StreamResponse:
    headers = passed_on(answer.headers)
    reply = web.StreamResponse(status=answer.status, reason=answer.reason, headers=headers)
    try:
        await reply.prepare(request)
        async for chunk in answer.content.iter_any():
            await reply.write(chunk)
        await reply.write_eof()
    except (aiohttp.ClientError, ConnectionError):
        if request.transport:  # Or the client would take the part that it has for the whole.
            request.transport.close()
    return reply

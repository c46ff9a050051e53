"""The HTTP that the door and the couriers have in common."""

from __future__ import annotations

import asyncio

import aiohttp
from aiohttp import web

from ray_slots.protocol import courier
from ray_slots.stages.door import headers

CHUNK = 2**20
CONNECT_S = 5
NETWORK_ERRORS = (aiohttp.ClientError, OSError, asyncio.TimeoutError)


def session() -> aiohttp.ClientSession:
    """Each request has a connection of its own, and as long as it takes."""
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0, force_close=True),
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_S),
        auto_decompress=False,
        skip_auto_headers=("Accept-Encoding", "Content-Type"),
        read_bufsize=CHUNK,
    )


def body_headers(size: int, content_type: str) -> dict[str, str]:
    return {"Content-Length": str(size), **({"Content-Type": content_type} if content_type else {})}


async def pass_on(reply: aiohttp.ClientResponse, request: web.BaseRequest) -> web.StreamResponse:
    given = headers.passed_on(reply.headers, [courier.OUTCOME.lower()])
    response = web.StreamResponse(status=reply.status, headers=given)
    await response.prepare(request)
    try:
        async for data in reply.content.iter_any():
            await response.write(data)
    except NETWORK_ERRORS:  # It is cut for whoever has asked, too.
        if request.transport:
            request.transport.close()
    else:
        await response.write_eof()
    return response

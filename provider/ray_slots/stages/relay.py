"""Lets the front door, and nobody else, reach a service that listens only on its host's loopback.

The door opens each connection with the instance's secret. The relay then connects to the service,
says `_CONNECTED`, and from there on only copies bytes. So the door can still tell a request that
was never sent from one that may have been acted on.
"""

from __future__ import annotations

import asyncio
import contextlib
import hmac
import secrets
import socket

from ray_slots.system.runtime import REAL

_CONNECTED = b"+"
_SECRET_S = 10  # For a caller to give it.
_CHUNK = 2**18


async def connect(ip: str, port: int, secret: str) -> socket.socket:
    """The door's side. Without a secret, the service itself listens at that address."""
    loop = asyncio.get_running_loop()
    connection = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET)
    try:
        connection.setblocking(False)
        await loop.sock_connect(connection, (ip, port))
        if secret:
            await loop.sock_sendall(connection, secret.encode())
            if await loop.sock_recv(connection, 1) != _CONNECTED:
                raise ConnectionRefusedError("its relay cannot connect to it")
    except BaseException:
        connection.close()
        raise
    return connection


class Relay:
    """Its methods are for any thread but its own."""

    def __init__(self) -> None:
        self.secret = secrets.token_hex(16)
        self._loop = asyncio.new_event_loop()
        self._server: asyncio.AbstractServer | None = None
        REAL.spawn("the relay", self._loop.run_forever)

    def listen(self, ip: str, port: int, loopback: str) -> None:
        """At `ip`, for the service that has the same port at `loopback`."""

        async def take(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            # The caller does not have the secret, or either side has gone.
            with contextlib.suppress(OSError, EOFError, asyncio.TimeoutError):
                await self._carry(reader, writer, loopback, port)
            writer.close()

        starting = asyncio.start_server(take, ip, port, backlog=socket.SOMAXCONN)
        self._server = asyncio.run_coroutine_threadsafe(starting, self._loop).result()

    def stop_listening(self) -> None:
        """Connections that are open go on."""

        async def stop() -> None:
            if self._server:
                self._server.close()

        asyncio.run_coroutine_threadsafe(stop(), self._loop).result()

    async def _carry(
        self, from_door: asyncio.StreamReader, to_door: asyncio.StreamWriter, ip: str, port: int
    ) -> None:
        given = await asyncio.wait_for(from_door.readexactly(len(self.secret)), _SECRET_S)
        if not hmac.compare_digest(given, self.secret.encode()):
            return
        from_service, to_service = await asyncio.open_connection(ip, port)
        to_door.write(_CONNECTED)
        request = asyncio.ensure_future(_pass_request(from_door, to_service))
        try:
            await _copy(from_service, to_door)
            # To close with some of the request unread would be a reset, which may cut the reply.
            to_door.write_eof()
            await request
        finally:
            request.cancel()
            to_service.close()


async def _copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while chunk := await reader.read(_CHUNK):
        writer.write(chunk)
        await writer.drain()


async def _pass_request(from_door: asyncio.StreamReader, to_service: asyncio.StreamWriter) -> None:
    """Until the door closes, which the service then sees."""
    with contextlib.suppress(OSError):  # A service may answer, and close, before it has read all.
        await _copy(from_door, to_service)
    with contextlib.suppress(OSError):  # The door has gone.
        while await from_door.read(_CHUNK):
            continue
    to_service.close()

"""Lets the front door, and nobody else, reach a service that listens only on its host's loopback.

The door opens each connection with the instance's secret. The relay then connects to the service,
says `_CONNECTED`, and from there on only copies bytes. So the door can still tell a request that
was never sent from one that may have been acted on.
"""

from __future__ import annotations

import asyncio
import contextlib
import functools
import hmac
import secrets
import socket

from ray_slots.stages.connection import Connection, copy
from ray_slots.system.runtime import REAL

_CONNECTED = b"+"
_CONNECT_S = 5
_SECRET_S = 10  # For a caller to give it.


async def connect(address: str, secret: str) -> Connection:
    """The door's side. Without a secret, the service itself listens at that address."""
    ip, _, port = address.rpartition(":")
    connection = await Connection.open(ip.strip("[]"), int(port), _CONNECT_S)
    try:
        if secret:
            await connection.send(secret.encode())
            if await asyncio.wait_for(connection.read(1), _CONNECT_S) != _CONNECTED:
                raise ConnectionRefusedError("its relay cannot connect to it")
    except BaseException:
        connection.close()
        raise
    return connection


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    REAL.spawn("the relays", (loop := asyncio.SelectorEventLoop()).run_forever)
    return loop


class Relay:
    """Its methods are for any thread but its own."""

    def __init__(self) -> None:
        self.secret = secrets.token_hex(16)
        self._listener: socket.socket | None = None
        self._carried: set[asyncio.Task[None]] = set()

    def listen(self, ip: str, port: int, loopback: str) -> None:
        """At `ip`, for the service that has the same port at `loopback`."""
        family = socket.AF_INET6 if ":" in ip else socket.AF_INET
        listener = socket.create_server((ip, port), family=family, backlog=socket.SOMAXCONN)
        listener.setblocking(False)

        def accept() -> None:
            with contextlib.suppress(OSError):  # The caller has gone.
                carrying = self._carry(Connection(listener.accept()[0]), loopback, port)
                self._carried.add(task := asyncio.ensure_future(carrying))
                task.add_done_callback(self._carried.discard)

        self._listener = listener
        _loop().call_soon_threadsafe(_loop().add_reader, listener, accept)

    def stop_listening(self) -> None:
        """Connections that are open go on."""

        async def stop(listener: socket.socket) -> None:
            _loop().remove_reader(listener)
            listener.close()

        if listener := self._listener:
            self._listener = None
            asyncio.run_coroutine_threadsafe(stop(listener), _loop()).result()

    async def _has_secret(self, door: Connection) -> bool:
        while len(door.buffer) < len(self.secret) and await door.more():
            continue
        return hmac.compare_digest(door.take(len(self.secret)), self.secret.encode())

    async def _carry(self, door: Connection, ip: str, port: int) -> None:
        # The caller does not have the secret, or either side has gone.
        with contextlib.closing(door), contextlib.suppress(OSError, asyncio.TimeoutError):
            if not await asyncio.wait_for(self._has_secret(door), _SECRET_S):
                return
            with contextlib.closing(await Connection.open(ip, port, _CONNECT_S)) as service:
                await door.send(_CONNECTED)
                request = asyncio.ensure_future(copy(door, service))
                request.add_done_callback(lambda _: service.close())
                await copy(service, door)
                if service.was_reset and not door.buffer:
                    request.cancel()
                    return door.close(abruptly=True)
                door.end_sending()  # To close with some of the request unread would be a reset.
                await request

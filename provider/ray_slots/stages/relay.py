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

from ray_slots.system import ports
from ray_slots.system.runtime import REAL

_CONNECTED = b"+"
_CONNECT_S = 5
_SECRET_S = 10  # For a caller to give it.
_CHUNK = 2**18


async def connect(address: str, secret: str) -> socket.socket:
    """The door's side. Without a secret, the service itself listens at that address."""
    ip, _, port = address.rpartition(":")
    ip = ip.strip("[]")
    with contextlib.ExitStack() as on_failure:
        connection = on_failure.enter_context(socket.socket(ports.family(ip)))
        await asyncio.wait_for(_open(connection, (ip, int(port)), secret), _CONNECT_S)
        on_failure.pop_all()
    return connection


async def _open(connection: socket.socket, address: tuple[str, int], secret: str) -> None:
    loop = asyncio.get_running_loop()
    _prepare(connection)
    await loop.sock_connect(connection, address)
    if secret:
        await loop.sock_sendall(connection, secret.encode())
        if await loop.sock_recv(connection, len(_CONNECTED)) != _CONNECTED:
            raise ConnectionRefusedError("its relay cannot connect to it")


def _prepare(connection: socket.socket) -> None:
    connection.setblocking(False)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.SelectorEventLoop()
    REAL.spawn("the relays", loop.run_forever)
    return loop


class Relay:
    """Its methods are for any thread but its own."""

    def __init__(self) -> None:
        self.secret = secrets.token_hex(16)
        self._listener: socket.socket | None = None
        self._carried: set[asyncio.Task[None]] = set()

    def listen(self, ip: str, port: int, loopback: str) -> None:
        """At `ip`, for the service that has the same port at `loopback`."""
        family = ports.family(ip)
        listener = socket.create_server((ip, port), family=family, backlog=socket.SOMAXCONN)
        listener.setblocking(False)

        def accept() -> None:
            with contextlib.suppress(OSError):  # The caller has gone.
                door, _ = listener.accept()
                task = asyncio.ensure_future(self._carry(door, ports.join_address(loopback, port)))
                self._carried.add(task)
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

    async def _has_secret(self, door: socket.socket) -> bool:
        given = b""
        while missing := len(self.secret) - len(given):
            if not (data := await asyncio.get_running_loop().sock_recv(door, missing)):
                return False
            given += data
        return hmac.compare_digest(given, self.secret.encode())

    async def _carry(self, door: socket.socket, address: str) -> None:
        # The caller does not have the secret, or either side has gone.
        with door, contextlib.suppress(OSError, asyncio.TimeoutError):
            _prepare(door)
            if await asyncio.wait_for(self._has_secret(door), _SECRET_S):
                with await connect(address, secret="") as service:
                    await asyncio.get_running_loop().sock_sendall(door, _CONNECTED)
                    await _copy_both_ways(door, service)


async def _copy_both_ways(door: socket.socket, service: socket.socket) -> None:
    """Until the door closes. A reset from the service is passed on as one."""

    async def copy_reply() -> None:
        try:
            await _copy(service, door)
            door.shutdown(socket.SHUT_WR)  # To close with some of the request unread is a reset.
        except OSError:
            ports.reset_on_close(door)
            request.cancel()

    request = asyncio.ensure_future(_copy(door, service))
    reply = asyncio.ensure_future(copy_reply())
    await asyncio.wait([request])
    reply.cancel()
    await asyncio.gather(request, reply, return_exceptions=True)


async def _copy(source: socket.socket, target: socket.socket) -> None:
    """Until the source ends. If the target has gone, the rest is read and dropped.

    asyncio's streams would close at that, and lose an answer that came before the upload's end.
    """
    loop = asyncio.get_running_loop()
    while data := await loop.sock_recv(source, _CHUNK):
        with contextlib.suppress(OSError):  # The other direction finds out.
            await loop.sock_sendall(target, data)
        await asyncio.sleep(0)  # Neither call has to wait, and other connections want their turn.

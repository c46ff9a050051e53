"""A socket in the event loop. asyncio's streams cost more, and lose what came before a reset."""

from __future__ import annotations

import asyncio
import contextlib
import errno
import os
import socket
import struct
from collections.abc import Callable

_CHUNK = 2**16
_NONBLOCKING = int(socket.SOCK_STREAM) | int(socket.SOCK_NONBLOCK)
_FULL = 2**18  # With this much unread, the sender is held back.


class Connection:
    def __init__(self, sock: socket.socket) -> None:
        self.buffer = bytearray()
        self.has_ended = self.was_reset = False
        self.on_end: Callable[[], object] | None = None
        self._socket, self._number = sock, sock.fileno()
        self._loop = asyncio.get_running_loop()
        self._waiter: asyncio.Future[None] | None = None
        self._is_reading, self._is_waiting_to_send = True, False
        if sock.getblocking():
            sock.setblocking(False)
        sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._loop.add_reader(self._number, self._read)

    @classmethod
    async def open(cls, ip: str, port: int, timeout_s: float) -> Connection:
        sock = socket.socket(socket.AF_INET6 if ":" in ip else socket.AF_INET, _NONBLOCKING)
        try:
            code = sock.connect_ex((ip, port))
            # On loopback it is made by now, which a second try shows.
            if (
                code == errno.EINPROGRESS
                and (code := sock.connect_ex((ip, port))) == errno.EALREADY
            ):
                await asyncio.wait_for(_writable(sock), timeout_s)
                code = sock.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR)
            if code not in (0, errno.EISCONN):
                raise OSError(code, os.strerror(code))
            return cls(sock)
        except BaseException:
            sock.close()
            raise

    def _read(self) -> None:
        try:
            data = self._socket.recv(_CHUNK)
        except BlockingIOError:
            return
        except OSError:
            data, self.was_reset = b"", True
        self.buffer += data
        self.has_ended = not data
        if self.has_ended or len(self.buffer) >= _FULL:
            self._pause()
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        if self.has_ended and self.on_end:
            self.on_end()

    def _pause(self) -> None:
        if self._is_reading:
            self._is_reading = False
            self._loop.remove_reader(self._number)

    async def more(self) -> bool:
        """Wait for more in the buffer. False at the end."""
        size = len(self.buffer)
        if not self.has_ended:
            if not self._is_reading:
                self._is_reading = True
                self._loop.add_reader(self._number, self._read)
            self._waiter = self._loop.create_future()
            await self._waiter
        return len(self.buffer) > size

    def take(self, size: int) -> bytes:
        data = bytes(self.buffer[:size])
        del self.buffer[:size]
        if not (self._is_reading or self.has_ended or self.buffer):  # Or its end would go unseen.
            self._is_reading = True
            self._loop.add_reader(self._number, self._read)
        return data

    async def read(self, most: int = _FULL) -> bytes:
        """Empty at the end."""
        return self.take(most) if self.buffer or await self.more() else b""

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[self._socket.send(rest) :]
            except BlockingIOError:
                self._is_waiting_to_send = True
                await _writable(self._socket)
                self._is_waiting_to_send = False
            except ConnectionResetError:  # Only the first call hears of it.
                self.was_reset = True
                raise

    def close_after_peer(self, patience_s: float) -> None:
        """Whoever closes first has to keep the port for a minute, and we would run out."""
        self._read()
        if self.has_ended:
            return self.close()
        timer = self._loop.call_later(patience_s, self.close)

        def close() -> None:
            timer.cancel()
            self.close()

        self.on_end = close

    def end_sending(self) -> None:
        with contextlib.suppress(OSError):  # The other end has gone.
            self._socket.shutdown(socket.SHUT_WR)

    def close(self, abruptly: bool = False) -> None:
        """`abruptly` sends a reset, so that the other end does not take a part for the whole."""
        self.has_ended, self.on_end = True, None
        self._pause()
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)
        if self._socket.fileno() >= 0:
            if self._is_waiting_to_send:
                self._loop.remove_writer(self._number)
            if abruptly:
                self._socket.setsockopt(
                    socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0)
                )
            self._socket.close()


async def _writable(sock: socket.socket) -> None:
    loop, number = asyncio.get_running_loop(), sock.fileno()
    ready = asyncio.Event()
    loop.add_writer(number, ready.set)
    try:
        await ready.wait()
    finally:
        if sock.fileno() >= 0:  # Otherwise the number may be another's by now.
            loop.remove_writer(number)


async def copy(source: Connection, target: Connection) -> None:
    """Until the source ends. If the target has gone, the rest is read and dropped."""
    with contextlib.suppress(OSError):  # It may have answered first, so that is not the end.
        while data := await source.read():
            await target.send(data)
    while await source.read():
        continue

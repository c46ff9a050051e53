"""Byte streams carried over the link: a command's input and output, or a forwarded connection.

The caller pulls, so a slow reader slows the command down instead of filling anyone's memory.
"""

from __future__ import annotations

import contextlib
import fcntl
import itertools
import os
import select
import socket
import struct
import termios
from collections.abc import Sequence
from dataclasses import dataclass

from ray_slots.host.agent.service import Host
from ray_slots.protocol import control
from ray_slots.protocol.calls import Output
from ray_slots.protocol.codec import decode
from ray_slots.system.errors import HostError

_CHUNK = 256 * 1024
_WAIT_MS = 2000


@dataclass
class _Stream:
    input: int | None
    outputs: dict[int, str]
    supervisor: socket.socket | None = None
    code: int | None = None
    reads_after_exit: int = 64


class Streams:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._streams: dict[int, _Stream] = {}
        self._numbers = itertools.count(1)

    def _add(self, stream: _Stream) -> int:
        for descriptor in (stream.input, *stream.outputs):
            if descriptor is not None:
                os.set_blocking(descriptor, False)
        number = next(self._numbers)
        self._streams[number] = stream
        return number

    def run(
        self,
        slot: str,
        node_id: str,
        text: str,
        setup: bool,
        size: list[int] | None,
        on_host: bool = False,
    ) -> int:
        scope = self._host.reachable_scope(slot, node_id)
        try:
            supervisor = control.connect(scope, 10)
        except OSError:
            raise HostError("the node has ended; `ray-slots events` shows why") from None
        terminal = ""
        if size:
            terminal, (master, slave) = _open_terminal(scope, on_host)
            stream, theirs = _Stream(os.dup(master), {master: "out"}, supervisor), [slave]
        else:
            pipes = [os.pipe() for _ in range(3)]
            stream = _Stream(pipes[0][1], {pipes[1][0]: "out", pipes[2][0]: "err"}, supervisor)
            theirs = [pipes[0][0], pipes[1][1], pipes[2][1]]
            for descriptor in theirs:
                os.fchmod(descriptor, 0o666)  # So that an image's user can open /dev/stdout.
        number = self._add(stream)
        if size:
            self.resize(number, size)
        try:
            kind = control.RunOutside if on_host else control.Run
            control.post(supervisor, kind(text, setup, terminal), theirs)
        finally:
            for descriptor in theirs:
                os.close(descriptor)
        return number

    def connect(self, port: int) -> int:
        try:
            descriptor = socket.create_connection(("localhost", port), 10).detach()
        except OSError as error:
            raise HostError(f"nothing accepts on port {port} of the host: {error}") from None
        return self._add(_Stream(os.dup(descriptor), {descriptor: "out"}))

    def read(self, number: int) -> Output:
        """Wait briefly for output."""
        stream = self._streams[number]
        poller = select.poll()
        for descriptor in stream.outputs:
            poller.register(descriptor, select.POLLIN)
        if stream.supervisor and stream.code is None:
            poller.register(stream.supervisor, select.POLLIN)
        exited = stream.code is not None
        read: dict[str, bytes] = {}
        for descriptor, _ in poller.poll(0 if exited else _WAIT_MS):
            if descriptor not in stream.outputs:
                stream.code = self._exit_code(stream)
            elif data := _read(descriptor):
                read[stream.outputs[descriptor]] = data
            else:
                del stream.outputs[descriptor]
                os.close(descriptor)
        # A background child may keep the pipes open, and even keep writing, long after the exit.
        stream.reads_after_exit -= exited
        is_drained = exited and not (read and stream.reads_after_exit)
        is_over = is_drained or not (stream.outputs or stream.supervisor)
        return Output(read, (stream.code or 0) if is_over else None)

    def _exit_code(self, stream: _Stream) -> int:
        assert stream.supervisor
        try:
            return decode(control.Exit, control.receive(stream.supervisor)[0]).code
        except OSError:
            return 255  # The node ended under the command.

    def write(self, number: int, data: bytes) -> int:
        """How much was taken. Empty data ends the input."""
        stream = self._streams.get(number)
        if stream is None or stream.input is None:
            return -1
        if not data:
            descriptor, stream.input = stream.input, None
            if not stream.supervisor:
                # It has closed already.
                with socket.socket(fileno=descriptor) as peer, contextlib.suppress(OSError):
                    peer.shutdown(socket.SHUT_WR)
            else:
                os.close(descriptor)
            return -1
        poller = select.poll()
        poller.register(stream.input, select.POLLOUT)
        try:
            return os.write(stream.input, data) if poller.poll(_WAIT_MS) else 0
        except BlockingIOError:
            return 0
        except OSError:
            return -1

    def resize(self, number: int, size: list[int]) -> None:
        if (stream := self._streams.get(number)) and stream.input is not None:
            fcntl.ioctl(stream.input, termios.TIOCSWINSZ, struct.pack("4H", *size, 0, 0))

    def close(self, number: int) -> None:
        if stream := self._streams.pop(number, None):
            for descriptor in (stream.input, *stream.outputs):
                if descriptor is not None:
                    os.close(descriptor)
            if stream.supervisor:
                stream.supervisor.close()


def _open_terminal(scope: str, on_host: bool) -> tuple[str, Sequence[int]]:
    """Its name and its two ends. A container cannot use one of the host's."""
    if not on_host and control.ask(scope, control.Describe(), 10).node.image:
        terminal, ends = control.exchange(scope, control.OpenTerminal(), 30)
        return terminal.name, ends
    master, slave = os.openpty()
    return os.ttyname(slave), (master, slave)


def _read(descriptor: int) -> bytes:
    try:
        return os.read(descriptor, _CHUNK)
    except OSError:  # How a terminal says that its other end has closed.
        return b""

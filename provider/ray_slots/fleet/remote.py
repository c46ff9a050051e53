"""A command or a forwarded port on a host, joined to this process's own streams."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import sys
import termios
import threading
import tty
from collections.abc import Callable, Iterator
from typing import Any

from ray_slots.errors import SlotsError
from ray_slots.fleet.connection import Connection
from ray_slots.model.nodes import NodeView
from ray_slots.protocol import calls, node_shell
from ray_slots.system.bash import exports
from ray_slots.system.procs import readable
from ray_slots.system.programs import Program
from ray_slots.system.runtime import REAL
from ray_slots.transport.link import Link

Sink = Callable[[bytes], object]


def _write(stream: Any) -> Sink:
    def write(data: bytes) -> None:
        stream.flush()
        if hasattr(stream, "buffer"):
            stream.buffer.write(data)
        else:
            stream.write(data.decode(errors="replace"))
        stream.flush()

    return write


def _pump_in(link: Link, number: int, descriptor: int | None, done: threading.Event) -> None:
    with contextlib.suppress(SlotsError, OSError):  # The reading side reports a broken link.
        while descriptor is not None and not done.is_set():
            if not readable(descriptor, 0.2):
                continue
            data = os.read(descriptor, 2**16)
            if not data:
                break
            while data:
                taken = link.call(calls.Write(number, data))
                if taken < 0:
                    return
                data = data[taken:]
        if not done.is_set():
            link.call(calls.Write(number, b""))


def _join(
    link: Link, number: int, source: int | None, sinks: dict[str, Sink], terminal: bool = False
) -> int:
    done = threading.Event()
    feeder = REAL.spawn("sending input", _pump_in, link, number, source, done)
    size = _size() if terminal else None
    try:
        while True:
            reply = link.call(calls.Read(number))
            for name, data in reply.data.items():
                sinks[name](data)
            if reply.code is not None:
                return reply.code
            if terminal and size != (now := _size()):
                size = now
                link.call(calls.Resize(number, size))
    finally:
        done.set()
        with contextlib.suppress(SlotsError):  # The stream ends with the link.
            link.call(calls.Close(number))
        feeder.join(1)


def _size() -> list[int]:
    columns, lines = os.get_terminal_size(1)
    return [lines, columns]


@contextlib.contextmanager
def _raw_terminal() -> Iterator[None]:
    before = termios.tcgetattr(0)
    tty.setraw(0, termios.TCSADRAIN)
    try:
        yield
    finally:
        termios.tcsetattr(0, termios.TCSADRAIN, before)


def run(
    link: Link,
    view: NodeView,
    text: str,
    *,
    setup: bool = False,
    on_host: bool = False,
    interactive: bool = False,
    output: Sink | None = None,
) -> int:
    """Run a command as part of a node. It is never repeated: it may not be safe to."""
    terminal = interactive and not output and os.isatty(0) and os.isatty(1)
    if terminal:
        text = exports({"TERM": os.environ.get("TERM", "xterm")}) + text
    size = _size() if terminal else None
    number = link.call(calls.RunCommand(view.slot, view.node.id, text, setup, size, on_host))
    sinks = {"out": output or _write(sys.stdout), "err": _write(sys.stderr)}
    # Reading a terminal from the background would stop this process.
    source = 0 if terminal or (interactive and not os.isatty(0)) else None
    with _raw_terminal() if terminal else contextlib.nullcontext():
        return _join(link, number, source, sinks, terminal)


@contextlib.contextmanager
def forwarded(connection: Connection, ports: list[tuple[int, int]]) -> Iterator[None]:
    """Listen on this machine's loopback, and carry each connection over the host's link."""

    def carry(client: socket.socket, remote: int) -> None:
        with client, contextlib.suppress(OSError):  # The client has hung up.
            try:
                link = connection.link()
                number = link.call(calls.Connect(remote))
                _join(link, number, client.fileno(), {"out": client.sendall})
            except SlotsError as error:
                print(f"A connection to port {remote} failed: {error}", file=sys.stderr)

    def accept(listener: socket.socket, remote: int) -> None:
        with contextlib.suppress(OSError):  # The listener has been shut down.
            while True:
                client = listener.accept()[0]
                REAL.spawn("forwarding a connection", carry, client, remote)

    with contextlib.ExitStack() as stack:
        for local, remote in ports:
            try:
                listener = stack.enter_context(socket.create_server(("127.0.0.1", local)))
            except OSError as error:
                if connection.host.login is None and local == remote:
                    continue  # The host is this machine, so the service is already there.
                raise SlotsError(
                    f"cannot listen on port {local}: {error}; choose another"
                ) from None
            stack.callback(listener.shutdown, socket.SHUT_RDWR)
            REAL.spawn("forwarding a port", accept, listener, remote)
        yield


def ask_stages(link: Link, head: NodeView, *words: str) -> Any:
    """The answer of `stages/command.py`."""
    printed = bytearray()
    text = node_shell.in_rays_python(Program.STAGE_COMMAND, *words)
    if code := run(link, head, text, output=printed.extend):
        raise SlotsError(f"`{words[0]}` exited with {code} on the head; see the output above")
    reply = json.loads(next(x for x in reversed(printed.splitlines()) if x.startswith(b'{"')))
    if "error" in reply:
        raise SlotsError(reply["error"])
    return reply["value"]

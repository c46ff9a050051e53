"""Requests to a node's supervisor, over a socket that only the same user may talk to.

A node outlives the release that started it, and a later one has to be able to end it. So the
framing, `Describe`, `Stop` and `StopRay` never change.
"""

from __future__ import annotations

import contextlib
import io
import os
import socket
import struct
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from ray_slots.model.containers import ContainerOrder
from ray_slots.model.nodes import Node, Recipe, token_of
from ray_slots.protocol import wire
from ray_slots.protocol.codec import decode, encode
from ray_slots.protocol.messages import Handlers, Request, name_of, read_reply
from ray_slots.system import envvars, locks, log, store
from ray_slots.system.errors import HostError, describe
from ray_slots.system.runtime import REAL

_MOST_DESCRIPTORS = 200
R = TypeVar("R")


@dataclass(frozen=True)
class Done:
    pass


@dataclass(frozen=True)
class Description:
    node: Node
    warm: bool
    ending: bool
    drain_s: float | None
    cause: str = ""  # Of its ending.


@dataclass(frozen=True)
class TempPath:
    path: str


@dataclass(frozen=True)
class Exit:
    code: int


@dataclass(frozen=True)
class Utilisation:
    percent: float | None


@dataclass(frozen=True)
class Describe(Request[Description]):
    pass


@dataclass(frozen=True)
class SaveTags(Request[Done]):
    """Keep the node's tags, from which a damaged record is rebuilt."""

    tags: dict[str, str]


@dataclass(frozen=True)
class SaveGivingWay(Request[Done]):
    """For the same reason. Without it, nobody would see to the node's placeholders."""

    keeps: int
    gives_way: bool


@dataclass(frozen=True)
class Stop(Request[Done]):
    cause: str


@dataclass(frozen=True)
class Release(Request[Done]):
    """Make a warm node a real one. The GPU locks come with the request."""

    node: Node


@dataclass(frozen=True)
class Retype(Request[Done]):
    """Have a warm node, at its gate, take another type. `Release` follows."""

    node: Node
    recipe: Recipe


@dataclass(frozen=True)
class Drain(Request[Done]):
    deadline_s: float
    reason: str


@dataclass(frozen=True)
class LowerBarrier(Request[Done]):
    pass


@dataclass(frozen=True)
class HandOn(Request[Done]):
    lock_names: dict[str, str]  # By GPU.


@dataclass(frozen=True)
class StopRay(Request[Done]):
    force: bool


@dataclass(frozen=True)
class Run(Request[Exit]):
    """The command's three streams come with the request."""

    text: str
    setup: bool
    terminal: str


# These go only to a node that runs in a container.


@dataclass(frozen=True)
class Entered:
    is_new: bool  # Whether the head has yet to be set up in that container.


@dataclass(frozen=True)
class Terminal:
    name: str


@dataclass(frozen=True)
class Enter(Request[Entered]):
    """Put the head in this container, with its files.

    What it has in another is ended. Unless it `may_move`, it stays and only gets the files.
    """

    order: ContainerOrder
    may_move: bool


@dataclass(frozen=True)
class RunOutside(Request[Exit]):
    """`Run`, but on the host."""

    text: str
    setup: bool
    terminal: str


@dataclass(frozen=True)
class OpenTerminal(Request[Terminal]):
    """One of the container's own. Its two ends come with the reply, the outer one first."""


# These come only from the node's own processes.


@dataclass(frozen=True)
class Gate(Request[Done]):
    """Wait until the node may use its GPUs. Their locks come with the reply."""


@dataclass(frozen=True)
class Started(Request[Done]):
    role: str
    pid: int
    command: list[str]
    env: dict[str, str] | None = None


@dataclass(frozen=True)
class TempFolder(Request[TempPath]):
    place: str


@dataclass(frozen=True)
class AutoscalerFailed(Request[Done]):
    error_text: str


@dataclass(frozen=True)
class ReadUtilisation(Request[Utilisation]):
    pass


@dataclass(frozen=True)
class NodesMemory:
    """In bytes. That of the GPUs is 0 where they cannot be read."""

    host_used: int
    host_total: int
    gpus_used: int = 0
    gpus_total: int = 0


@dataclass(frozen=True)
class ReadMemory(Request[NodesMemory]):
    pass


@dataclass(frozen=True)
class GpuMemory:
    is_back: bool


@dataclass(frozen=True)
class AwaitMemory(Request[GpuMemory]):
    """That of the GPUs, after a service has ended."""


@dataclass(frozen=True)
class StartLink(Request[Exit]):
    """For a head in a container, which reaches every host from outside it. As with `Run`, the
    streams come with the request. An empty first word stands for the host's Python."""

    command: list[str]
    env: dict[str, str]


def scope_of(slot_scope: str, node_id: str) -> str:
    """Names one node's socket and marks its processes."""
    return f"{slot_scope}/{token_of(node_id)}"


def listen(scope: str) -> socket.socket | None:
    listener = locks.take(f"node/{scope}")
    if listener:
        listener.listen(128)
    return listener


def listen_at(path: str) -> socket.socket:
    """For callers on the other side of a container's wall. The folders above keep others out."""
    store.remove(path)
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(path)
    os.chmod(path, 0o666)
    listener.listen(128)
    return listener


def peer(connection: socket.socket) -> tuple[int, int]:
    """The PID and the user at the other end."""
    credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
    pid, user, _ = struct.unpack("iII", credentials)
    return pid, user


def trusted(connection: socket.socket) -> bool:
    return peer(connection)[1] == os.getuid()


def send(connection: socket.socket, message: object, fds: Sequence[int] = ()) -> None:
    body = wire.pack(message)
    socket.send_fds(connection, [struct.pack("!I", len(body))], fds)
    connection.sendall(body)


def receive(connection: socket.socket) -> tuple[Any, list[int]]:
    header, fds, _, _ = socket.recv_fds(connection, 4, _MOST_DESCRIPTORS)
    for descriptor in fds:
        os.set_inheritable(descriptor, False)
    size = struct.unpack("!I", header)[0] if len(header) == 4 else -1
    body = io.BytesIO()
    while body.tell() < size and (chunk := connection.recv(min(size - body.tell(), 2**18))):
        body.write(chunk)
    if body.tell() != size:
        raise ConnectionResetError("the supervisor's socket closed")
    body.seek(0)
    message = wire.unpack(body.readline(), body.read)
    if isinstance(message, dict) and message.keys() == {"error"}:
        raise HostError(message["error"])
    return message, fds


def connect(scope: str, timeout_s: float | None) -> socket.socket:
    """To a node's supervisor, or to the socket that `scope` is the path of."""
    is_own = scope == os.environ.get(envvars.SCOPE)
    path = scope if scope.startswith("/") else is_own and os.environ.get(envvars.SUPERVISOR_SOCKET)
    connection = socket.socket(socket.AF_UNIX)
    try:
        connection.settimeout(timeout_s)
        connection.connect(path or locks.address(f"node/{scope}"))
        if not (path or trusted(connection)):
            raise PermissionError("another user is posing as the supervisor")
    except OSError:
        connection.close()
        raise
    return connection


def post(connection: socket.socket, request: Request[Any], fds: Sequence[int] = ()) -> None:
    send(connection, {"op": name_of(type(request)), **encode(request)}, fds)


def exchange(
    scope: str, request: Request[R], timeout_s: float | None = 2, fds: Sequence[int] = ()
) -> tuple[R, list[int]]:
    """The reply, and the descriptors that came with it."""
    with connect(scope, timeout_s) as connection:
        post(connection, request, fds)
        reply, received = receive(connection)
        return read_reply(request, reply), received


def ask(scope: str, request: Request[R], timeout_s: float | None = 2, fds: Sequence[int] = ()) -> R:
    return exchange(scope, request, timeout_s, fds)[0]


class Call:
    """One request, as the side that answers has it."""

    def __init__(self, connection: socket.socket) -> None:
        self.connection = connection
        self.reply_fds: Sequence[int] = ()
        self._closing = contextlib.ExitStack()
        self._message, self.fds = receive(connection)

    def read_if(self, kind: type[R]) -> R | None:
        return decode(kind, self._message) if self._message["op"] == name_of(kind) else None

    def attach_fds(self, fds: Sequence[int]) -> None:
        """Send these with the reply, and keep no copy."""
        self.reply_fds = fds
        for descriptor in fds:
            self._closing.callback(os.close, descriptor)

    def answer(self, handlers: Handlers) -> None:
        with self._closing:
            try:
                reply = encode(handlers.answer(handlers.read(self._message["op"], self._message)))
            except (HostError, OSError) as error:
                return send(self.connection, {"error": describe(error)})
            send(self.connection, reply, self.reply_fds)


def serve(listener: socket.socket, answer: Callable[[Call], None]) -> None:
    """For ever, each request in a thread of its own."""

    def take(connection: socket.socket) -> None:
        with connection, contextlib.suppress(ConnectionError):  # The caller has gone.
            if isinstance(listener.getsockname(), str) or trusted(connection):
                answer(Call(connection))

    while True:
        try:
            REAL.spawn("serving a request", take, listener.accept()[0])
        except (OSError, RuntimeError):  # Out of descriptors or threads, for now.
            log.crash("taking a request")
            time.sleep(1)

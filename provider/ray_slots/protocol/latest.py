"""A line between two processes of the head, on which only the latest message counts."""

from __future__ import annotations

import contextlib
import json
import socket
import threading
from collections.abc import Callable
from typing import Generic, TypeVar

from ray_slots.protocol import control
from ray_slots.protocol.codec import decode, encode
from ray_slots.system import locks
from ray_slots.system.runtime import REAL

Sent = TypeVar("Sent")
Heard = TypeVar("Heard")
_REDIAL_S = 0.2


def dial(name: str) -> socket.socket | None:
    line = socket.socket(socket.AF_UNIX)
    if not line.connect_ex(locks.address(name)) and control.trusted(line):
        return line
    line.close()
    return None


class Latest(Generic[Sent, Heard]):
    """One end. It outlasts its connections, and each new one gets the latest message."""

    def __init__(self, kind: type[Heard], on_message: Callable[[Heard | None], None]) -> None:
        """The message is None when the other end has gone."""
        self.message: Sent | None = None
        self.changed = threading.Condition()
        self._kind = kind
        self._on_message = on_message

    def send(self, message: Sent) -> None:
        """It never waits."""
        with self.changed:
            if self.message != message:
                self.message = message
                self.changed.notify_all()

    def call(self, name: str) -> None:
        """Stay connected to that socket, for ever."""
        while True:
            with contextlib.suppress(ConnectionError):  # The other end is started again.
                if line := dial(name):
                    self.talk(line)
            REAL.sleep(_REDIAL_S)

    def talk(self, line: socket.socket) -> None:
        """Until the other end has gone."""
        is_over = threading.Event()
        REAL.spawn("sending the latest", self._tell, line, is_over)
        try:
            with line, line.makefile("rb") as lines:
                for text in lines:
                    self._on_message(decode(self._kind, json.loads(text)))
        finally:
            is_over.set()
            self._on_message(None)

    def _tell(self, line: socket.socket, is_over: threading.Event) -> None:
        sent = None
        with contextlib.suppress(OSError):  # Its reader sees that too.
            while not is_over.is_set():
                with self.changed:
                    self.changed.wait_for(lambda last=sent: self.message != last, 1)  # type: ignore[misc]
                    message = self.message
                if message != sent:
                    line.sendall(json.dumps(encode(message)).encode() + b"\n")
                    sent = message

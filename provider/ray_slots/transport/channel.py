"""A byte channel to a host program, and the kind that needs no SSH."""

from __future__ import annotations

import contextlib
import functools
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable
from typing import Protocol

from ray_slots.model.spec import HostSettings
from ray_slots.protocol import control, node_shell
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.system import envvars
from ray_slots.transport import bundle


class Channel(Protocol):
    key_file: str  # The key that the host accepted, if it is known and is a file.

    def send(self, data: bytes) -> None: ...

    def receive(self, most: int) -> bytes:
        """Empty at the end. Raises TimeoutError after a long silence."""

    def last_words(self) -> str:
        """What the other end has written to its standard error."""

    def close(self) -> None: ...


SILENCE_S = 10.0  # The host program speaks every two seconds.


def contained_head(from_head: bool) -> NodeSpec | None:
    """The head that this process belongs to, if that is in a container."""
    return node_shell.own_spec() if from_head and envvars.SUPERVISOR_SOCKET in os.environ else None


class ProcessChannel:
    """To the standard streams of a child process. That of a `contained` head runs on its host,
    and `env` then only adds to what the head's supervisor has."""

    def __init__(
        self, command: list[str], env: dict[str, str], contained: NodeSpec | None = None
    ) -> None:
        self.key_file = ""
        self._socket, theirs = socket.socketpair()
        self._socket.settimeout(SILENCE_S)
        try:
            self._errors = tempfile.TemporaryFile()  # noqa: SIM115
        except OSError:
            self._errors = open(os.devnull, "r+b")  # noqa: SIM115
        streams = theirs.fileno(), theirs.fileno(), self._errors.fileno()
        with theirs:
            if contained:
                supervisor = control.connect(contained.scope, SILENCE_S)
                control.post(supervisor, control.StartLink(command, env), streams)
                self._end: Callable[[], None] = supervisor.close
            else:
                process = subprocess.Popen(
                    command,
                    stdin=streams[0],
                    stdout=streams[1],
                    stderr=streams[2],
                    env=env,
                    start_new_session=True,  # Ctrl-C is for the caller, which may have to undo.
                )
                self._end = functools.partial(_end_child, process)

    def send(self, data: bytes) -> None:
        self._socket.sendall(data)

    def receive(self, most: int) -> bytes:
        return self._socket.recv(most)

    def last_words(self) -> str:
        with contextlib.suppress(OSError, ValueError):  # It has been closed.
            self._errors.seek(0)
            return self._errors.read().decode(errors="replace")
        return ""

    def close(self) -> None:
        with contextlib.suppress(OSError):  # It has closed already.
            self._socket.shutdown(socket.SHUT_RDWR)
        self._end()
        self._socket.close()
        self._errors.close()


def _end_child(process: subprocess.Popen[bytes]) -> None:
    try:
        process.wait(1)
    except subprocess.TimeoutExpired:
        with contextlib.suppress(ProcessLookupError):  # It has just ended.
            os.killpg(process.pid, signal.SIGKILL)  # Not yet reaped, so still ours.
        process.wait(5)


class DirectChannel(ProcessChannel):
    def __init__(self, settings: HostSettings, from_head: bool) -> None:
        python, env = sys.executable, {}
        if contained := contained_head(from_head):
            python = ""
        elif from_head:
            # Workers beside the head get the environment that the head itself was given,
            # not the autoscaler's, which says that it is the head.
            path = os.path.join(os.environ[envvars.NODE_DIR], "environ")
            with open(path, "rb") as file:
                env = dict(
                    os.fsdecode(pair).partition("=")[::2] for pair in file.read().split(b"\0")
                )
        else:
            env = {**os.environ, envvars.LAUNCHERS_BIN: os.path.dirname(sys.executable)}
            env.pop("SSH_CONNECTION", None)  # That is how the user got here, not how we did.
        command = [python, *bundle.arguments(settings)]
        super().__init__(command, {**env, envvars.BOOT_SOURCE: bundle.boot_source()}, contained)

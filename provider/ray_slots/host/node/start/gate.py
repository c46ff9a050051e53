"""The gate that a node's raylet waits behind, and the small program that waits for a warm one.

Once `ray start` has worked out the raylet's command, it replaces itself with this program, which
needs a fraction of its memory and no CPU until the gate opens.
"""

from __future__ import annotations

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

from ray_slots.model.nodes import Launch
from ray_slots.protocol import control
from ray_slots.protocol.codec import decode
from ray_slots.protocol.node_shell import own_spec
from ray_slots.ray_compat import agents, group_barrier, retyping
from ray_slots.system.programs import Program

_LOOK_S = 0.05
_BARRIER_S = 20  # At most. Meanwhile Ray places no other group if it has chosen this node for one.


class GateSpec(NamedTuple):
    scope: str
    raylet_socket: str
    launch: dict[str, Any]  # What the raylet's command was worked out for.
    # For `Popen`:
    raylet: dict[str, Any]
    log_monitor: dict[str, Any]


def await_locks(scope: str) -> list[int]:
    with control.connect(scope, None) as connection:
        control.post(connection, control.Gate())
        return control.receive(connection)[1]


def as_launched(was: Launch, raylet: dict[str, Any]) -> dict[str, Any]:
    """`Popen`'s arguments for the raylet, once the gate is open: the node's type may be new."""
    now = own_spec().launch
    if now.type == was.type:
        return raylet
    env = {**(raylet.get("env") or os.environ), **retyping.environment(now)}
    return {**raylet, "args": retyping.raylet(raylet["args"], was, now), "env": env}


def report(
    scope: str, role: str, pid: int, command: list[str], env: dict[str, str] | None = None
) -> None:
    control.ask(scope, control.Started(role, pid, command, env), None)


def start_raylet(
    scope: str, popen: Callable[..., subprocess.Popen[bytes]], options: dict[str, Any]
) -> subprocess.Popen[bytes]:
    """Once the gate is open."""

    def is_behind_barrier() -> bool:
        return control.ask(scope, control.Describe(), None).node.is_behind_barrier

    command = options.pop("args")
    with contextlib.ExitStack() as stack:
        if has_barrier := is_behind_barrier():
            stack.enter_context(group_barrier.raised(command))
            stack.callback(control.ask, scope, control.LowerBarrier(), None)
        process = popen(command, **options)
        report(scope, "raylet", process.pid, command, options.get("env"))
        agents.announce_port_if_late(command)
        deadline = time.monotonic() + _BARRIER_S
        while has_barrier and is_behind_barrier() and time.monotonic() < deadline:
            time.sleep(_LOOK_S)
    return process


def deferred(command: list[str], options: dict[str, Any]) -> dict[str, Any] | None:
    """`Popen`'s arguments in a form that outlives `exec`. None if they hold an open file."""
    kept = {name: options.get(name) for name in ("env", "cwd", "stdin", "stdout", "stderr")}
    plain = all(kept[name] in (None, subprocess.DEVNULL) for name in ("stdin", "stdout", "stderr"))
    return {"args": command, **kept} if plain else None


def take_over(spec: GateSpec) -> NoReturn:
    with tempfile.TemporaryFile("w+") as file:  # They hold secrets, so the file has no name.
        json.dump(spec._asdict(), file)
        file.seek(0)
        os.set_inheritable(file.fileno(), True)
        sys.stdout.flush()
        sys.stderr.flush()
        os.execv(sys.executable, [*Program.GATE.command, str(file.fileno())])


def _serves(address: str) -> bool:
    """A raylet hangs up on a caller that says nothing, but only once it is up and serving."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as caller:  # Not yet.
        caller.connect(address)
        caller.shutdown(socket.SHUT_WR)
        caller.recv(1)
        return True
    return False


def main() -> None:
    with open(int(sys.argv[1])) as file:
        spec = GateSpec(**json.load(file))
    signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})  # As Ray starts its processes.
    was, locks = decode(Launch, spec.launch), await_locks(spec.scope)
    raylet = {**as_launched(was, spec.raylet), "pass_fds": locks}
    process = start_raylet(spec.scope, subprocess.Popen, raylet)
    while not _serves(spec.raylet_socket):
        if process.poll() is not None:
            sys.exit(f"the raylet exited with {process.returncode} as it started")
        time.sleep(_LOOK_S)
    # Not before, or work would wait for the CPUs. It reads each log from its start.
    monitor = subprocess.Popen(**spec.log_monitor)
    report(spec.scope, "log_monitor", monitor.pid, spec.log_monitor["args"])
    os._exit(0)

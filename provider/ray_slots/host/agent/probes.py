"""The answers to `protocol.questions`."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import socket
import subprocess
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ray_slots.host.agent import logind
from ray_slots.host.container import trial
from ray_slots.host.node import folder, port_block
from ray_slots.model.containers import Container
from ray_slots.model.hardware import VISIBLE_GPUS
from ray_slots.model.spec import HostSettings
from ray_slots.protocol.codec import decode
from ray_slots.protocol.contained import Probe, ShellOutput
from ray_slots.protocol.questions import Inside, Installed, Python, Reached
from ray_slots.system import bash, envvars, locks, ports, programs, store
from ray_slots.system.errors import HostError, describe
from ray_slots.system.programs import Program
from ray_slots.system.users import user_name

_MARK = "ray-slots-probe:"
_SHELL_S = 30
_CUDA_VARIABLES = ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")
# The Python that matters is the one that `ray` runs with. Beside it, as in any environment.
_RUN_PYTHON = """
ray=$(type -P "$0"); python=$(command -v python || command -v python3)
for each in "${ray%/*}/python" "${ray%/*}/python3"; do
  [ -n "$ray" ] && [ -x "$each" ] && python=$each && break
done
export PYTHONPATH="${PYTHONPATH:+$PYTHONPATH:}$1"; shift
cd /; exec "$python" "$@"
"""
_VERSIONS = """
import importlib.metadata, json, sys
def version(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
packages, obstacles = {name: version(name) for name in sys.argv[2:]}, {}
if packages["ray"] and sys.version_info >= (3, 9):
    from ray_slots.ray_compat import adaptations
    obstacles = adaptations.obstacles()
found = dict(python=sys.version.split()[0], executable=sys.executable)
print(sys.argv[1] + json.dumps(dict(found, packages=packages, obstacles=obstacles)))
"""


def _ask_shell(
    settings: HostSettings,
    text: str,
    timeout_s: float,
    given: str = "",
    python: Python | None = None,
) -> str:
    """Run a command where a node's would run, and return what it prints after the mark."""
    container = python and python.container
    script = "ray() { :; }; export -f ray\n"  # A file that is sourced may start or stop Ray.
    script += folder.activation(settings, settings.env, in_container=bool(container))
    script += '[ $? = 0 ] || { echo "activate failed" >&2; exit 1; }\n'
    command, given = bash.script_from_input(f"{script}eval {shlex.quote(text)}", given)
    try:
        if python and container:
            command = ["sh", "-c", f'{envvars.IMAGES_PATH}=$PATH exec "$@"', "sh", *command]
            said = trial.ask(settings, container, python.running, Probe(command, given, timeout_s))
        else:
            said = ShellOutput(*bash.output_of(command, given, timeout_s))
    except subprocess.TimeoutExpired:
        raise HostError(f"the login shell has not answered in {timeout_s:.0f} s") from None
    if _MARK not in said.out:
        raise HostError(said.err)
    return said.out.partition(_MARK)[2]


def cuda_variables(settings: HostSettings) -> Mapping[str, str]:
    """An administrator sets them in a shell's start-up files, which this program has not read."""
    words = " ".join(f'${{{name}+"{name}=${name}"}}' for name in _CUDA_VARIABLES)
    env = {k: v for k, v in settings.env.items() if k != VISIBLE_GPUS}  # That one is the head's.
    settings = replace(settings, activate="", env=env)
    said = _ask_shell(settings, f"printf '%s\\n' {_MARK} {words}", _SHELL_S)
    return dict(line.partition("=")[::2] for line in said.splitlines())


class Probes:
    def __init__(self, settings: HostSettings) -> None:
        self._settings = settings
        self._listener: socket.socket | None = None

    def _run(self, python: Python, arguments: list[str], given: str = "") -> Any:
        """What that Python reports."""
        settings = replace(self._settings, activate=python.activate or self._settings.activate)
        way, rest = python.way_in, shlex.join([programs.CODE_DIR, *arguments])
        run = f"{way.wrapper}bash --norc -c {shlex.quote(_RUN_PYTHON)} {way.program} {rest}"
        said = _ask_shell(settings, f"{way.steps}\n{run}", python.patience_s, given, python)
        return json.loads(said.splitlines()[0])

    def versions(self, packages: list[str], python: Python) -> Installed:
        return decode(Installed, self._run(python, ["-c", _VERSIONS, _MARK, *packages]))

    def reach(self, request_path: str, python: Python) -> Reached:
        arguments = [*Program.REACH_CHECK.arguments, _MARK]
        return decode(Reached, self._run(python, arguments, store.text(request_path)))

    def try_speedups(self, python: Python) -> dict[str, str]:
        return dict(self._run(python, [*Program.SPEEDUP_TRIAL.arguments, _MARK]))

    def try_image(self, container: Container, reads_gpus: bool) -> Inside | None:
        return trial.survey(self._settings, container, reads_gpus)

    def try_command(self, command: list[str], timeout_s: float) -> str | None:
        try:
            out, errors = bash.output_of(command, f"echo {_MARK}", timeout_s)
        except (OSError, subprocess.TimeoutExpired) as error:
            return "timed out" if isinstance(error, subprocess.TimeoutExpired) else describe(error)
        return None if _MARK in out else errors

    def killed_at_logout(self) -> str | None:
        return user_name() if logind.kills_at_logout(user_name()) else None

    def free_blocks(self, nodes: int, cpus: int) -> int:
        held: list[list[socket.socket]] = []
        with contextlib.suppress(HostError):  # The range is full.
            while len(held) < nodes:
                held.append(port_block.reserve(self._settings, nodes, cpus, {})[1])
        locks.release(lock for block in held for lock in block)
        return len(held)

    def unwritable(self, paths: list[str]) -> list[str]:
        def writable(path: str) -> bool:
            while not os.path.exists(path):
                path = os.path.dirname(path)
            return os.access(path, os.W_OK)

        home = os.path.expanduser("~")
        return [p for p in paths if not writable(os.path.join(home, os.path.expanduser(p)))]

    def listen(self, ip: str) -> int:
        for port in range(self._settings.last_port, self._settings.first_port, -1):
            with contextlib.suppress(OSError):  # Try the next port.
                family = ports.family(ip)
                self._listener = socket.create_server((ip, port), family=family, backlog=4096)
                return port
        raise HostError(f"cannot listen on {ip}; set `node_ip` to an address of this host")

    def dial(self, ip: str, port: int) -> str | None:
        try:
            socket.create_connection((ip, port), 5).close()
        except OSError as error:
            return str(error)
        return None

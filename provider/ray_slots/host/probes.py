"""Questions that `ray up` and `ray-slots doctor` ask of a host. They change nothing."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import socket
import subprocess
from dataclasses import replace
from typing import Any

from ray_slots.core.model import HostSettings
from ray_slots.host import locks, node_shell, ports, procs
from ray_slots.host.boot import HostError

_MARK = "ray-slots-probe:"
_TIMEOUT_S = 90
# The Python that matters is the one that `ray` runs with. Beside it, as in any environment.
_FIND_PYTHON = """
_ray=$(type -P ray); _python=$(command -v python || command -v python3)
for _each in "${_ray%/*}/python" "${_ray%/*}/python3"; do
  [ -n "$_ray" ] && [ -x "$_each" ] && _python=$_each && break
done
"""
_VERSIONS = """
import importlib.metadata, json, sys
def version(name):
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
found = {name: version(name) for name in sys.argv[2:]}
found.update(python=sys.version.split()[0], executable=sys.executable)
print(sys.argv[1] + json.dumps(found))
"""


class Probes:
    def __init__(self, settings: HostSettings) -> None:
        self._settings = settings
        self._listener: socket.socket | None = None

    def _python(self, arguments: list[str], given: str = "", activate: str = "") -> Any:
        """Run the user's Python as a node's commands would, and return what it reports."""
        settings = replace(self._settings, activate=activate or self._settings.activate)
        script = node_shell.activation(settings, settings.env)
        script += '[ $? = 0 ] || { echo "activate failed" >&2; exit 1; }' + _FIND_PYTHON
        script += (
            f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{shlex.quote(procs.CODE_DIR)}\n'
        )
        result = subprocess.run(
            node_shell.login_command(f'{script}exec "$_python" {shlex.join(arguments)}'),
            input=given,
            capture_output=True,
            text=True,
            errors="replace",
            start_new_session=True,
            cwd="/",
            timeout=_TIMEOUT_S,
        )
        if _MARK not in result.stdout:
            raise HostError(" | ".join(result.stderr.strip().splitlines()[-3:]) or "no Python")
        return json.loads(result.stdout.partition(_MARK)[2].splitlines()[0])

    def versions(self, packages: list[str], activate: str = "") -> Any:
        return self._python(["-c", _VERSIONS, _MARK, *packages], activate=activate)

    def reach(self, request: str, activate: str) -> Any:
        """On the head: try the workers' SSH servers as the autoscaler will."""
        return self._python(["-m", "ray_slots.fleet.reach", _MARK], request, activate)

    def free_blocks(self, nodes: int, cpus: int) -> int:
        held: list[list[socket.socket]] = []
        with contextlib.suppress(HostError):
            while len(held) < nodes:
                held.append(ports.reserve(self._settings, nodes, cpus, {})[1])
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
        """Open a port of the cluster's range until the link closes, for workers to try."""
        for port in range(self._settings.last_port, self._settings.first_port, -1):
            with contextlib.suppress(OSError):
                family = socket.AF_INET6 if ":" in ip else socket.AF_INET
                self._listener = socket.create_server((ip, port), family=family, backlog=4096)
                return port
        raise HostError(f"cannot listen on {ip}; set `node_ip` to an address of this host")

    def dial(self, ip: str, port: int) -> str | None:
        try:
            socket.create_connection((ip, port), 5).close()
        except OSError as error:
            return str(error)
        return None

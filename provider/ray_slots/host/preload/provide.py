"""In `ray start`: see that the node's preloads are kept, and write its stand-ins for Python."""

from __future__ import annotations

import json
import os
import subprocess
import sys
import time
from collections.abc import Mapping

from ray_slots.host.devices import limits
from ray_slots.host.preload.orders import Orders
from ray_slots.host.state import preloads
from ray_slots.model.nodes import Recipe
from ray_slots.model.preloads import Phase, Preload
from ray_slots.protocol import node_shell
from ray_slots.protocol.codec import digest, encode
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.protocol.paths import host_dir
from ray_slots.ray_compat import variables, workers
from ray_slots.system import envvars, locks, procs, programs, store
from ray_slots.system.programs import Program

_COLD_DELAY_S = 5.0  # A launch that somebody is waiting for has the CPUs first.
_RAY_IMPORT_S = 30.0
_LONGEST_FIRST_LINE = 127  # Of a script, before Linux 5.1.
_SCRIPT = """#!{python} -IS
import sys
sys.path.insert(0, {code!r})
from {module} import main
main({python!r}, {sources!r}, {log!r})
"""


def provide(spec: NodeSpec, recipe: Recipe) -> str:
    """The program that the raylet is to run in place of Python."""
    script = write_stand_ins(spec.path(procs.STAND_INS), spec, recipe.preloads)
    directory = host_dir(spec.settings)
    with store.locked(preloads.root(directory)):
        for folder in preloads.folders(directory):
            if folder.name not in recipe.preload_names:
                folder.dismiss()
        for node_type, preload in recipe.preloads.items():
            orders = Orders(
                preload,
                directory,
                sys.executable,
                _shared_environment(spec, node_type),
                spec.settings.preload_allowance(limits.memory()),
                recipe.head_ip,
                recipe.head_port,
                spec.settings.timing.start_timeout_s,
                0 if spec.warm else _COLD_DELAY_S,
            )
            keep(orders)
    return script


def await_ray(spec: NodeSpec, preload: Preload) -> None:
    """A node is not warm before its workers can be forked. But a model may load for minutes."""
    folder = preloads.Folder(host_dir(spec.settings), preload.name)
    deadline = time.monotonic() + _RAY_IMPORT_S
    while not preload.modules and folder.kept_version() and time.monotonic() < deadline:
        if (status := folder.status()) and status.phase is not Phase.LOADING:
            return
        time.sleep(0.05)


def _shared_environment(spec: NodeSpec, node_type: str) -> dict[str, str]:
    own = {*node_shell.PER_NODE, *variables.PER_NODE}
    env = {name: value for name, value in os.environ.items() if name not in own}
    env["PATH"] = node_shell.shared_path(env.get("PATH", ""), spec.node.directory)
    if spec.launch.recipe and spec.launch.recipe.preloads[node_type].modules:
        env[envvars.TYPE] = node_type
    return {**workers.DEFAULTS, **env}


def keep(orders: Orders) -> None:
    """Start a keeper, unless the preload has one for this version."""
    folder = preloads.Folder(orders.host_directory, orders.preload.name)
    version = digest(orders.preload, orders.python, programs.CODE_DIR)
    if folder.kept_version() == version:
        return
    with folder.appoint(version) as appointment:
        subprocess.run(
            [*Program.PRELOAD_KEEPER.command, str(appointment.fileno())],
            input=json.dumps(encode(orders)).encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**orders.env, envvars.SCOPE: folder.scope},
            pass_fds=[appointment.fileno()],
            start_new_session=True,
            check=True,
        )


def write_stand_ins(place: str, spec: NodeSpec, by_type: Mapping[str, Preload]) -> str:
    python, directory = sys.executable, host_dir(spec.settings)
    if len(os.fsencode(f"#!{python} -IS")) > _LONGEST_FIRST_LINE or len(python.split()) > 1:
        raise OSError(f"no script can begin with {python}; give it a short path without spaces")
    sources = {}
    for node_type, preload in by_type.items():
        folder = preloads.Folder(directory, preload.name)
        address = locks.address(folder.scope)
        sources[node_type] = address, folder.last_use, bool(preload.modules)
    text = _SCRIPT.format(
        python=python,
        module=Program.STAND_IN.value,
        code=programs.CODE_DIR,
        sources=sources,
        log=spec.log_path,
    )
    for name in ("python", "python3", "worker"):
        store.write_private(path := os.path.join(place, name), os.fsencode(text))
        os.chmod(path, 0o700)
    if not os.access(path, os.X_OK):
        raise PermissionError(f"no program may run from {place}")
    return path

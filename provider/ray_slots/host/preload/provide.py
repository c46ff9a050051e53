"""In `ray start`: see that the node's preloads are kept, and write its stand-ins for Python."""

from __future__ import annotations

import contextlib
import json
import os
import site
import subprocess
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from ray_slots.host.devices import limits
from ray_slots.host.preload import stand_in
from ray_slots.host.preload.keeper import RELOAD_DELAY_S
from ray_slots.host.preload.spec import PreloadSpec
from ray_slots.host.state import preloads
from ray_slots.model.nodes import Preloading, Recipe
from ray_slots.model.preloads import Phase, Preload, PreloadKind
from ray_slots.protocol import node_shell
from ray_slots.protocol.codec import digest, encode
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.protocol.paths import host_dir
from ray_slots.ray_compat import agents, variables, workers
from ray_slots.system import envvars, locks, procs, programs, store
from ray_slots.system.programs import Program

_RAY_IMPORT_S = 30.0
_INTERPRETER = ".python"
_SCRIPT = """#!{interpreter} -ISXutf8
import sys
sys.path.insert(0, {code!r})
from {module} import main
main({python!r}, {by_name!r}, {rays!r}, {log!r})
"""


def provide(spec: NodeSpec, recipe: Recipe) -> dict[str, str]:
    """The programs that the raylet is to run in place of Python, by its flag for each command."""
    wanted, place = recipe.preloading, spec.path(procs.STAND_INS)
    write_stand_ins(place, spec, wanted)
    directory = host_dir(spec.settings)
    with store.locked(preloads.root(directory)):
        for folder in preloads.folders(directory):
            if folder.name not in wanted.all_names:
                folder.dismiss()
        for preload in filter(None, [*wanted.modules, wanted.ray, wanted.agents]):
            preload_spec = PreloadSpec(
                preload,
                directory,
                sys.executable,
                _shared_environment(spec, preload),
                spec.settings.preload_allowance(limits.memory()),
                recipe.head.ip,
                recipe.head.port,
                spec.settings.timing.start_timeout_s,
                0 if spec.warm else RELOAD_DELAY_S,
            )
            keep(preload_spec)
    names = {workers.COMMAND_FLAG: stand_in.WORKER} if wanted.modules or wanted.ray else {}
    if wanted.agents:
        names.update(dict.fromkeys(agents.FLAGS, stand_in.AGENT))
    return {flag: os.path.join(place, name) for flag, name in names.items()}


def await_ray(spec: NodeSpec, wanted: Preloading) -> None:
    """A node is not warm before Ray's processes can be forked. But a model may load for minutes."""
    deadline = time.monotonic() + _RAY_IMPORT_S
    for preload in filter(None, [wanted.ray, wanted.agents]):
        folder = preloads.PreloadFolder(host_dir(spec.settings), preload.name)
        while folder.kept_version() and time.monotonic() < deadline:
            if (status := folder.status()) and status.phase is not Phase.LOADING:
                break
            time.sleep(0.05)


def _shared_environment(spec: NodeSpec, preload: Preload) -> dict[str, str]:
    own = {*node_shell.PER_NODE, *variables.PER_NODE}
    env = {name: value for name, value in os.environ.items() if name not in own}
    env["PATH"] = node_shell.shared_path(env.get("PATH", ""), spec.node.directory)
    if preload.kind is PreloadKind.MODULES:
        env[envvars.TYPE] = preload.type
    return {**(agents.DEFAULTS if preload.kind is PreloadKind.AGENTS else workers.DEFAULTS), **env}


def keep(preload_spec: PreloadSpec) -> None:
    """Start a keeper, unless the preload has one for this version."""
    folder = preloads.PreloadFolder(preload_spec.host_directory, preload_spec.preload.name)
    version = digest(preload_spec.preload, preload_spec.python, programs.CODE_DIR)
    if folder.kept_version() == version:
        return
    with folder.appoint(version) as appointment:
        subprocess.run(
            [*Program.PRELOAD_KEEPER.command, str(appointment.fileno())],
            input=json.dumps(encode(preload_spec)).encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={**preload_spec.env, envvars.SCOPE: folder.scope},
            pass_fds=[appointment.fileno()],
            start_new_session=True,
            check=True,
        )


def write_stand_ins(place: str, spec: NodeSpec, wanted: Preloading) -> None:
    python, directory = sys.executable, host_dir(spec.settings)
    # A script's first line has no room for a long path, or for one with a space.
    interpreter = os.path.join(place, _INTERPRETER)
    store.make_dirs(place)
    store.remove(interpreter)
    os.symlink(os.path.realpath(python), interpreter)

    def source(preload: Preload) -> tuple[bytes, str]:
        folder = preloads.PreloadFolder(directory, preload.name)
        return locks.address(folder.scope), folder.path

    rays = {stand_in.WORKER: wanted.ray, stand_in.AGENT: wanted.agents}
    text = _SCRIPT.format(
        interpreter=interpreter,
        python=python,
        module=Program.STAND_IN.value,
        code=programs.CODE_DIR,
        by_name={preload.name: source(preload) for preload in wanted.modules},
        rays={name: source(preload) for name, preload in rays.items() if preload},
        log=spec.log_path,
    )
    store.write_private(path := os.path.join(place, stand_in.WORKER), os.fsencode(text))
    os.chmod(path, 0o700)
    if not os.access(path, os.X_OK):
        raise PermissionError(f"no program may run from {place}")
    for name in {stand_in.AGENT, *(_own_programs() if wanted.modules else ())} - {
        *os.listdir(place)
    }:
        os.symlink(stand_in.WORKER, os.path.join(place, name))


def _own_programs() -> Iterator[str]:
    """The names of this Python, and of its console scripts. The node has a `ray` of its own."""
    yield from ("python", "python3", "python{}.{}".format(*sys.version_info))
    home = os.path.dirname(sys.executable)
    for path in (*Path(home).iterdir(), *Path(site.getuserbase(), "bin").glob("*")):
        with contextlib.suppress(OSError), path.open("rb") as file:  # Then it is no script.
            if path.name != "ray" and file.read(256).startswith(os.fsencode(f"#!{home}/python")):
                yield path.name

"""`ray`, as a node's commands see it: `start` and `stop` apply to that one node.

The first argument is the `ray` that the command named: that word, or a path.
"""

from __future__ import annotations

import os
import re
import shutil
import sys

from ray_slots.host.node import folder
from ray_slots.model.nodes import LEAST_OBJECT_STORE
from ray_slots.protocol import control, records
from ray_slots.protocol.node_shell import HEADS_START, NodeSpec, RayStart, own_spec
from ray_slots.protocol.paths import AUTOSCALER_FILE, host_dir
from ray_slots.ray_compat import oom, ray_node, variables
from ray_slots.system import envvars, programs, store
from ray_slots.system.errors import HostError
from ray_slots.system.ports import join_address
from ray_slots.system.programs import Program

_MOST_OF_SHM = 0.95
_PORT_FLAGS = {
    "node_manager": "node-manager-port",
    "object_manager": "object-manager-port",
    "agent_http": "dashboard-agent-listen-port",
    "agent_grpc": "dashboard-agent-grpc-port",
    "runtime_env": "runtime-env-agent-port",
    "metrics": "metrics-export-port",
    "first_worker": "min-worker-port",
    "last_worker": "max-worker-port",
    "gcs": "port",
    "dashboard": "dashboard-port",
}


def _temp_folder(spec: NodeSpec, given: list[str]) -> str:
    flag = ""
    for word, following in zip(given, [*given[1:], ""]):
        if word.partition("=")[0] == "--temp-dir":
            flag = word.partition("=")[2] or following
    heads = os.path.expandvars(spec.launch.recipe.head.temp_dir) if spec.launch.recipe else ""
    place = spec.settings.temp_dir or flag or os.environ.get("RAY_TMPDIR") or heads
    if not place:
        return spec.node.directory
    place = os.path.abspath(os.path.expanduser(place))
    try:
        return control.ask(spec.scope, control.TempFolder(place), 60).path
    except HostError as error:
        sys.exit(f"ray-slots: {error}")


def start_arguments(spec: NodeSpec, given: list[str], temp_folder: str) -> list[str]:
    """A flag's last value wins: shares yield to the user's, what keeps nodes apart does not."""
    slot, node, recipe = spec.launch.slot, spec.node, spec.launch.recipe
    shares: dict[str, object] = {"object-store-memory": slot.object_store_memory}
    if slot.object_store_memory and not slot.store_on_disk:
        # Nodes that linger may have filled a part of it, and Ray would refuse to start.
        room = max(LEAST_OBJECT_STORE, int(_MOST_OF_SHM * shutil.disk_usage("/dev/shm").free))
        shares["object-store-memory"] = min(slot.object_store_memory, room)
    if slot.store_on_disk:
        shares["plasma-directory"] = temp_folder
    fixed: dict[str, object] = {
        flag: node.ports[role] for role, flag in _PORT_FLAGS.items() if role in node.ports
    }
    fixed.update({"node-ip-address": node.ip, "temp-dir": temp_folder})
    if not spec.is_head:
        shares.update({"num-cpus": slot.cpus, "memory": slot.memory})
        fixed["num-gpus"] = len(slot.gpus)
    elif any(argument.startswith("--autoscaling-config") for argument in given):
        fixed["autoscaling-config"] = os.path.join(host_dir(spec.settings), AUTOSCALER_FILE)
    if spec.is_head:
        fixed["num-gpus"] = 0
    if recipe:
        fixed["address"] = join_address(recipe.head.ip, recipe.head.port)
    return [
        *(f"--{flag}={value}" for flag, value in shares.items() if value),
        *(argument for argument in given if argument != "--block"),  # The supervisor does that.
        *(f"--{flag}={value}" for flag, value in fixed.items()),
    ]


def _start_environment(spec: NodeSpec) -> dict[str, str]:
    env = variables.for_ray_start(os.environ)
    env.update(oom.for_ray_start(env, spec.is_head))
    env[envvars.USERS_START_HOOK] = env.get(variables.START_HOOK, "")
    env[variables.START_HOOK] = f"{Program.START_HOOK.value}.main"
    env[envvars.STARTED_BY_RAY] = spec.scope
    if programs.CODE_DIR not in env.get("PYTHONPATH", "").split(":"):
        env["PYTHONPATH"] = ":".join(filter(None, [env.get("PYTHONPATH"), programs.CODE_DIR]))
    if spec.is_head:
        chosen = spec.node.ports
        env.update(
            variables.metrics_ports(chosen["autoscaler_metrics"], chosen["dashboard_metrics"])
        )
        ray_node.keep_off_cloud_metadata()
        return env
    env.update(folder.gpu_variables(spec))  # A start command may have named another slot's.
    if recipe := spec.launch.recipe:
        env.update(variables.offering(recipe.offer.resources, recipe.offer.labels))
        if recipe.head.ip == spec.node.ip:
            env = {**variables.beside_the_head(), **env}
    return env


def _real_ray(program: str) -> str:
    # Not any node's script: a cluster may have been launched from another cluster's shell.
    path = [
        folder
        for folder in os.get_exec_path()
        if not re.search(r"/ray-slots-\d+/[\w/]+/bin$", folder)
    ]
    return shutil.which(program, path=os.pathsep.join(path)) or sys.exit(
        f"ray-slots: there is no `{program}` on this node's PATH; install it with"
        " `pip install 'ray[default]'`, or set `activate` to enter the environment that has it"
    )


def main() -> None:
    spec, program, arguments = own_spec(), sys.argv[1], sys.argv[2:]
    place = 0
    while place < len(arguments) and arguments[place].startswith("--logging"):
        place += 1 if "=" in arguments[place] else 2
    verb, rest = "".join(arguments[place : place + 1]), arguments[place + 1 :]
    env = dict(os.environ)
    if "--help" in rest:
        pass
    elif verb == "stop":
        control.ask(spec.scope, control.StopRay(force="-f" in rest or "--force" in rest), None)
        return
    elif verb == "start":
        temp_folder = _temp_folder(spec, rest)
        arguments = [*arguments[: place + 1], *start_arguments(spec, rest, temp_folder)]
        env = {**_start_environment(spec), envvars.TEMP_FOLDER: temp_folder}
        store.write_private(spec.path("ray"), os.fsencode(os.path.abspath(_real_ray(program))))
    command = [_real_ray(program), *arguments]
    if spec.is_head and envvars.TEMP_FOLDER in env:
        start = RayStart(tuple(command), env, os.getcwd())
        store.write_private(spec.path(HEADS_START), records.dumps(start))
    os.execve(command[0], command, env)

"""Writing a node's own folder, from which each of its commands gets its environment."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping
from dataclasses import replace

from ray_slots.model.hardware import VISIBLE_GPUS
from ray_slots.model.nodes import Node, Recipe
from ray_slots.model.spec import HostSettings
from ray_slots.policy import visibility
from ray_slots.protocol import node_shell, records
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.protocol.paths import PLAN_FILE, TOKEN_FILE, host_dir
from ray_slots.ray_compat import ray_node, variables
from ray_slots.system import envvars, gpu_use, programs, store
from ray_slots.system.bash import defaults, exports
from ray_slots.system.ports import join_address
from ray_slots.system.programs import Program

# Debian's /etc/profile drops what a Dockerfile's ENV has put on the PATH.
_KEEP_IMAGES_PATH = f"""
IFS=: read -ra _dirs <<< "${envvars.IMAGES_PATH}"; _lost=
for _dir in "${{_dirs[@]}}"; do [[ :$PATH: == *:"$_dir":* ]] || _lost+=$_dir:; done
PATH=$_lost$PATH
"""


def activation(settings: HostSettings, env: Mapping[str, str], in_container: bool = False) -> str:
    """Shell text that sets the user's environment. It leaves `activate`'s status in `$?`."""
    text = ""
    if in_container:
        text += _KEEP_IMAGES_PATH
    elif os.environ.get(envvars.LAUNCHERS_BIN):
        # Without SSH the user expects the Python that ran `ray up`, which a login shell forgets.
        text += f"export PATH={shlex.quote(os.environ[envvars.LAUNCHERS_BIN])}:$PATH\n"
    return f"{text}{exports(env)}eval {shlex.quote(settings.activate or ':')} >&2\n"


def prepare(spec: NodeSpec) -> None:
    """Write the node's folder. Secrets go in files, never on a command line."""
    recipe = spec.launch.recipe
    files = {
        "spec.json": records.dumps(spec),
        **({"auth_token": recipe.head.token.encode()} if recipe and recipe.head.token else {}),
    }
    if not spec.launch.order:
        files["environ"] = b"\0".join(b"=".join(pair) for pair in os.environb.items())
    for name, data in files.items():
        store.write_private(spec.path(name), data)
    for position in range(len(spec.launch.slot.gpus)):
        store.write_private(gpu_use.path(spec.node.directory, position), b"")
    write_shell(spec, on_host=True)


def retype(spec: NodeSpec, node: Node, recipe: Recipe, on_host: bool) -> NodeSpec:
    """Rewrite a warm node's folder for the launch, of another type, that it is to serve."""
    launch = replace(spec.launch, node_id=node.id, type=node.type, recipe=recipe)
    spec = replace(spec, launch=launch, node=node)
    if not (on_host and launch.order):  # A container has its own view of the GPUs.
        store.write_private(spec.path("spec.json"), records.dumps(spec))
    write_shell(spec, on_host)
    return spec


def write_shell(spec: NodeSpec, on_host: bool) -> None:
    folder, settings = node_shell.shell_folder(spec, on_host), spec.settings
    if on_host and spec.launch.order:
        settings = replace(settings, activate="")  # It is for where Ray runs.
    shim = shlex.join(Program.RAY_SHIM.command)
    # The cluster file's paths and variables are UTF-8, also on a host whose locale is not.
    script = defaults({**variables.patience(settings.timing), "PYTHONUTF8": "1"})
    if spec.is_head:  # Setup may build for the host's GPUs, and the host's workers rely on it.
        script += f'[ "$_is_setup" = 1 ] || export {VISIBLE_GPUS}=\n'
    script += activation(settings, {**settings.env, **spec.launch.slot.env}, not on_host)
    script += "_activated=$?\n"
    script += f"{exports(_environment(spec))}_ray_slots_shim=({shim})\n"
    ours = shlex.quote(f"{ray_node.SITE_FOLDER}:{programs.CODE_DIR}")
    script += f'export PYTHONPATH="${{PYTHONPATH:+$PYTHONPATH:}}"{ours}\n'
    # The function outlives `conda activate`, which hides the script; other shells see the script.
    script += f"export PATH={folder}/bin:$PATH\n"
    script += f'unalias ray 2>/dev/null\nfunction ray {{ {shim} ray "$@"; }}\nexport -f ray\n'
    if spec.is_head:  # The token arrives after the head has been claimed, unless it has none.
        token = shlex.quote(os.path.join(host_dir(settings), TOKEN_FILE))
        script += f"[ ! -s {token} ] || export RAY_AUTH_MODE=token RAY_AUTH_TOKEN_PATH={token}\n"

    store.write_private(f"{folder}/env.sh", script.encode(errors="surrogateescape"))
    store.write_private(f"{folder}/bin/ray", f'#!/bin/sh\nexec {shim} ray "$@"\n'.encode())
    os.chmod(f"{folder}/bin/ray", 0o700)


def _environment(spec: NodeSpec) -> dict[str, str]:
    slot, node, recipe = spec.launch.slot, spec.node, spec.launch.recipe
    env = {
        envvars.NODE_DIR: node.directory,
        envvars.CLUSTER: spec.settings.cluster,
        envvars.HOST: slot.host,
        envvars.SLOT: slot.name,
        envvars.TYPE: node.type,
        envvars.RANK: str(slot.rank),
        envvars.NODE_ID: node.id,
        envvars.NODE_IP: node.ip,
        # A tmux server that the node starts ends with it, so it must not be the user's own.
        "TMUX_TMPDIR": node.directory,
    }
    if spec.is_head:
        env[envvars.PLAN] = os.path.join(host_dir(spec.settings), PLAN_FILE)
        env["RAY_ADDRESS"] = join_address(node.ip, node.ports["gcs"])
        env["RAY_API_SERVER_ADDRESS"] = f"http://127.0.0.1:{node.ports['dashboard']}"
        return {**env, "RAY_HEAD_IP": node.ip}
    env.update(gpu_variables(spec))
    if recipe:
        env.update(recipe.env, RAY_HEAD_IP=recipe.head.ip)
        env["RAY_ADDRESS"] = join_address(recipe.head.ip, recipe.head.port)
        if recipe.head.token:
            env["RAY_AUTH_TOKEN_PATH"] = spec.path("auth_token")
    return env


def gpu_variables(spec: NodeSpec) -> dict[str, str]:
    # Some inference servers parse this variable as integers, so UUIDs are for MIG alone.
    visible = ",".join([visibility.reference(gpu) for gpu in spec.gpus] or spec.launch.slot.gpus)
    return {VISIBLE_GPUS: visible, envvars.NODES_GPUS: visible, "CUDA_DEVICE_ORDER": "PCI_BUS_ID"}

"""The variables that a job's command gets."""

from __future__ import annotations

import os
import socket

from ray_slots.model.hardware import VISIBLE_GPUS
from ray_slots.model.jobs import Job, JobCommand
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.ray_compat import jobs, ray_node
from ray_slots.system import envvars

_OURS = (envvars.PREFIX, f"_{envvars.PREFIX}")
# What makes a process part of its node, whatever the caller has.
_OF_THE_NODE = (*_OURS, "RAY_AUTH_", VISIBLE_GPUS, "CUDA_DEVICE_ORDER")
_NODES_DEFAULTS = ("RAY_", "GLOO_SOCKET_IFNAME", "TMUX_TMPDIR")
_TORCHRUNS_PORT = "PET_MASTER_PORT"  # Two jobs on a host would both take 29500.


def own_gpus() -> tuple[str, ...]:
    """In the order of the node's own list. Ray's differs from one run to the next."""
    given = os.environ.get(VISIBLE_GPUS, "").split(",")
    return tuple(gpu for gpu in os.environ.get(envvars.NODES_GPUS, "").split(",") if gpu in given)


def for_command(job: Job, command: JobCommand, spec: NodeSpec) -> dict[str, str]:
    env = dict(os.environ) if command.env is None else _as_the_callers(command.env, spec)
    if job.gpus and (gpus := own_gpus()):
        env[VISIBLE_GPUS] = ",".join(gpus)
    if command.folder:
        env["PWD"] = command.folder
    search_path = env.get("PYTHONPATH", "").split(os.pathsep)
    if ray_node.SITE_FOLDER not in search_path:
        env["PYTHONPATH"] = os.pathsep.join(filter(None, [*search_path, ray_node.SITE_FOLDER]))
    return {**jobs.for_driver(job, command, env), envvars.JOB: job.id}


def _as_the_callers(callers: dict[str, str], spec: NodeSpec) -> dict[str, str]:
    from_file = {*spec.settings.env, *spec.launch.slot.env}
    defaults = {
        name: value
        for name, value in os.environ.items()
        if name in from_file or name.startswith(_NODES_DEFAULTS)
    }
    given = {name: value for name, value in callers.items() if not name.startswith(_OF_THE_NODE)}
    fixed = {name: value for name, value in os.environ.items() if name.startswith(_OF_THE_NODE)}
    env = {_TORCHRUNS_PORT: str(_free_port()), **defaults, **given, **fixed}
    env.pop(envvars.NO_MODULES, None)
    # The node's own `ray` keeps a job's `ray stop` from ending other nodes.
    env["PATH"] = os.pathsep.join([spec.path("bin"), env.get("PATH", os.defpath)])
    return env


def _free_port() -> int:
    with socket.create_server(("", 0)) as probe:
        return int(probe.getsockname()[1])

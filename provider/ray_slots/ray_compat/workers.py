"""How Ray starts a worker, so that a fork can start in the same way."""

from __future__ import annotations

import contextlib
import functools
import importlib
import json
import os
import re
import runpy
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping
from typing import NamedTuple

from ray_slots.ray_compat.package import package_folder
from ray_slots.ray_compat.ray_node import flags

COMMAND_FLAG = "--python_worker_command="  # Of the raylet.
# What a raylet adds to every worker's environment, and `ray start` lacks.
DEFAULTS = {"RAY_LD_PRELOAD_ON_WORKERS": "0"}
READ_AGAIN = "ray._private.accelerators."  # What these modules read at import, a fork renews.
_CONTEXT, _LANGUAGE = "--serialized-runtime-env-context", "--language"
_UNSET_VARIABLE = r"\$\{[A-Z0-9_]+\}"  # In a value of `env_vars`, Ray drops it.
_JOBS_MARK = "RAY_worker_niceness"  # Ray puts it in the runtime_env of a job's supervisor.
# What a worker imports once it has a task.
_LATE_IMPORTS = (
    "uvloop",
    "pydantic.v1",
    "starlette.datastructures",
    "ray._common.pydantic_compat",
    "ray._common.usage.usage_lib",
)
_OUR_SCRIPT = os.path.join(os.path.dirname(os.path.abspath(__file__)), "default_worker.py")
OnImport = Callable[[str, Callable[[], None]], None]


class Worker(NamedTuple):
    arguments: list[str]
    runs_a_job: bool = False


def folder() -> str:
    return os.path.join(package_folder(), "_private", "workers")


def script() -> str:
    return os.path.join(folder(), "default_worker.py")


def in_command(raylet: list[str]) -> list[str]:
    """The raylet's command, with our script in the place of Ray's."""
    rays, ours = (subprocess.list2cmdline([path]) for path in (script(), _OUR_SCRIPT))
    return [w.replace(rays, ours, 1) if w.startswith(COMMAND_FLAG) else w for w in raylet]


def import_ahead(on_import: OnImport | None) -> None:
    """All that a worker would import as it starts. With `on_import`, Arrow is put off."""
    runpy.run_path(script())
    for name in _LATE_IMPORTS:
        with contextlib.suppress(ImportError):  # Ray too goes on without it.
            importlib.import_module(name)
    if on_import:
        _defer_arrow(on_import)


def is_imported() -> bool:
    return "ray._raylet" in sys.modules


def _defer_arrow(on_import: OnImport) -> None:
    """A worker imports Arrow, and with it NumPy, only to register serializers for Arrow's types.

    No such object can exist before something else imports Arrow, so that is soon enough.
    """
    module = vars(importlib.import_module("ray._private.arrow_serialization"))
    register = module["_register_custom_datasets_serializers"]
    module["_register_custom_datasets_serializers"] = lambda context: on_import(
        "pyarrow", functools.partial(register, context)
    )


def enter_runtime_env(arguments: list[str]) -> Worker | None:
    """Do what `setup_worker.py` would. None unless that is only variables and a working folder."""
    if arguments[0] in (script(), _OUR_SCRIPT):
        return Worker(arguments)
    rest = [word for word in arguments[1:] if not word.startswith((_CONTEXT, _LANGUAGE))]
    context = {k: v for k, v in json.loads(flags(arguments).get(_CONTEXT) or "{}").items() if v}
    env, prefix = context.pop("env_vars", {}), context.pop("command_prefix", [])
    moves = len(prefix) == 3 and prefix[::2] == ["cd", "&&"]
    own_python = shlex.quote(sys.executable)
    has_more = context.pop("py_executable", own_python) != own_python or context
    if has_more or (prefix and not moves) or rest[:1] not in ([script()], [_OUR_SCRIPT]):
        return None
    for name, value in env.items():
        os.environ[name] = re.sub(_UNSET_VARIABLE, "", os.path.expandvars(value))
    if moves:
        (place,) = shlex.split(prefix[1])
        os.environ.update(OLDPWD=os.getcwd(), PWD=place)
        os.chdir(place)
    return Worker(rest, _JOBS_MARK in env)


def set_for_each_task(env: Mapping[str, str]) -> set[str]:
    """The variables that Ray will still change, before it imports a task's modules."""
    later = {"OMP_NUM_THREADS"} - env.keys()
    return later | {name for name in ["CUDA_VISIBLE_DEVICES"] if "," in env.get(name, "")}


def read_settings_again() -> None:
    """Ray notes the visible GPUs at import. Its compiled part reads its variables then too."""
    if not (ray := sys.modules.get("ray")):
        return
    visible = ray._private.utils.get_visible_accelerator_ids()
    ray._private.worker.global_worker.original_visible_accelerator_ids = visible
    ray._config.initialize("")


def jobs_folders(arguments: list[str]) -> list[str] | None:
    """What Ray will put first on a worker's path: its driver's folders. None if it has no job."""
    ray, given = importlib.import_module("ray"), flags(arguments)
    job = os.environ.get("RAY_JOB_ID")
    if not job or ray.JobID.from_hex(job).is_nil():
        return None
    client = ray._raylet.GcsClient(address=given["--gcs-address"], cluster_id=given["--cluster-id"])
    (found,) = client.get_all_job_info(
        job_or_submission_id=job,
        skip_submission_job_info_field=True,
        skip_is_running_tasks_field=True,
        timeout=5,
    ).values()
    return [*found.config.code_search_path, *found.config.py_driver_sys_path][::-1]

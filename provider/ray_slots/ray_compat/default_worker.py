"""Runs Ray's script of this name, with our patches for every worker.

A job may have any Python and any PYTHONPATH, so this imports nothing of ours by name.
"""

from __future__ import annotations

import contextlib
import importlib.util
import os
import runpy
import signal
import sys
from types import ModuleType
from typing import Any

_HERE = os.path.dirname(os.path.abspath(__file__))
_GROUP = "ray.train.v2._internal.execution.worker_group.worker_group"
_UTILS = "ray._private.utils"
_VISIBLE = "CUDA_VISIBLE_DEVICES"
_LEAVE_VISIBLE = "RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES"


def _rank_by_node() -> None:
    """Have Ray Train number its workers by node, not by address.

    Train shows a worker the GPUs of its own node, but counts `LOCAL_RANK` across all nodes that
    have one address. On a host with several nodes, that rank would name a device that it lacks.
    """
    from dataclasses import replace

    group = getattr(sys.modules[_GROUP], "WorkerGroup", None)
    if not (group and (assign := getattr(group, "_assign_worker_ranks", None))):
        return  # This Ray numbers them in another way.

    def by_node(workers: list[Any], *rest: Any, **options: Any) -> Any:
        real = [(worker, worker.metadata) for worker in workers]
        for worker, metadata in real:
            worker.metadata = replace(metadata, node_ip=metadata.node_id)
        try:
            return assign(workers, *rest, **options)
        finally:
            for worker, metadata in real:
                worker.metadata = metadata

    group._assign_worker_ranks = staticmethod(by_node)


def handler_note(node_directory: str, pid: int) -> str:
    """A file that is there while the user's code handles SIGTERM in that worker."""
    return os.path.join(node_directory, f"handles-sigterm-{pid}")


def _note_sigterm_handlers(node_directory: str) -> None:
    """From outside, a worker with Ray's own handler looks like one with the user's."""
    module = vars(sys.modules["_signal"])  # What `signal.signal` calls, however it was imported.
    install = module["signal"]

    def install_and_note(number: int, handler: Any) -> Any:
        previous = install(number, handler)
        if number == signal.SIGTERM:
            note = handler_note(node_directory, os.getpid())
            is_rays = getattr(handler, "__module__", "") == "ray._private.worker"
            with contextlib.suppress(OSError):  # There is no note, or no room for one.
                if is_rays or handler == signal.SIG_DFL:
                    os.remove(note)
                else:
                    open(note, "w").close()
        return previous

    module["signal"] = install_and_note


def _keep_to_own_gpus(node_directory: str, envvars: ModuleType) -> None:
    """Have each task and actor note the GPUs that it can see, so that the others can be handed on.

    What asks for neither a GPU nor its node's type sees none, wherever it happens to run.
    """
    utils, gpu_use = vars(sys.modules[_UTILS]), _load("gpu_use")
    show = utils.get("set_visible_accelerator_ids")
    reset = utils.get("reset_visible_accelerator_env_vars")
    if not (show and reset):
        return  # Then `launch-policy` does not apply, and no GPU is handed on.
    nodes_gpus = os.environ[envvars.NODES_GPUS].split(",")
    in_sight = contextlib.ExitStack()

    def may_see(gpu: str) -> bool:
        if gpu not in nodes_gpus:  # The user's own variable names it.
            return True
        file = gpu_use.begin(node_directory, nodes_gpus.index(gpu))
        return bool(file and in_sight.enter_context(file))

    def has_no_claim(context: Any) -> bool:
        has_type = os.environ.get(envvars.TYPE) in context.worker.core_worker.resource_ids()
        return not (has_type or context.get_placement_group_id() or os.environ.get(_LEAVE_VISIBLE))

    def show_own() -> Any:
        in_sight.close()
        before = os.environ.get(_VISIBLE)
        to_restore = {**show(), _VISIBLE: before}
        context = sys.modules["ray"].get_runtime_context()
        given = context.get_accelerator_ids().get("GPU", [])
        if not all(map(may_see, given)):  # Only if the GPU's placeholder has been killed.
            print("ray-slots: this task was given a GPU that its node has handed on", flush=True)
            os._exit(1)
        visible = [gpu for gpu in os.environ.get(_VISIBLE, "").split(",") if gpu]
        if not given and before == os.environ[envvars.NODES_GPUS] and has_no_claim(context):
            visible = []
        if _VISIBLE in os.environ:
            os.environ[_VISIBLE] = ",".join(gpu for gpu in visible if gpu in given or may_see(gpu))
        return to_restore

    def reset_and_let_go(variables: Any) -> None:
        reset(variables)
        in_sight.close()

    utils["set_visible_accelerator_ids"] = show_own
    utils["reset_visible_accelerator_env_vars"] = reset_and_let_go


def _load(name: str) -> ModuleType:
    path = os.path.join(os.path.dirname(_HERE), "system", f"{name}.py")
    spec = importlib.util.spec_from_file_location(f"_ray_slots_{name}", path)
    assert spec and spec.loader
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def _run() -> None:
    ray = importlib.util.find_spec("ray")
    if not (ray and ray.origin):
        sys.exit(f"{sys.executable} has no Ray")
    folder = os.path.join(os.path.dirname(ray.origin), "_private", "workers")
    sys.path[:] = [folder if entry == _HERE else entry for entry in sys.path]
    code = os.path.dirname(os.path.dirname(_HERE))
    if code not in sys.path:  # A job has replaced PYTHONPATH, and its runner is ours.
        sys.path.append(code)
    import_hooks, envvars = _load("import_hooks"), _load("envvars")
    import_hooks.after(_GROUP, _rank_by_node)
    if node_directory := os.environ.get(envvars.NODE_DIR):
        _note_sigterm_handlers(node_directory)
        if os.environ.get(envvars.NODES_GPUS) and envvars.PLACEHOLDER not in os.environ:
            import_hooks.after(_UTILS, lambda: _keep_to_own_gpus(node_directory, envvars))
    runpy.run_path(os.path.join(folder, os.path.basename(__file__)), run_name="__main__")


if __name__ == "__main__":
    _run()

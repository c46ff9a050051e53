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
    _load("import_hooks").after(_GROUP, _rank_by_node)
    if node_directory := os.environ.get(_load("envvars").NODE_DIR):
        _note_sigterm_handlers(node_directory)
    runpy.run_path(os.path.join(folder, os.path.basename(__file__)), run_name="__main__")


if __name__ == "__main__":
    _run()

"""Runs Ray's script of this name, with Ray Train numbering its workers by node, not by address.

Train shows a worker the GPUs of its own node, but counts `LOCAL_RANK` across all nodes that have
one address. On a host with several nodes, that rank would name a device that the worker lacks.

A job may have any Python and any PYTHONPATH, so this imports nothing of ours by name.
"""

from __future__ import annotations

import importlib.util
import os
import runpy
import sys

_GROUP = "ray.train.v2._internal.execution.worker_group.worker_group"


def _rank_by_node() -> None:
    from dataclasses import replace
    from typing import Any

    group = getattr(sys.modules[_GROUP], "WorkerGroup", None)
    if not (group and (assign := getattr(group, "_assign_worker_ranks", None))):
        return  # `doctor` says so.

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


def _run() -> None:
    here, ray = os.path.dirname(os.path.abspath(__file__)), importlib.util.find_spec("ray")
    if not (ray and ray.origin):
        sys.exit(f"{sys.executable} has no Ray")
    folder = os.path.join(os.path.dirname(ray.origin), "_private", "workers")
    sys.path[:] = [folder if each == here else each for each in sys.path]
    path = os.path.join(os.path.dirname(here), "system", "import_hooks.py")
    spec = importlib.util.spec_from_file_location("_ray_slots_import_hooks", path)
    assert spec and spec.loader
    spec.loader.exec_module(hooks := importlib.util.module_from_spec(spec))
    hooks.after(_GROUP, _rank_by_node)
    runpy.run_path(os.path.join(folder, os.path.basename(__file__)), run_name="__main__")


if __name__ == "__main__":
    _run()

"""Having the head's GCS keep its state on disk, so that a new one can carry on from there."""

from __future__ import annotations

import os
import shutil
from collections.abc import Mapping

from ray_slots.ray_compat import adaptations
from ray_slots.system import store

_KIND, _PATH, _REDIS = "RAY_gcs_storage", "RAY_gcs_storage_path", "RAY_REDIS_ADDRESS"


def _folder(node_directory: str) -> str:
    return os.path.join(node_directory, "gcs")


def turn_on(node_directory: str) -> None:
    """In `ray start`, unless the user has chosen a storage."""
    if not os.environ.keys() & {_KIND, _REDIS} and adaptations.GCS_STORAGE.applies():
        store.make_dirs(_folder(node_directory))
        os.environ.update({_KIND: "rocksdb", _PATH: _folder(node_directory)})


def without(env: Mapping[str, str], node_directory: str) -> dict[str, str]:
    """For the head's other processes: a job may start a Ray of its own."""
    is_ours = env.get(_PATH) == _folder(node_directory)
    return {name: value for name, value in env.items() if not (is_ours and name in (_KIND, _PATH))}


def is_on(gcs_env: Mapping[str, str]) -> bool:
    return _REDIS in gcs_env or gcs_env.get(_KIND, "memory") != "memory"


def erase(node_directory: str) -> None:
    shutil.rmtree(_folder(node_directory), ignore_errors=True)

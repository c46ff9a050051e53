"""The two steps in which Ray's launcher lets a provider complete a cluster file."""

from __future__ import annotations

from typing import Any

from ray_slots.config.reading import cluster, file
from ray_slots.config.reading.fleet import WRITTEN_KEY
from ray_slots.errors import ConfigError
from ray_slots.ray_compat import ray_launcher

_MISTAKES_KEY = "_mistakes"


def fill_out(config: dict[str, Any]) -> dict[str, Any]:
    try:
        return cluster.complete(config).config
    except ConfigError as error:
        # Ray would turn an exception into a warning, and then blame its own version. So this
        # passes Ray's schema, and carries the mistakes to `bootstrap`.
        provider = {"type": "external", _MISTAKES_KEY: error.mistakes}
        return {"cluster_name": "", "provider": provider, "cluster_synced_files": []}


def bootstrap(config: dict[str, Any]) -> dict[str, Any]:
    """Ray caches the result on disk, so nothing here may come from a host."""
    if mistakes := config["provider"].get(_MISTAKES_KEY):
        file.launched()  # It may find more, and it has the keys as the user wrote them.
        raise ConfigError(mistakes)
    ray_launcher.keep_config_cache_private()
    if WRITTEN_KEY in config["provider"]:
        return config
    return cluster.complete(config).config

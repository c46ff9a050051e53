"""A cluster file read from disk, with the mistakes that would stop Ray before it loads us."""

from __future__ import annotations

import json
import logging
import os
import shlex
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ray_slots.config.reading import cluster, document
from ray_slots.errors import ConfigError
from ray_slots.ray_compat import ray_launcher

logger = logging.getLogger(__name__)


def load(path: str, overrides: Mapping[str, Any] | None = None) -> cluster.Cluster:
    mistakes: list[str] = []
    return check({**document.read(path, mistakes), **(overrides or {})}, path, mistakes)


def check(config: dict[str, Any], path: str, found: Sequence[str] = ()) -> cluster.Cluster:
    mistakes = list(found)
    provider = config.get("provider")
    if isinstance(provider, dict) and provider.get("type") == "local" and "hosts" not in provider:
        command = f"ray-slots import-local {shlex.quote(path)} > new.yaml"
        raise ConfigError(
            [f"provider.type: this file is for Ray's `local` provider; run: {command}"]
        )
    mistakes += _crashes(config)
    try:
        json.dumps(config, sort_keys=True)
    except TypeError:
        mistakes.append(f"{path}: Ray crashes on a date, or a number as a key; put it in quotes")
    return cluster.complete(config, mistakes)


def launched() -> cluster.Cluster | None:
    """Under `ray up`, its file as `check` reads it. Ray hides some keys, and caches the rest."""
    if not (given := ray_launcher.launched_file()):
        return None
    if not os.path.isfile(given[0]):
        logger.warning("%s cannot be read twice, so a top-level `min_workers` is lost.", given[0])
        return None
    return load(*given)


def _crashes(config: dict[str, Any]) -> Iterator[str]:
    for key in cluster.SETUP_KEYS:
        if config.get(key) is None:
            yield f"{key}: Ray crashes if this is missing or empty; write `{key}: []`"
    if config.get("max_workers") is None:
        yield "max_workers: Ray crashes without it; set it to the number of slots"
    provider = config.get("provider")
    for key, value in {"type": "external", "module": cluster.MODULE}.items():
        if isinstance(provider, dict) and provider.get(key) != value:
            yield f"provider.{key}: Ray needs exactly `{key}: {value}` to load ray-slots"
    needed = ["available_node_types", "docker"]
    if "docker" in config:
        needed.append("file_mounts")
    if "available_node_types" not in config and config.keys() & set(cluster.OLDER_KEYS):
        needed += cluster.OLDER_KEYS
        if "head_node_type" in config:
            yield "head_node_type: with `head_node` or `worker_nodes`, Ray crashes; remove those"
    for key in needed:
        if key in config and not config[key] and config[key] != {}:
            yield f"{key}: Ray crashes if this is empty; remove the key"

"""Patches for a node's runtime_env agent: `pip` and `uv` environments, and the path of Python."""

from __future__ import annotations

import functools
import importlib
import json
import os
import shlex
from typing import IO, Any

from ray_slots.system import envvars, shared_builds

_PLUGINS = {"pip": "PipPlugin", "uv": "UvPlugin"}
_NODES_OWN_FOLDER = "RAY_RUNTIME_ENV_CREATE_WORKING_DIR"


def share_between_nodes() -> None:
    """Ray builds an environment once for each node, and a node here may last for one task."""
    for name, plugin in _PLUGINS.items():
        _share(getattr(importlib.import_module(f"ray._private.runtime_env.{name}"), plugin))


def _share(plugin: Any) -> None:
    own_path, build, delete = plugin._get_path_from_hash, plugin.create, plugin.delete_uri
    # Both by the hash that ends an environment's URI.
    folders: dict[str, str] = {}
    in_use: dict[str, IO[bytes]] = {}

    def path(self: Any, key: str) -> str:
        return folders.get(key) or str(own_path(self, key))

    async def create(self: Any, uri: str, runtime_env: Any, *rest: Any, **options: Any) -> int:
        build_it = functools.partial(build, self, uri, runtime_env, *rest, **options)
        prefix = os.environ.get(envvars.SHARED_ENVIRONMENTS)
        wanted = runtime_env.get(plugin.name)
        # What is installed from a job's working_dir changes with it, and may point into it.
        if not (prefix and wanted) or _NODES_OWN_FOLDER in json.dumps(wanted):
            return int(await build_it())
        key = os.path.basename(uri)
        folders[key] = f"{prefix}-{plugin.name}-{key[:16]}"
        in_use[key] = await shared_builds.use(folders[key], build_it)
        return shared_builds.size(folders[key])

    def delete_uri(self: Any, uri: str, *rest: Any, **options: Any) -> int:
        key = os.path.basename(uri)
        if key not in in_use:
            return int(delete(self, uri, *rest, **options))
        self._created_hash_bytes.pop(key, None)  # Or Ray would never build it again.
        with in_use.pop(key):
            return shared_builds.size(folders[key])

    plugin._get_path_from_hash, plugin.create, plugin.delete_uri = path, create, delete_uri


def quote_python() -> None:
    """Ray pastes a worker's Python into a shell command, which a space in its path would break."""
    context = importlib.import_module("ray._private.runtime_env.context").RuntimeEnvContext
    serialize = context.serialize

    def quoted(self: Any) -> Any:
        if os.path.isfile(self.py_executable):  # Otherwise it is a command, such as `uv run`.
            self.py_executable = shlex.quote(self.py_executable)
        return serialize(self)

    context.serialize = quoted

"""Patches for a node's runtime_env agent: environments, `working_dir`, and the path of Python."""

from __future__ import annotations

import asyncio
import fcntl
import functools
import glob
import importlib
import json
import os
import shlex
import shutil
from typing import IO, Any

from ray_slots.system import envvars, shared_builds, store, working_dirs

_PLUGINS = {"pip": "PipPlugin", "uv": "UvPlugin"}
_UNPACK_LOCK = ".unpack"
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


def keep_working_dirs() -> None:
    """Ray unpacks a `working_dir` in its node's folder, and what work saves there would go with
    the node. Here the host has one copy, as on plain Ray, and each node a link to it."""
    module = vars(importlib.import_module("ray._private.runtime_env.working_dir"))
    unpack, folder_in = module["download_and_unpack_package"], module["get_local_dir_from_uri"]
    in_use: dict[str, IO[bytes]] = {}  # Until the node ends.

    async def unpack_once(uri: str, nodes_own: str, *rest: Any, **options: Any) -> str:
        root = os.environ[envvars.WORKING_DIRS]
        folder, link = str(folder_in(uri, root)), str(folder_in(uri, nodes_own))
        store.make_dirs(root)
        if folder not in in_use:
            in_use[folder] = open(folder + working_dirs.IN_USE, "ab")  # noqa: SIM115
        await shared_builds.lock(in_use[folder], fcntl.LOCK_SH)
        with open(folder + _UNPACK_LOCK, "ab") as unpacking:
            await shared_builds.lock(unpacking, fcntl.LOCK_EX)
            if not (os.path.exists(folder + working_dirs.UNPACKED) and os.path.isdir(folder)):
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)  # Half unpacked.
                await unpack(uri, root, *rest, **options)
                store.write_private(folder + working_dirs.UNPACKED, b"")
                await asyncio.to_thread(working_dirs.remove_unchanged, f"{glob.escape(root)}/*")
            if not os.path.lexists(link):
                os.symlink(folder, link)
        return link

    module["download_and_unpack_package"] = unpack_once


def quote_python() -> None:
    """Ray pastes a worker's Python into a shell command, which a space in its path would break."""
    context = importlib.import_module("ray._private.runtime_env.context").RuntimeEnvContext
    serialize = context.serialize

    def quoted(self: Any) -> Any:
        if os.path.isfile(self.py_executable):  # Otherwise it is a command, such as `uv run`.
            self.py_executable = shlex.quote(self.py_executable)
        return serialize(self)

    context.serialize = quoted

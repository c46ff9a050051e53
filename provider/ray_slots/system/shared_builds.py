"""Folders that one process builds and many then use. Locks say who does which, so a death frees
what its process held."""

from __future__ import annotations

import asyncio
import fcntl
import glob
import os
import shutil
import time
from collections.abc import Awaitable, Callable
from typing import IO

from ray_slots.system import store

MOST_BYTES = 10 * 2**30  # Beyond this, those that nobody uses go, the least recently used first.
_OLDEST_S = 7 * 86400  # After ten days, systemd's cleaner may have taken files out of one.
_POLL_S = 0.1
# Beside each folder. The third has its size, and is there only while the folder is whole.
_USE_LOCK, _BUILD_LOCK, _SIZE = ".use", ".build", ".size"


async def use(folder: str, build: Callable[[], Awaitable[int]]) -> IO[bytes]:
    """The folder stays until the result is closed. `build` makes it, and returns its bytes."""
    root = os.path.dirname(folder)
    store.keep_from_cleaners(root)
    await asyncio.to_thread(_make_room, root)
    use_lock = open(folder + _USE_LOCK, "ab")  # noqa: SIM115
    try:
        await lock(use_lock, fcntl.LOCK_SH)
        os.utime(use_lock.name)
        with open(folder + _BUILD_LOCK, "ab") as build_lock:
            await lock(build_lock, fcntl.LOCK_EX)
            if not os.path.exists(folder + _SIZE):
                await asyncio.to_thread(shutil.rmtree, folder, ignore_errors=True)  # Half built.
                store.write_private(folder + _SIZE, str(await build()).encode())
                await asyncio.to_thread(_make_room, root)
    except BaseException:
        use_lock.close()
        raise
    return use_lock


def size(folder: str) -> int:
    return int(store.text(folder + _SIZE) or 0)


async def lock(file: IO[bytes], kind: int) -> None:
    while not store.try_lock(file.fileno(), kind):
        await asyncio.sleep(_POLL_S)


def _make_room(root: str) -> None:
    paths = sorted(glob.glob(f"{glob.escape(root)}/*{_USE_LOCK}"), key=os.path.getmtime)
    folders = [path.removesuffix(_USE_LOCK) for path in paths]
    total = sum(map(size, folders))
    for folder in filter(os.path.isdir, folders):
        with open(folder + _USE_LOCK, "ab") as use_lock:
            if store.try_lock(use_lock.fileno()) and (total > MOST_BYTES or _is_spoilt(folder)):
                total -= size(folder)
                store.remove(folder + _SIZE)
                shutil.rmtree(folder, ignore_errors=True)


def _is_spoilt(folder: str) -> bool:
    """Half built, or too old."""
    mark = folder + _SIZE
    return not os.path.exists(mark) or time.time() > os.path.getmtime(mark) + _OLDEST_S

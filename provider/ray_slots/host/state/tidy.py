"""Removing what interrupted programs and earlier versions have left in `state_dir`."""

from __future__ import annotations

import fcntl
import glob
import os
import shutil
import time

from ray_slots.system import log, programs, store

_AGE_S = 3600  # Anything newer may belong to a program that is still at work.
_LEFTOVERS = ("*.tmp", "slots/*/*.tmp", "slots/*/*/*.tmp", "private/*.tmp", "private/trial-*")


def _old(folder: str, pattern: str) -> list[str]:
    found = glob.glob(os.path.join(glob.escape(folder), pattern))
    return [path for path in found if time.time() - os.lstat(path).st_mtime > _AGE_S]


def run(state_dir: str, host_directory: str) -> None:
    with log.failure("tidy state_dir", OSError):
        for path in (path for pattern in _LEFTOVERS for path in _old(host_directory, pattern)):
            shutil.rmtree(path, ignore_errors=True)
            store.remove(path)
        for path in set(_old(state_dir, "code/*")) - {programs.CODE_DIR}:
            _remove_unless_locked(path)


def _remove_unless_locked(code_dir: str) -> None:
    descriptor = os.open(code_dir, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return  # A host program or a node is using it.
    else:
        shutil.rmtree(code_dir)
    finally:
        os.close(descriptor)

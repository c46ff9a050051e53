"""A host's copies of Ray's `working_dir`s. One in which anything was written is never removed."""

from __future__ import annotations

import glob
import os
import shutil

from ray_slots.system import store

# Beside each folder. The first is made when the folder is whole, and its users lock the second.
UNPACKED, IN_USE = ".unpacked", ".use"


def has_output(folder: str) -> bool:
    """False for a folder that is not one of these."""
    if not os.path.exists(folder + UNPACKED):
        return False
    unpacked_at = os.stat(folder + UNPACKED).st_mtime_ns
    for place, folders, files in os.walk(folder):
        folders[:] = [name for name in folders if name != "__pycache__"]
        for name in files:
            try:
                if os.lstat(os.path.join(place, name)).st_ctime_ns > unpacked_at:
                    return True
            except FileNotFoundError:  # Somebody is at work there.
                return True
    return False


def remove_unchanged(pattern: str) -> None:
    """Of the folders that match it, those that no node is using."""
    for lock_path in glob.glob(pattern + IN_USE):
        folder = lock_path.removesuffix(IN_USE)
        with open(lock_path, "ab") as lock:
            if store.try_lock(lock.fileno()) and os.path.isdir(folder) and not has_output(folder):
                store.remove(folder + UNPACKED)
                shutil.rmtree(folder, ignore_errors=True)

"""Each preload's folder: whether it has a keeper, what that last said, and when it was used."""

from __future__ import annotations

import contextlib
import fcntl
import glob
import os
import shutil
from collections.abc import Collection
from dataclasses import replace
from typing import BinaryIO

from ray_slots.model.preloads import PreloadStatus
from ray_slots.protocol import paths, records
from ray_slots.protocol.codec import digest
from ray_slots.system import envvars, procs, store

SCOPE_PREFIX = "preload/"
TIDY_S = 2.0  # For a preload that is ending to remove what its imports have made.


class PreloadFolder:
    def __init__(self, host_directory: str, name: str) -> None:
        self.name = name
        self.path = os.path.join(root(host_directory), name)
        self.scope = f"{SCOPE_PREFIX}{digest(self.path)}"  # Marks its processes, names its socket.
        self.last_use = os.path.join(self.path, "used")  # Holds the reason for a fresh start.
        self.reload_marker = os.path.join(self.path, "reload")  # It is loaded anew if this changes.
        self._keeper = os.path.join(self.path, "keeper")
        self._status = os.path.join(self.path, "status.json")

    def appoint(self, version: str) -> BinaryIO:
        """The file for a new keeper to hold. An earlier one ends when its own has gone."""
        store.write_private(self._keeper, version.encode())
        file = open(self._keeper, "rb")  # noqa: SIM115
        fcntl.flock(file, fcntl.LOCK_EX)
        return file

    def kept_version(self) -> str | None:
        """None if it has no living keeper."""
        with contextlib.suppress(FileNotFoundError), open(self._keeper) as file:  # It had none.
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read()
        return None

    def dismiss(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)

    def publish(self, status: PreloadStatus) -> None:
        store.write_private(self._status, records.dumps(status))

    def status(self) -> PreloadStatus | None:
        status = None
        with contextlib.suppress(records.Damaged, FileNotFoundError):  # Or it was never used.
            if self.kept_version() and (status := records.load(PreloadStatus, self._status)):
                used_at, why = os.path.getmtime(self.last_use), store.text(self.last_use)
                return replace(status, used_at=used_at, started_fresh=why)
        return status


def root(host_directory: str) -> str:
    return os.path.join(host_directory, paths.PRELOADS)


def folders(host_directory: str) -> list[PreloadFolder]:
    found = glob.glob(os.path.join(glob.escape(root(host_directory)), "*"))
    return [PreloadFolder(host_directory, os.path.basename(path)) for path in sorted(found)]


def statuses(host_directory: str) -> tuple[PreloadStatus, ...]:
    return tuple(filter(None, (folder.status() for folder in folders(host_directory))))


def reload(host_directory: str, names: Collection[str], token: str) -> None:
    for folder in folders(host_directory):
        if folder.name in names and store.text(folder.reload_marker) != token:
            store.write_private(folder.reload_marker, token.encode())


def end_all(host_directory: str) -> None:
    """Their forks belong to nodes, and are left alone. Those in containers end with these."""
    for folder in folders(host_directory):
        procs.end(procs.tracker(envvars.SCOPE, folder.scope, folder.scope), TIDY_S)
        folder.dismiss()

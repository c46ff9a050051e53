"""Copying the cluster's mounted files into a container, where they belong to the image's user."""

from __future__ import annotations

import json
import os
import shlex
from collections.abc import Sequence
from typing import TypeVar

from ray_slots.host.container.engine import Engine
from ray_slots.host.container.lifecycle import RunningContainer, RunningContainers
from ray_slots.model.spec import HostSettings
from ray_slots.protocol import contained, control, copying, paths
from ray_slots.protocol.messages import Handlers, Request
from ray_slots.system import store
from ray_slots.system.errors import HostError
from ray_slots.system.files import Files

PIECE_S = 600.0
_TURN_S = 3600.0
R = TypeVar("R")


class Filling:
    def __init__(self, settings: HostSettings, name: str) -> None:
        self._settings = settings
        self._name = name
        self._socket = RunningContainers(settings).socket(name)
        self._notes = os.path.join(RunningContainers(settings).folder(name), "files")
        self._heads_path = os.path.join(paths.host_dir(settings), paths.CONTAINERS, "head")

    def _note(self, name: str) -> str:
        return os.path.join(self._notes, name)

    def has_head(self, running: RunningContainer) -> bool:
        """Whether the head is in it, whose files the other containers follow."""
        return store.text(self._heads_path) == running.id

    def for_head(self, running: RunningContainer, targets: Sequence[str]) -> None:
        with store.locked(self._notes, _TURN_S):
            store.write_private(self._heads_path, running.id.encode())
            store.remove(self._note("followed"))
            self._copy(running.engine, paths.HEADS_FILES, targets)

    def for_worker(self, running: RunningContainer, targets: Sequence[str]) -> None:
        """Once for each container. After that, `follow` keeps it up to date."""
        followed = json.dumps([running.id, running.engine, targets])
        if not targets or self.has_head(running):
            return
        with store.locked(self._notes, _TURN_S):
            if store.text(self._note("followed")) != followed or self._is_behind():
                self._copy(running.engine, paths.WORKERS_FILES, targets)
                store.write_private(self._note("followed"), followed.encode())

    def follow(self) -> None:
        with store.locked(self._notes, _TURN_S):
            if followed := store.text(self._note("followed")):
                _, engine, targets = json.loads(followed)
                self._copy(engine, paths.WORKERS_FILES, targets)

    def _synced(self) -> str:
        return store.text(os.path.join(paths.host_dir(self._settings), paths.SYNCED))

    def _is_behind(self) -> bool:
        return store.text(self._note("synced")) != self._synced()

    def _inside(self, request: Request[R], /) -> R:
        return control.ask(self._socket, request, PIECE_S)

    def _copy(self, engine: str, whose: str, targets: Sequence[str]) -> None:
        here, synced = Handlers(), self._synced()
        copying.serve(here, Files())
        for target in targets:
            source = paths.staged(paths.host_dir(self._settings), whose, target)
            if not os.path.exists(source):
                continue  # One of `cluster_synced_files`, which need not exist yet.
            is_folder = os.path.isdir(source)
            try:
                self._make(engine, target if is_folder else os.path.dirname(target) or ".")
                copying.copy(
                    here.answer, self._inside, f"{source}/" if is_folder else source, target, [], []
                )
            except (OSError, HostError) as error:
                raise HostError(
                    f"{target} cannot be copied into the container ({error}); choose a path that"
                    " is new, or that the image's user can write"
                ) from None
        store.write_private(self._note("synced"), synced.encode())

    def _make(self, engine: str, folder: str) -> None:
        """As a mount would: also where the image's user could not."""
        missing = self._inside(contained.MakeFolders([folder]))
        for path in missing.folders:
            make = ["sh", "-c", 'mkdir -p "$0" && chown "$1" "$0"', path, missing.owner]
            Engine(engine, self._settings).call(shlex.join(["exec", "--user=0", self._name, *make]))

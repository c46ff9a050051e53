"""Cordons and quarantines. They belong to the GPU, so every cluster in a `state_dir` obeys them."""

from __future__ import annotations

import os
from dataclasses import dataclass, replace
from typing import Any

from ray_slots.core.model import Hold
from ray_slots.host import store
from ray_slots.host.changes import announce


@dataclass(frozen=True)
class Marks:
    cordon: Hold | None = None
    quarantine: Hold | None = None
    accepted_ecc_errors: int = 0  # The count at which an operator released the GPU.


class Holds:
    def __init__(self, state_dir: str) -> None:
        self._state_dir = state_dir
        self._directory = os.path.join(state_dir, "gpus")

    def read(self, key: str) -> Marks:
        path = os.path.join(self._directory, f"{key}.json")
        try:
            return store.load(Marks, path) or Marks()
        except store.Damaged:
            # It may have held a cordon, and an operator's word is not dropped by accident.
            return Marks(cordon=Hold("cordon", f"{path} is damaged", "ray-slots", 0))

    def update(self, key: str, **changes: Any) -> None:
        with store.locked(self._directory):
            before = self.read(key)
            after = replace(before, **changes)
            path = os.path.join(self._directory, f"{key}.json")
            if after == before:
                return
            if after == Marks():
                os.unlink(path)
            else:
                store.write_private(path, store.dumps(after), durable=True)
        announce(self._state_dir)

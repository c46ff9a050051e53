"""Where a preload's imports came from, and whether another path would lead to the same places."""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Collection, Sequence
from importlib.machinery import PathFinder
from typing import Any

from ray_slots.host.preload.spec import CannotFork

_AT_START = ("sitecustomize", "usercustomize")


def _origin(name: str, path: Sequence[str]) -> tuple[str, ...]:
    spec = PathFinder.find_spec(name, path)
    if not spec:
        return ()
    if spec.origin:
        return (os.path.normpath(spec.origin),)
    # A namespace's own list would work itself out again, from the real `sys.path`.
    places = (os.path.abspath(os.path.join(entry, name)) for entry in path)
    return tuple(dict.fromkeys(filter(os.path.isdir, places)))


def _offers(names: Collection[str], path: Sequence[str]) -> dict[str, list[tuple[str, str]]]:
    """The files and folders that each name might mean. It is far quicker than asking Python."""
    found: dict[str, list[tuple[str, str]]] = {}
    for entry in dict.fromkeys(path):
        try:
            listed = sorted(os.listdir(entry or "."))
        except NotADirectoryError:  # An archive.
            listed = list(names)
        except OSError:
            continue
        for each in listed:
            if (name := each.partition(".")[0]) in names:
                found.setdefault(name, []).append((entry, each))
    return found


class Origins:
    """On `sys.meta_path`, it hears of each import, also of those that find nothing."""

    def __init__(self) -> None:
        self._names = {*_AT_START, *(name.partition(".")[0] for name in sys.modules)}
        self._rays: set[str] = set()  # Those that a fresh worker too imports before its job's.
        self._borrowed: list[str] = []
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        self._names.add(name.partition(".")[0])

    def ray_is_imported(self) -> None:
        self._rays = set(self._names)

    def borrow(self, module: str, folders: Sequence[str]) -> None:
        """If the module is not on the path, add the first of these folders that has it."""
        name = module.partition(".")[0]
        if name not in sys.modules and not _origin(name, sys.path):
            having = [folder for folder in folders if _origin(name, [folder])][:1]
            self._borrowed += having
            sys.path += having

    def stop(self) -> None:
        sys.meta_path.remove(self)
        self._names -= {"__main__", *sys.builtin_module_names}
        self._path = list(sys.path)
        self._offers = _offers(self._names, self._path)
        self._origins = {name: _origin(name, self._path) for name in self._names}
        for folder in self._borrowed:
            sys.path.remove(folder)

    def _moved(self, names: Collection[str], path: Sequence[str]) -> dict[str, tuple[str, ...]]:
        importlib.invalidate_caches()
        offers = _offers(names, path)
        doubtful = (name for name in sorted(names) if offers.get(name) != self._offers.get(name))
        now = {name: _origin(name, path) for name in doubtful}
        return {name: origin for name, origin in now.items() if origin != self._origins[name]}

    def changed(self) -> str | None:
        """A module that has been installed or removed since."""
        return next(iter(self._moved(self._names, self._path)), None)

    def fit_to(self, path: Sequence[str], jobs_folders: Sequence[str]) -> None:
        """In a fork that has this path. Its job's folders will be put before that."""
        moved = self._moved(self._names & self._rays, path)
        moved.update(self._moved(self._names - self._rays, [*jobs_folders, *path]))
        borrowed = tuple(os.path.join(folder, "") for folder in self._borrowed)
        for name, origin in moved.items():
            was = self._origins[name]
            if origin:
                what = f"the preloaded {was[0]}" if was else "a module that the preload lacked"
                raise CannotFork(f"its own {origin[0]} shadows {what}")
            if not was[0].startswith(borrowed):
                raise CannotFork(f"its path does not have the preloaded {was[0]}")
        for name in [name for name in sys.modules if name.partition(".")[0] in moved]:
            del sys.modules[name]  # A fresh process could not import it, so nor can this one.

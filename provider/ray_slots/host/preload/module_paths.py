"""Where a preload's modules came from, and handing the user's own to the program that asks."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

from ray_slots.host.preload import callers
from ray_slots.system import import_hooks


def origin(name: str, path: Sequence[str]) -> str:
    """The file of that module, or nothing. A namespace has its first folder."""
    top, _, rest = name.partition(".")
    if not (spec := PathFinder.find_spec(top, path)):
        return ""
    # A namespace's own list would work itself out again, from the real `sys.path`.
    folders = [
        os.path.abspath(folder)
        for entry in path
        if os.path.isdir(folder := os.path.join(entry, top))
    ]
    return origin(rest, folders) if rest else os.path.abspath(spec.origin or folders[0])


class ModulePaths:
    """On `sys.meta_path`, it hears of each import, also of those that find nothing."""

    def __init__(self) -> None:
        self._names = {"sitecustomize", "usercustomize"}
        self._rays: set[str] = set()  # Those that a fresh worker too imports before its job's.
        self._borrowed: list[str] = []
        sys.meta_path.insert(0, self)

    def find_spec(self, name: str, *_: Any, **__: Any) -> None:
        self._names.add(name.partition(".")[0])

    def ray_is_imported(self) -> None:
        self._earlier = set(sys.modules)
        self._names |= {name.partition(".")[0] for name in sys.modules}
        self._rays = set(self._names)

    def borrow(self, module: str, folders: Sequence[str]) -> None:
        """If the module is not on the path, add the first of these folders that has it."""
        name = module.partition(".")[0]
        if name not in sys.modules and not origin(name, sys.path):
            having = [folder for folder in folders if origin(name, [folder])][:1]
            self._borrowed += having
            sys.path += having

    def stop(self) -> None:
        sys.meta_path.remove(self)
        self.path = list(sys.path)
        names = self._names - {"__main__", *sys.builtin_module_names}
        self._origins = {name: origin(name, self.path) for name in sorted(names)}
        found = {name: at for name, at in self._origins.items() if at and name not in self._rays}
        self._own = {name for name, at in found.items() if not callers.is_installed(at)}
        for folder in self._borrowed:
            sys.path.remove(folder)

    def obstacle(
        self, path: Sequence[str], jobs_folders: Sequence[str] = (), own: bool = False
    ) -> str | None:
        """Whether that path leads elsewhere. A job's folders will be put before it."""
        PathFinder.invalidate_caches()
        offered = set(self._own)
        for entry in () if own else {*jobs_folders, *path, *self.path}:
            with contextlib.suppress(OSError):  # It has no modules.
                if not (callers.is_installed(entry) and entry in path and entry in self.path):
                    offered |= {
                        file_name.partition(".")[0] for file_name in os.listdir(entry or ".")
                    }
        for name in sorted(offered & self._origins.keys()):
            was = self._origins[name]
            now = origin(name, path if name in self._rays else [*jobs_folders, *path])
            if now and now != was:
                what = f"the preloaded {was}" if was else "a module that the preload lacked"
                return f"its own {now} shadows {what}"
            if was and not now and name not in self._own:
                return f"its path does not have the preloaded {was}"
        return None

    def hold_back(self, accepts: Callable[[], bool]) -> None:
        """In a fork. The program may yet change what the user's own modules have read.

        So they leave `sys.modules` until it imports one, and come back only if it `accepts` them.
        """
        own = [n for n in sys.modules.keys() - self._earlier if n.partition(".")[0] in self._own]
        held = {name: sys.modules.pop(name) for name in own}
        if held:
            sys.meta_path.insert(0, _HeldBack(held, accepts))


class _HeldBack:
    def __init__(self, modules: dict[str, ModuleType], accepts: Callable[[], bool]) -> None:
        self._modules, self._accepts = modules, accepts

    def find_spec(self, name: str, path: Any = None, *_: Any) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in self._modules else None
        if not (spec and spec.origin):  # A namespace executes nothing. Its modules are asked for.
            return None
        spec.loader = import_hooks.Loader(spec.loader, self._execute)  # type: ignore[assignment]
        return spec

    def _execute(self, plainly: Callable[[], None]) -> None:
        modules, self._modules = self._modules, {}
        if modules and self._accepts():
            sys.modules.update(modules)  # Python returns what it then finds there.
        else:
            plainly()

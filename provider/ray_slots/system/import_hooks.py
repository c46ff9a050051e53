"""Doing something when a module is first imported."""

from __future__ import annotations

import importlib.util
import sys
import threading
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _ImportWatcher:
    def __init__(self, name: str, action: Callable[[], None]) -> None:
        self._name, self._action = name, action
        self._asking = threading.local()

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name != self._name or vars(self._asking):
            return None
        self._asking.others = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            del self._asking.others
        if spec and spec.loader:
            spec.loader = Loader(spec.loader, self._execute)  # type: ignore[assignment]
        return spec

    def _execute(self, plainly: Callable[[], None]) -> None:
        plainly()
        self._action()


class Loader:
    """Stands in for one import. The module itself sees only its real loader."""

    def __init__(self, real: Any, execute: Callable[[Callable[[], None]], None]) -> None:
        self._real, self._execute = real, execute

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__
        module.__loader__ = module.__spec__.loader = self._real
        self._execute(lambda: self._real.exec_module(module))


def after(name: str, action: Callable[[], None]) -> None:
    """Run `action` before any importer gets the module, or now if one has it already."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _ImportWatcher(name, action))

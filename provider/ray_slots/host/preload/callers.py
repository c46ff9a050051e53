"""Whose code is running during a preload's imports: the user's own, or a library's."""

from __future__ import annotations

import inspect
import os
import sys
import traceback
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

_STANDARD = os.path.dirname(os.__file__) + os.sep
named: set[str] = set()  # The modules under `preload`.


class Caller(NamedTuple):
    module: str
    place: str = ""
    is_own: bool = False
    is_standard: bool = False
    is_import: bool = False  # It is a module's top level.


def is_installed(path: str) -> bool:
    return f"{path}/".startswith(_STANDARD) or "-packages/" in f"{path}/"


def stack(top: FrameType | None = None) -> list[Caller]:
    """The innermost first, without this package's frames and those of generated code."""
    found = []
    for frame, line in traceback.walk_stack(top or inspect.currentframe()):
        module, code = str(frame.f_globals.get("__name__")), frame.f_code
        path = code.co_filename
        is_standard = path.startswith(("<frozen", _STANDARD)) and "-packages/" not in path
        if is_standard or not (path.startswith("<") or module.startswith("ray_slots.")):
            is_named = module in named and not path.endswith("__init__.py")
            is_own = not is_standard and (is_named or not is_installed(path))
            place = f"{module} ({path}, line {line})"
            found.append(Caller(module, place, is_own, is_standard, code.co_name == "<module>"))
    return [*found, Caller("?", "a thread", is_import=True)]


def importer(top: FrameType | None = None) -> Caller:
    """The module that is being imported."""
    return next(frame for frame in stack(top) if frame.is_import)


def caller() -> Caller:
    """Whoever has called, through any functions of the standard library."""
    return next(frame for frame in stack() if frame.is_import or not frame.is_standard)


class Spy:
    """Stands for a function, and tells of its calls. A module may keep it after `remove`."""

    def __init__(self, owner: object, name: str, tell: Callable[..., object]) -> None:
        self._owner, self._name, self._real = owner, name, getattr(owner, name)
        self._tell: Callable[..., object] | None = tell
        setattr(owner, name, self)

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        result = self._real(*arguments, **options)
        if self._tell:
            self._tell(result, *arguments, *options.values())
        return result

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)

    def __eq__(self, other: object) -> bool:
        return other is self or bool(other == self._real)

    def __hash__(self) -> int:
        return hash(self._real)

    def __reduce__(self) -> Any:
        return getattr, (sys.modules[getattr(self._owner, "__name__", "")], self._name)

    def remove(self) -> None:
        self._tell = None
        if getattr(self._owner, self._name) is self:
            setattr(self._owner, self._name, self._real)

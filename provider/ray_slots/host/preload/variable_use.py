"""Watches what a preload's imports read of its environment and its command line."""

from __future__ import annotations

import collections
import os
import sys
import weakref
from collections.abc import Iterator, Mapping
from types import ModuleType
from typing import Any

from ray_slots.host.preload import callers
from ray_slots.policy import forking
from ray_slots.ray_compat import workers

_PLUMBING = ("os", "collections.abc", "_collections_abc")
_BYSTANDERS = ("subprocess", "ctypes.util", "uuid")  # They copy it for a program that they run.
_TORCH, _ASK_NVML = "torch.cuda", "PYTORCH_NVML_BASED_CUDA_CHECK"
_LIST_READS = ("__iter__", "__len__", "__contains__", "__add__", "__repr__", "index", "copy")


class _Copied(str):
    """A value that can be looked for later, to see whether a copy of the environment was kept."""


def _reader() -> str:
    return next(frame.module for frame in callers.stack() if frame.module not in _PLUMBING)


class Variables:
    def __init__(self, env: Mapping[str, str], has_libraries: bool) -> None:
        self.use = use = forking.VariableUse(env, has_libraries)
        self.read_for_own: set[str] = set()  # While one of the user's modules was being imported.
        self._copies: weakref.WeakValueDictionary[str, _Copied] = weakref.WeakValueDictionary()
        self._scans: dict[str, collections.deque[str]] = {}  # By reader: the names to come.
        self._plain: Any = type(os.environ)
        plain, watcher = self._plain, self

        class Watched(plain):  # type: ignore[misc,valid-type]
            def __getitem__(self, name: Any) -> Any:
                return watcher._read(self, name)

            def __setitem__(self, name: Any, value: Any) -> None:
                plain.__setitem__(self, name, value)
                use.changes[os.fsdecode(name)] = os.fsdecode(value)

            def __delitem__(self, name: Any) -> None:
                plain.__delitem__(self, name)
                use.changes[os.fsdecode(name)] = None

            def __iter__(self) -> Iterator[Any]:
                names = list(plain.__iter__(self))
                if (reader := _reader()) not in _BYSTANDERS:
                    watcher._scans[reader] = collections.deque(map(os.fsdecode, names))
                    use.scanners[reader] = use.scanners.get(reader) or callers.importer().is_own
                return iter(names)

        os.environ.__class__ = os.environb.__class__ = Watched

    def _read(self, environ: object, key: Any) -> Any:
        name, reader = os.fsdecode(key), _reader()
        if (name, reader) == (_ASK_NVML, _TORCH):
            return "1"  # Or `torch.cuda.is_available()` would initialise CUDA.
        if (scan := self._scans.get(reader)) and scan[0] == name:
            scan.popleft()
            if key == forking.GPUS:
                return self._copies.setdefault(
                    reader, _Copied(self._plain.__getitem__(environ, key))
                )
        elif not (reader in _BYSTANDERS or reader.startswith(workers.READ_AGAIN)):
            # Before CUDA is initialised, PyTorch asks only how many GPUs there are.
            noted = forking.GPU_COUNT if (name, reader) == (forking.GPUS, _TORCH) else name
            if name not in self.use.changes:
                self.use.readers.setdefault(noted, reader)
                if callers.importer().is_own:
                    self.read_for_own.add(noted)
        return self._plain.__getitem__(environ, key)

    def note_program(self) -> None:
        """One is being started, and may read any variable."""
        if (caller := callers.caller()).is_own:
            self.use.scanners[f"a program that {caller.place} ran"] = True

    def stop(self) -> None:
        os.environ.__class__ = os.environb.__class__ = self._plain
        self.use.scanners.update(dict.fromkeys(self._copies, True))


class Arguments:
    """It becomes the process's `sys.argv` and `__main__`."""

    def __init__(self, argv: list[str]) -> None:
        self.use = use = forking.ArgumentUse(argv)
        self._is_watching = True

        def note(part: object = None) -> None:
            if self._is_watching and part != 0:
                use.reader = use.reader or callers.caller().place
            is_own = self._is_watching and part in (0, None) and callers.importer().is_own
            if is_own and _reader() != "argparse":  # That wants the name only for its help.
                use.name_reader = use.name_reader or callers.caller().place

        def main_file(_: object) -> str:
            note(0)
            return path

        def watched(method: str) -> Any:
            def read(words: list[str], *given: Any) -> Any:
                note(given[0] if method == "__getitem__" else None)
                return getattr(list, method)(words, *given)

            return read

        methods = {name: watched(name) for name in ("__getitem__", *_LIST_READS)}
        self.argv = sys.argv = type("list", (list,), methods)(argv)
        path = os.path.abspath(argv[0])
        file = property(main_file)
        self._main = sys.modules["__main__"]  # So that it is not torn down while it runs.
        sys.modules["__main__"] = type("module", (ModuleType,), {"__file__": file})("__main__")

    def stop(self) -> None:
        self._is_watching = False
        self.left = list(sys.argv)
        if self.left != self.use.argv:
            self.use.reader = self.use.name_reader = "an import that changed `sys.argv`"

    def take(self, argv: list[str]) -> None:
        """In a fork. A module may have kept the list."""
        sys.argv = list(self.left if argv == self.use.argv else argv)
        self.argv[:] = sys.argv

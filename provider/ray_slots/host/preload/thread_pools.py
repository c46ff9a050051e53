"""Thread pools do not survive a fork. So the imports get one thread, and a fork has its own."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from typing import Any

from ray_slots.host.preload import callers
from ray_slots.policy.forking import THREAD_COUNTS
from ray_slots.system import import_hooks, store

_OPEN_MP, _MKL, _OPEN_BLAS = THREAD_COUNTS
_LIBRARY = re.compile(r"(?m)/\S*/lib(?:[gi]?omp|mkl_rt|(?:scipy_)?openblas)[^/\s]*$")
_SETTERS = {
    "omp_set_num_threads": _OPEN_MP,
    "MKL_Set_Num_Threads": _MKL,
    **{
        f"{prefix}openblas_set_num_threads{suffix}": _OPEN_BLAS
        for prefix in ("", "scipy_")
        for suffix in ("", "64_")
    },
}


def _libraries() -> set[str]:
    return set(_LIBRARY.findall(store.text("/proc/self/maps")))


class ThreadPools:
    """Make this before the imports."""

    def __init__(self) -> None:
        for name in THREAD_COUNTS:
            os.putenv(name, "1")  # For compiled code alone.
        self._setters: list[tuple[Any, str]] = []
        self._held_back: set[str] | None = None  # The libraries that have seen that 1.
        self._spies: list[callers.Spy] | None = []
        self._torch_is_told = False
        import_hooks.after("torch", self._watch_torch)

    def _watch_torch(self) -> None:
        def told(*_: object) -> None:
            self._torch_is_told = True

        if self._spies is not None:
            self._spies.append(callers.Spy(sys.modules["torch"], "set_num_threads", told))

    def note_variable(self, name: bytes) -> None:
        """A module is setting it. Libraries that are loaded after this follow the module."""
        if os.fsdecode(name) in THREAD_COUNTS and self._held_back is None:
            self._held_back = _libraries()
            self._torch_is_told |= "torch" not in sys.modules

    def stop(self) -> None:
        for spy in self._spies or ():
            spy.remove()
        self._spies, torch = None, sys.modules.get("torch")
        for path in _libraries() if self._held_back is None else self._held_back:
            library = ctypes.CDLL(path)
            having = (name for name in _SETTERS if hasattr(library, name))
            self._setters += [(library[name], _SETTERS[name]) for name in having]
        if torch:
            own = torch.get_num_threads() if self._torch_is_told else None
            self._setters.append((lambda count: torch.set_num_threads(own or count), _MKL))

    def release(self, count_comes_later: bool) -> None:
        """In a fork. Ray sets the count only when a worker gets its first task."""
        for name in THREAD_COUNTS:
            if name in os.environ:
                os.putenv(name, os.environ[name])
            else:
                os.unsetenv(name)
        if self._setters and count_comes_later:
            self._await_count()
        else:
            self._apply()

    def _await_count(self) -> None:
        plain: Any = type(os.environ)
        apply = self._apply

        class Awaiting(plain):  # type: ignore[misc]
            def __setitem__(self, name: str, value: str) -> None:
                plain.__setitem__(self, name, value)
                if name == _OPEN_MP:
                    os.environ.__class__ = plain
                    apply()

        os.environ.__class__ = Awaiting

    def _apply(self) -> None:
        for setter, name in self._setters:
            given = (os.environ.get(name) or os.environ.get(_OPEN_MP, "")).partition(",")[0]
            setter((int(given) if given.isdecimal() else 0) or len(os.sched_getaffinity(0)))

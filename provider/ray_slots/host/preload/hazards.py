"""What an import can leave behind that a fork would lose, or that two forks would share."""

from __future__ import annotations

import contextlib
import fcntl
import gc
import os
import re
import signal
import socket
import stat
import sys
import threading
import time

from ray_slots.host.devices import cuda_guard
from ray_slots.host.preload import callers
from ray_slots.system import procs, store

_SETTLE_S = 3.0
_RESTARTS_ITSELF = "jemalloc_bg_thd"  # Arrow's allocator.
LATER = "do that in the actor or the service, not at import"


class Hazards:
    """Make this before the imports."""

    def __init__(self, tracer: int) -> None:
        self._tracer = tracer
        self._harmless = {*_descriptors(), *_threads()}
        self._files: list[tuple[int, int]] = []

    def note_library(self, name: object) -> None:
        """NVML keeps a thread and some descriptors for good, which programs that fork all bear."""
        if cuda_guard.NVML in str(name) and cuda_guard.NVML not in self._harmless:
            self._harmless.add(cuda_guard.NVML)
            before = {*_descriptors(), *_threads()}
            cuda_guard.start_nvml()
            self._harmless |= {*_descriptors(), *_threads()} - before

    def lost_by_a_fork(self) -> str | None:
        """What the last import has done, with the remedy."""
        _tidy_known_libraries()
        deadline = time.monotonic() + _SETTLE_S
        while (found := self._lost()) and time.monotonic() < deadline:
            gc.collect()
            time.sleep(0.1)
        return found and f"{found}; {LATER}"

    def _open_files(self) -> dict[int, str]:
        return {n: name for n, name in _descriptors() if (n, name) not in self._harmless}

    def _lost(self) -> str | None:
        pythons = {str(thread.native_id): thread.name for thread in threading.enumerate()}
        others = _threads() - self._harmless
        names = {pythons.get(n) or store.text(f"/proc/self/task/{n}/comm").strip() for n in others}
        if names := names - {_RESTARTS_ITSELF}:
            return f"leaves threads running ({', '.join(sorted(names))})"
        if children := procs.Tree().below([os.getpid()], None, [self._tracer]):
            return f"leaves a process running ({procs.command_line(min(children))[:80]})"
        if signal.getitimer(signal.ITIMER_REAL)[0]:
            return "sets an alarm"
        for number, name in self._open_files().items():
            if "\nlock:" in store.text(f"/proc/self/fdinfo/{number}"):
                return f"keeps a lock on {name}"
            if name.startswith("socket:") and not _is_own_pair(number):
                return "leaves a socket open"
        return None

    def stop(self) -> str | None:
        """What no two forks may share."""
        shared = None
        for number, name in self._open_files().items():
            info = os.fstat(number)
            if stat.S_ISREG(info.st_mode) and info.st_nlink and name.startswith("/"):
                self._files.append((number, os.lseek(number, 0, os.SEEK_CUR)))
            elif not (stat.S_ISDIR(info.st_mode) or stat.S_ISCHR(info.st_mode)):
                shared = f"an import leaves {name} open"
        if re.search(r"(?m)^\S+ rw.s .*\(deleted\)$", store.text("/proc/self/maps")):
            shared = "an import makes shared memory, or a `multiprocessing` lock"
        return shared

    def reopen_files(self) -> None:
        """In a fork, which would otherwise share its place in each with all the others."""
        for number, place in self._files:
            own = os.open(f"/proc/self/fd/{number}", fcntl.fcntl(number, fcntl.F_GETFL))
            os.lseek(own, place, os.SEEK_SET)
            os.dup2(own, number, os.get_inheritable(number))
            os.close(own)


def who_wants_cuda() -> str:
    """While that import is under way: its library and line, and the way round."""
    top = sys._current_frames()[threading.main_thread().ident or 0]
    importer, modules = callers.importer(top), [frame.module for frame in callers.stack(top)]
    library = importer.module.partition(".")[0]
    if any(module.startswith("jax") for module in modules):
        remedy = "JAX does that for its first array, so keep arrays in NumPy at import"
    elif importer.is_own:
        remedy = "load weights on the CPU, and leave CUDA calls to the actor or the service"
    else:
        remedy = (
            f"if you do not need {library}, uninstall it, or put `sys.modules[{library!r}] = None`"
            " above your imports; otherwise import it only in the actor or the service"
        )
    return f"{importer.place} initialises CUDA at import; {remedy}"


def _descriptors() -> set[tuple[int, str]]:
    found = set()
    for number in os.listdir("/proc/self/fd"):
        with contextlib.suppress(OSError):  # It was the listing's own.
            found.add((int(number), os.readlink(f"/proc/self/fd/{number}")))
    return found


def _threads() -> set[str]:
    return set(os.listdir("/proc/self/task"))


def _is_own_pair(number: int) -> bool:
    """Whether it is one end of a `socketpair`, such as an event loop has."""
    with socket.socket(fileno=os.dup(number)) as copy, contextlib.suppress(OSError):  # No peer.
        return copy.family == socket.AF_UNIX and not (copy.getsockname() or copy.getpeername())
    return False


def _tidy_known_libraries() -> None:
    """Nearly every model's loading leaves these, and both libraries make them again on demand."""
    if tqdm := sys.modules.get("tqdm.std"):
        classes = [tqdm.tqdm]
        for found_class in classes:
            classes += found_class.__subclasses__()
            if monitor := vars(found_class).get("monitor"):
                monitor.exit()
            if "_lock" in vars(found_class):
                del found_class._lock
        if "mp_lock" in vars(tqdm.TqdmDefaultWriteLock):
            del tqdm.TqdmDefaultWriteLock.mp_lock
    if hub := sys.modules.get("huggingface_hub.utils._http"):
        for name in {"close_session", "reset_sessions"} & vars(hub).keys():
            getattr(hub, name)()

"""Which files a preload's imports have used, and whether they are still the same."""

from __future__ import annotations

import contextlib
import os
import pickle
import signal
import stat
import sys
import tempfile
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import Any, Optional

from ray_slots.host.preload import callers
from ray_slots.system import file_trace, procs, store
from ray_slots.system.file_trace import AccessKind, FileAccess

Stamp = Optional[tuple[int, ...]]
_END = "/ray-slots/end-of-imports"  # The tracer stops when it sees this looked for.
_NOT_FILES, _BYTECODE = ("/proc/", "/sys/", "/dev/"), "__pycache__"
_CUDA_DEVICE = "/dev/nvidia-uvm"
_FINDERS = ("importlib", "pkgutil", "pkg_resources")


def stamp(path: str) -> Stamp:
    try:
        info = os.stat(path)
    except OSError:
        return None
    is_plain = stat.S_ISREG(info.st_mode)
    return (info.st_ino, info.st_size, info.st_mtime_ns, info.st_ctime_ns)[: 4 if is_plain else 1]


def _listing(path: str, known: tuple[int, set[str]] = (0, set())) -> tuple[int, set[str]]:
    try:
        changed_at = os.stat(path).st_ctime_ns
        return known if changed_at == known[0] else (changed_at, {*os.listdir(path)} - {_BYTECODE})
    except OSError:
        return 0, set()


@dataclass
class FileUse:
    stamps: dict[str, Stamp] = field(default_factory=dict)  # From just before the first use.
    relative: dict[str, Stamp] = field(default_factory=dict)
    listings: dict[str, tuple[int, set[str]]] = field(default_factory=dict)
    written: set[str] = field(default_factory=set)
    logs: set[str] = field(default_factory=set)
    read_input: bool = False
    on_gpu: str = ""  # The command line of a program that was killed on its way there.

    def note(self, access: FileAccess, pid: int) -> None:
        path, thread = access.path, access.thread
        is_child = thread != pid and not os.path.exists(f"/proc/{pid}/task/{thread}")
        self.read_input |= access.use is AccessKind.READ_INPUT and not is_child
        child = procs.identify(access.thread) if path == _CUDA_DEVICE and is_child else None
        if child and store.text(f"/proc/{child.pid}/comm") != "nvidia-smi\n":
            self.on_gpu = procs.command_line(child)[:80]
            procs.send(child, signal.SIGKILL)
        is_file = path.startswith("/dev/shm/") or not f"{path}/".startswith(_NOT_FILES)
        if not (path and is_file) or _BYTECODE in path:
            return
        if path not in self.stamps:
            self.stamps[path] = stamp(path)
        if access.relative:
            self.relative[access.relative] = None
        if access.use is AccessKind.LIST and path not in self.listings:
            self.listings[path] = _listing(path)
        elif access.use in (AccessKind.CHANGE, AccessKind.APPEND):
            (self.written if access.use is AccessKind.CHANGE else self.logs).add(path)

    def settle(self, folder: str) -> tuple[list[str], list[str]]:
        """Take the imports' own writing as given. Returns what it has made, and overwritten."""
        changed = sorted(p for p in self.written - self.logs if stamp(p) != self.stamps[p])
        made = [path for path in changed if self.stamps[path] is None]
        names = {os.path.basename(path.rstrip("/")) for path in self.written | self.logs}
        for path in self.stamps.keys() & {*self.written, *self.logs}:
            self.stamps[path] = stamp(path)
        for path, (_, listed) in self.listings.items():
            if (now := _listing(path))[1] ^ listed <= names:
                self.listings[path] = now
        self.relative = {path: stamp(os.path.join(folder, path)) for path in self.relative}
        return made, [path for path in changed if path not in made]

    def changed(self, libraries_too: bool = True) -> str | None:
        for path, was in self.stamps.items():
            now = stamp(path) if libraries_too or not callers.is_installed(path) else was
            if now != was and not (path in self.logs and now and was and now[0] == was[0]):
                return path
        listed = self.listings.items()
        return next((path for path, was in listed if _listing(path, was)[1] != was[1]), None)

    def differing(self, folder: str) -> str | None:
        """A path that would lead elsewhere from this working folder."""
        for path, was in self.relative.items():
            if (stamp(os.path.join(folder, path)) or ())[:1] != (was or ())[:1]:
                return path
        return None


class Tracer:
    """A child that notes this process's use of files, until `stop`. It raises OSError."""

    def __init__(self, unneeded: Iterable[int]) -> None:
        self._listed: set[str] = set()  # By other code than that which looks for modules.
        self.cache_folders: set[str] = set()  # Any process would share these with any other.
        self._report = tempfile.TemporaryFile()  # noqa: SIM115
        traced, (from_parent, to_child), (from_child, to_parent) = os.getpid(), os.pipe(), os.pipe()
        self.pid = os.fork()
        if not self.pid:
            try:
                for number in (*unneeded, to_child):
                    os.close(number)
                os.read(from_parent, 1)
                file_trace.attach(traced)
                os.write(to_parent, b"\0")
                self._trace(traced)
            except OSError as error:
                os.write(to_parent, str(error).encode())
            finally:
                os._exit(0)
        file_trace.allow(self.pid)
        for number in (from_parent, to_child, to_parent):
            os.close(number)
        with open(from_child, "rb", buffering=0) as answers:
            if (answer := answers.read(200)) != b"\0":
                raise OSError(answer.decode())

    def _trace(self, pid: int) -> None:
        use = FileUse()
        for access in file_trace.accesses(pid):
            if access.path == _END:
                pickle.dump(use, self._report)
                return self._report.flush()
            use.note(access, pid)

    def note_listing(self, path: Any) -> None:
        is_path = isinstance(path, (str, bytes, os.PathLike))
        if (is_path or path is None) and not callers.stack()[0].module.startswith(_FINDERS):
            self._listed.add(os.path.realpath(os.fsdecode(path or ".")))

    def note_new_folder(self, path: Any) -> None:
        if not (callers.importer().is_own or callers.stack()[0].module == "tempfile"):
            self.cache_folders.add(os.fsdecode(path))

    def stop(self, search_path: Collection[str]) -> FileUse:
        os.path.exists(_END)
        with contextlib.suppress(ChildProcessError):  # A module may ignore SIGCHLD.
            os.waitpid(self.pid, 0)
        with self._report as report:
            report.seek(0)
            use: FileUse = pickle.load(report)
        # There, only the names of modules matter, and `ModulePaths` looks after those.
        for entry in use.listings.keys() & {*search_path, *sys.path}:
            if not callers.is_installed(entry) and os.path.realpath(entry) not in self._listed:
                del use.listings[entry]
        return use

"""Small private files that survive a crash, and bounded logs."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import os
import stat
import threading
import time
from collections.abc import Iterator

from ray_slots.system.errors import HostError
from ray_slots.system.runtime import REAL

OPEN_TO_ALL = 0o777
_SHARE_MARK = ".shared-with-containers"


@functools.cache
def boot_id() -> str:
    with open("/proc/sys/kernel/random/boot_id") as file:
        return file.read().strip()


def begin_sharing(directory: str) -> None:
    """For a folder that is inside a private one, and is mounted in a container. The image's user,
    who need not be this one, can then use whatever is put in it."""
    os.chmod(directory, OPEN_TO_ALL)
    os.close(open_private(os.path.join(directory, _SHARE_MARK), os.O_CREAT))


def remove_share_if_empty(directory: str) -> None:
    if os.listdir(directory) == [_SHARE_MARK]:
        os.unlink(os.path.join(directory, _SHARE_MARK))
    os.rmdir(directory)


def _is_shared(directory: str) -> bool:
    """Being open to all is not enough: so are many scratch disks, where anyone can leave a mark."""
    directory = os.path.realpath(directory)
    while (info := os.stat(directory)).st_mode & OPEN_TO_ALL == OPEN_TO_ALL and directory != "/":
        with contextlib.suppress(FileNotFoundError):  # The share may begin further up.
            return os.lstat(os.path.join(directory, _SHARE_MARK)).st_uid == info.st_uid
        directory = os.path.dirname(directory)
    return False


def open_private(path: str, flags: int) -> int:
    """An `opener` for `open`."""
    return os.open(path, flags, 0o600)


def write_private(path: str, data: bytes, durable: bool = False) -> None:
    """Replace `path` in one step, readable by this user alone unless its folder is shared.

    A `durable` file outlasts a power cut, and systemd's cleaning of /var/tmp.
    """
    make_dirs(os.path.dirname(path))
    staging = f"{path}.{os.getpid()}.{threading.get_ident()}.tmp"
    try:
        with open(staging, "wb", opener=open_private) as file:
            _share_like_folder(file.fileno(), path)
            file.write(data)
            if durable:
                os.fchmod(file.fileno(), stat.S_ISVTX | 0o600)  # Cleaners skip a sticky file.
                file.flush()
                os.fsync(file.fileno())
        os.replace(staging, path)
    except OSError:
        remove(staging)
        raise


def _share_like_folder(descriptor: int, path: str) -> None:
    if os.fstat(descriptor).st_uid == os.getuid() and _is_shared(os.path.dirname(path)):
        os.fchmod(descriptor, 0o666)


def remove(path: str) -> None:
    with contextlib.suppress(OSError):  # It is gone, or the disk cannot be changed.
        os.unlink(path)


def tail(path: str, size: int) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - size))
            return file.read()
    except OSError:
        return b""


def chunk(path: str, offset: int, size: int) -> bytes:
    try:
        with open(path, "rb") as file:
            file.seek(offset)
            return file.read(size)
    except FileNotFoundError:
        return b""


def text(path: str) -> str:
    """One of the system's files, or nothing if this system lacks it."""
    try:
        with open(path, errors="replace") as file:
            return file.read()
    except OSError:
        return ""


def open_log(path: str) -> int:
    try:
        descriptor = os.open(path, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
    except OSError:  # A broken disk must not stop a node from ending.
        return os.open(os.devnull, os.O_WRONLY)
    with contextlib.suppress(OSError):  # It can be written all the same.
        _share_like_folder(descriptor, path)
    return descriptor


def append(path: str, data: bytes) -> None:
    # There is nowhere left to say so.
    with contextlib.suppress(OSError), open(open_log(path), "wb") as file:
        file.write(data)


def trim(path: str, limit: int) -> None:
    """Move the end of an overgrown log to `PATH.1`. Its writers may keep it open."""
    with contextlib.suppress(OSError):  # There is no log yet.
        if os.stat(path).st_size > limit:
            with contextlib.suppress(OSError):  # On a full disk, the old part is dropped.
                write_private(path + ".1", tail(path, 2 * limit))
            os.truncate(path, 0)


def try_lock(descriptor: int, kind: int = fcntl.LOCK_EX) -> bool:
    """False if someone else's lock is in the way."""
    try:
        fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextlib.contextmanager
def locked(directory: str, timeout_s: float = 10) -> Iterator[None]:
    """Exclude other threads and processes. Locking the folder works on a full disk too."""
    make_dirs(directory)
    descriptor = os.open(directory, os.O_RDONLY)
    deadline = time.monotonic() + timeout_s
    try:
        while not try_lock(descriptor):
            if time.monotonic() >= deadline:
                raise HostError(f"{directory} is being changed; try again", soon=True)
            time.sleep(0.005)
        yield
    finally:
        os.close(descriptor)


def keep_from_cleaners(directory: str) -> None:
    """Until this process ends. systemd removes old files from /tmp and /var/tmp, unless they are
    in a folder that is locked. It locks the folders that it is cleaning, so ours may come late."""

    def lock() -> None:
        with contextlib.suppress(OSError):  # Some network file systems have no locks.
            fcntl.flock(os.open(directory, os.O_RDONLY), fcntl.LOCK_SH)

    REAL.spawn("locking a folder", lock)


def make_dirs(path: str) -> None:
    """`os.makedirs`, but private at every level, or else shared like the folder above."""
    if not os.path.isdir(path):
        make_dirs(os.path.dirname(path))
        os.makedirs(path, 0o700, exist_ok=True)
        share_like_parent(path)


def share_like_parent(directory: str) -> None:
    if _is_shared(os.path.dirname(directory)) and os.stat(directory).st_uid == os.getuid():
        os.chmod(directory, OPEN_TO_ALL)

"""What each cluster has used of a host's GPUs, in files that the host's other users can read.

A user's folder has one file for each hour of each run of an autoscaler, `HOUR-RUN.json`.
"""

from __future__ import annotations

import collections
import contextlib
import glob
import itertools
import json
import os
import re
import stat
from collections.abc import Iterator, Mapping, Sequence

from ray_slots.model.sharing import KEPT_DAYS, Spent
from ray_slots.model.spec import HostSettings
from ray_slots.protocol.notices import plain
from ray_slots.system import store
from ray_slots.system.errors import HostError
from ray_slots.system.users import name_of, user_name

_SHARED = "/var/tmp/ray-slots-usage-"
_NAME = re.compile(r"([0-9]{1,9})-[0-9a-f-]{1,40}\.json")
_MOST_FILES = 5000  # Of one user, of whom there may be this many:
_MOST_USERS = 200
_MOST_BYTES = 2**16
_ALL_BYTES = 2**24  # Of one user.
_HOUR_S = 3600


def stem(settings: HostSettings) -> str:
    """A user's folder is this and a uid. Logical GPUs exist only in their `state_dir`."""
    return _SHARED if settings.check_gpus else os.path.join(settings.state_dir, "usage-")


def _files(folder: str) -> list[tuple[int, str]]:
    """With their hours, the newest first."""
    with os.scandir(folder) as entries:
        found = (
            _NAME.fullmatch(entry.name) for entry in itertools.islice(entries, 2 * _MOST_FILES)
        )
        return sorted(((int(entry[1]), entry[0]) for entry in found if entry), reverse=True)


def record(
    stem: str, cluster: str, run: str, spent: Sequence[Spent], locks: Mapping[str, str]
) -> None:
    folder = f"{stem}{os.getuid()}"
    with contextlib.suppress(FileExistsError):  # Whose it is, is looked at next.
        os.mkdir(folder)
    found = os.lstat(folder)
    if found.st_uid != os.getuid() or not stat.S_ISDIR(found.st_mode):
        raise HostError(f"{folder} is not {user_name()}'s own folder; have its owner remove it")
    os.chmod(folder, 0o755)
    by_hour = collections.defaultdict(list)
    for use in (use for use in spent if use.gpu in locks):
        seconds = (round(amount, 1) for amount in (use.held_s, use.idle_s, use.waited_s))
        by_hour[use.hour].append([locks[use.gpu], use.type, *seconds])
    has_grown = False
    for hour, rows in by_hour.items():
        path = os.path.join(folder, f"{hour}-{run}.json")
        has_grown = has_grown or not os.path.exists(path)
        store.write_private(path, json.dumps({"cluster": cluster, "rows": rows}).encode())
        os.chmod(path, 0o644)
    for place, (hour, name) in enumerate(_files(folder) if has_grown else ()):
        if place >= _MOST_FILES or hour < max(by_hour) - 24 * KEPT_DAYS:
            store.remove(os.path.join(folder, name))


def _contents(folder: str, first_hour: int) -> Iterator[tuple[int, bytes]]:
    left = _ALL_BYTES
    for hour, name in _files(folder)[:_MOST_FILES]:
        if hour < first_hour or left <= 0:
            return
        flags = os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW
        # It has just been removed, or is no file.
        with contextlib.suppress(OSError), open(os.open(f"{folder}/{name}", flags), "rb") as file:
            left -= len(data := file.read(_MOST_BYTES) or b"")
            yield hour, data


def _rows(data: bytes) -> list[tuple[str, str, str, list[float]]]:
    try:
        found = json.loads(data)
        return [
            (
                plain(found["cluster"]),
                str(lock),
                plain(kind),
                [float(x) for x in (held, idle, wait)],
            )
            for lock, kind, held, idle, wait in found["rows"]
        ]
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError):
        return []  # Any user can put anything there.


def read(stem: str, first_hour: int, gpus: Mapping[str, str]) -> tuple[Spent, ...]:
    """Sums over those hours and these GPUs, which are given by their locks' names."""
    found = []
    for folder in sorted(glob.glob(f"{glob.escape(stem)}*"))[:_MOST_USERS]:
        sums: dict[tuple[str, str], list[float]] = collections.defaultdict(lambda: [0, 0, 0])
        with contextlib.suppress(OSError):  # It is not a folder that can be read.
            user = plain(name_of(os.lstat(folder).st_uid))
            for _, data in () if os.path.islink(folder) else _contents(folder, first_hour):
                for cluster, lock, kind, seconds in _rows(data):
                    if lock in gpus and all(0 <= amount <= 24 * _HOUR_S for amount in seconds):
                        sums[cluster, kind] = [a + b for a, b in zip(sums[cluster, kind], seconds)]
        for (cluster, kind), (held, idle, waited) in itertools.islice(sums.items(), 1000):
            found.append(Spent(first_hour, "", kind, held, idle, waited, user, cluster))
    return tuple(found)

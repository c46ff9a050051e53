"""How much of its machine this process may use: containers, systemd and Slurm all set limits."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ray_slots.system import store


def cpus(proc: str = "/proc/self") -> int:
    counts = [len(os.sched_getaffinity(0))]
    for group in _groups("cpu", proc):
        version_1 = _words(group, "cpu.cfs_quota_us") + _words(group, "cpu.cfs_period_us")
        quota, period = _words(group, "cpu.max") or version_1 or ("max", "")
        if quota.isdigit():
            counts.append(max(1, int(quota) // int(period)))
    return min(counts)


class MemoryUse(NamedTuple):
    used: int  # Without cached files, which the kernel can drop.
    total: int


def memory(proc: str = "/proc/self") -> int:
    return min([_machines_memory(), *map(_memory_limit, limited_groups(proc))])


def limited_groups(proc: str = "/proc/self") -> list[str]:
    """This process's control groups that allow less memory than the machine has."""
    return [group for group in _groups("memory", proc) if _memory_limit(group) < _machines_memory()]


def memory_use(groups: Sequence[str]) -> MemoryUse:
    """Of the machine or of one of these control groups, whichever is fullest."""
    available = re.findall(r"MemAvailable: *(\d+)", store.text("/proc/meminfo"))[0]
    uses = [MemoryUse(_machines_memory() - 1024 * int(available), _machines_memory())]
    for group in groups:
        current = _words(group, "memory.current") or _words(group, "memory.usage_in_bytes")
        words = _words(group, "memory.stat")
        sizes = dict(zip(words[::2], map(int, words[1::2])))
        files = (sizes.get(f"total_{k}", sizes.get(k, 0)) for k in ("active_file", "inactive_file"))
        uses.append(MemoryUse(sum(map(int, current)) - sum(files), _memory_limit(group)))
    return max(uses, key=lambda use: use.used / use.total)


def _machines_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _memory_limit(group: str) -> int:
    names = ("memory.max", "memory.high", "memory.limit_in_bytes")
    limits = [int(word) for name in names for word in _words(group, name) if word.isdigit()]
    return min([_machines_memory(), *limits])


def shared_memory() -> int:
    if not os.path.isdir("/dev/shm"):
        return 0
    info = os.statvfs("/dev/shm")
    return info.f_blocks * info.f_frsize


def _words(folder: str, name: str) -> list[str]:
    return store.text(os.path.join(folder, name)).split()


def _groups(controller: str, proc: str) -> Iterator[str]:
    """The folders of this process's control group and of those above it, in v1 and in v2."""
    paths = {}
    for line in store.text(f"{proc}/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            paths["cgroup2"] = path
        elif controller in controllers.split(","):
            paths["cgroup"] = path
    for line in store.text(f"{proc}/mountinfo").splitlines():
        fields = line.split()
        root, mount_point = fields[3:5]
        kind, options = fields[fields.index("-") + 1], fields[-1].split(",")
        if kind in paths and (kind == "cgroup2" or controller in options):
            # A container is often shown only its own part of the tree, which begins at `root`.
            below = os.path.relpath(paths[kind], root).split("/")
            steps = [] if ".." in below else below
            for depth in range(len(steps) + 1):
                yield os.path.join(mount_point, *steps[:depth])

"""How much of its host's memory a node has taken. A page counts once, for whoever made it.

Files do not count, since the kernel can drop them. Nor does what a fork has from its preload.
"""

from __future__ import annotations

import contextlib
import os
import re
import stat
from collections.abc import Collection, Mapping
from typing import NamedTuple

from ray_slots.system import procs, store
from ray_slots.system.procs import Process

_IN_MEMORY = ("/dev/shm/", "/memfd:")
# One mapping in `smaps`: its inode, its path, and its share of pages.
_MAPPING = re.compile(r"(?m)^\w+-\w+ ...s \S+ \S+ (\d+) +(.*)\n(?:.*\n)*?Pss: +(\d+)")
_SHARED_MAPPINGS = (*_IN_MEMORY, "/dev/zero", "/SYSV", "[anon_shmem")


class NodeUse(NamedTuple):
    total: int
    by_process: dict[Process, int]  # What each has made, whether or not its forks share that.


class _Pages(NamedTuple):
    """One process's anonymous memory, in bytes."""

    resident: int
    unshared: int
    proportional: int  # A page that four processes share counts a quarter.
    maps_shared_memory: bool
    parent_pid: int
    image: int  # Where its stack began. A fork keeps that, until it runs another program.


def measure(processes: Collection[Process]) -> NodeUse:
    pages = {process: found for process in processes if (found := _pages(process))}
    by_pid = {process.pid: own for process, own in pages.items()}
    adopters = {process for process in pages if procs.is_adopter(process)}
    made = {
        process: own.unshared if process in adopters else _made(own, by_pid.get(own.parent_pid))
        for process, own in pages.items()
    }

    # Proportional sizes add up exactly, except where some of the pages are a preload's.
    preloaded_images = {pages[adopter].image for adopter in adopters}
    forks = {process for process, own in pages.items() if own.image in preloaded_images}
    total = sum(pages[process].proportional for process in pages.keys() - forks)
    total += min(sum(made[fork] for fork in forks), sum(pages[fork].proportional for fork in forks))

    shared = _shared_memory(pages)
    by_process = {process: made[process] + shared[process] for process in pages}
    return NodeUse(total + sum(shared.values()), by_process)


def _pages(process: Process) -> _Pages | None:
    """None if it has gone."""
    fields = store.text(f"/proc/{process.pid}/stat").rpartition(")")[2].split()
    found = re.findall(r"(\w+): +(\d+) kB", store.text(f"/proc/{process.pid}/smaps_rollup"))
    if not (fields and found):
        return None
    sizes = {name: 1024 * int(size) for name, size in found}
    proportional = sizes.get("Pss_Anon", sizes["Pss"])  # Before Linux 5.3, files are in it too.
    return _Pages(
        resident=sizes["Anonymous"],
        unshared=min(sizes["Private_Dirty"], proportional),
        proportional=proportional,
        maps_shared_memory=sizes.get("Pss_Shmem", 0) > 0,
        parent_pid=int(fields[1]),
        image=int(fields[25]),
    )


def _made(own: _Pages, parent: _Pages | None) -> int:
    """A fork has made what it has beyond its parent, and at least what nobody else has."""
    if parent and parent.image == own.image:
        return max(own.unshared, own.resident - parent.resident)
    return own.resident


def _shared_memory(pages: Mapping[Process, _Pages]) -> dict[Process, int]:
    """A file that the node has open for writing counts whole, and any other by its mapped pages."""
    sizes = dict.fromkeys(pages, 0)
    written: set[tuple[int, str]] = set()
    for process in sorted(pages, key=lambda process: process.started):
        for file, size in _written_files(process).items():
            if file not in written:
                written.add(file)
                sizes[process] += size
    for process, own in pages.items():
        smaps = store.text(f"/proc/{process.pid}/smaps") if own.maps_shared_memory else ""
        for inode, path, kilobytes in _MAPPING.findall(smaps):
            if path.startswith(_SHARED_MAPPINGS) and (int(inode), path) not in written:
                sizes[process] += 1024 * int(kilobytes)
    return sizes


def _written_files(process: Process) -> dict[tuple[int, str], int]:
    """The bytes that each holds, by its inode and its path."""
    sizes = {}
    for number, path in procs.open_files(process).items():
        link = f"/proc/{process.pid}/fd/{number}"
        with contextlib.suppress(OSError):  # Closed meanwhile.
            if path.startswith(_IN_MEMORY) and os.lstat(link).st_mode & stat.S_IWUSR:
                file = os.stat(link)
                sizes[file.st_ino, path] = 512 * file.st_blocks
    return sizes

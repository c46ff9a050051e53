"""Whether the disks that a node needs have room for one."""

from __future__ import annotations

import os

from ray_slots.model.spec import HostSettings

_FOR_RECORDS = 256 * 2**10
_FOR_RAY = 16 * 2**20  # With less, a raylet starts, and soon dies on a log or a spilled object.
_FILES = 100


def lack(folder: str, needed: int = _FOR_RAY) -> str | None:
    """What is wrong with the disk that has the folder, or would have it."""
    folder = os.path.abspath(os.path.expanduser(folder))
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    disk = os.statvfs(folder)
    blocks, files = (disk.f_bavail, disk.f_favail) if os.getuid() else (disk.f_bfree, disk.f_ffree)
    if disk.f_flag & os.ST_RDONLY:
        return "is read-only"
    if disk.f_blocks and blocks * disk.f_frsize < needed:
        return f"is full ({blocks * disk.f_frsize // 2**10} KiB are left)"
    if disk.f_files and files < _FILES:
        return "is full (it can take no more files)"
    return None


def trouble(settings: HostSettings) -> str | None:
    places = [
        (settings.state_dir, _FOR_RECORDS, "free some space, or set `state_dir`"),
        (settings.temp_dir or "/tmp", _FOR_RAY, "free some space, or set `temp_dir`"),
        ("/tmp", _FOR_RECORDS, "free some space"),
    ]
    for folder, needed, remedy in places:
        if problem := lack(folder, needed):
            return f"the disk of {folder} {problem}; {remedy}"
    return None

"""Keeping the files that a process has mapped in memory."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import os
import re

from ray_slots.system import store

_MAPPING = re.compile(r"(?m)^(\w+)-(\w+) r... (\w+) \S+ \d+ +(/.*)$")
_NO_DATA = re.compile(r"\.so\b[^/]*$|^/dev/(?!shm/)")


def touch_mapped_data() -> None:
    """Read a byte of each page, which makes it resident and recently used. Not of libraries."""
    for first, last, offset, path in _MAPPING.findall(store.text("/proc/self/maps")):
        with contextlib.suppress(OSError):  # The file has been removed.
            start = int(first, 16)
            size = min(int(last, 16) - start, os.path.getsize(path) - int(offset, 16))
            if size > 0 and not _NO_DATA.search(path):
                pages = memoryview((ctypes.c_char * size).from_address(start)).cast("B")
                pages[:: mmap.PAGESIZE].tobytes()

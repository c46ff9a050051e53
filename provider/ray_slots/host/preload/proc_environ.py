"""What /proc shows of a fork. A node finds its processes by their variables there.

Those are the bytes that the process was started with, whatever it has set since. So the loaded
process is started with room to spare in them, and each fork writes its own there.
"""

from __future__ import annotations

import ctypes
import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from ray_slots.system import envvars, store

_VARIABLES_BYTES, _TITLE_BYTES = 8192, 1024


def with_padding(command: list[str], env: Mapping[str, str]) -> tuple[list[str], dict[str, str]]:
    """Readers take a variable's first value, so the room comes before all that a fork changes.

    It does not come first: Ray finds its title by going back from the first variable.
    """
    first = dict([next(iter(env.items()))])
    return [*command, " " * _TITLE_BYTES], {**first, envvars.PADDING: " " * _VARIABLES_BYTES, **env}


class ProcEnviron:
    """Make this in the loaded process, before anything reads its environment."""

    def __init__(self) -> None:
        fields = store.text("/proc/self/stat").rpartition(")")[2].split()
        variables = int(fields[47])
        offset = Path("/proc/self/environ").read_bytes().index(f"\0{envvars.PADDING}=".encode()) + 1
        self._variables = variables + offset
        del os.environ[envvars.PADDING]

    def show(self, env: Mapping[str, str]) -> None:
        text = _joined(f"{name}={value}" for name, value in env.items())
        size = len(envvars.PADDING) + 1 + _VARIABLES_BYTES
        if len(text) >= size:
            raise ValueError("the node's variables are too long")
        ctypes.memmove(self._variables, text.ljust(size, b"\0"), size)


def _joined(words: Iterable[str]) -> bytes:
    return b"\0".join(map(os.fsencode, words))

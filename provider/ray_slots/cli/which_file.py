"""The cluster file that a command means."""

from __future__ import annotations

import os
import socket
from collections.abc import Sequence

import click

from ray_slots.system import envvars

_SUFFIXES = (".yaml", ".yml", ".json")


def own() -> str:
    """That of the user's own cluster on this machine. Machines may share a home."""
    return os.path.expanduser(f"~/.ray-slots/{socket.gethostname()}.yaml")


def default() -> str:
    return os.environ.get(envvars.FILE) or own()


def existing(path: str | None) -> str:
    path = path or default()
    if path == own() and not os.path.exists(path):
        raise click.UsageError(
            f"name a cluster file, or set {envvars.FILE}; you have no cluster of your own on this"
            " machine until `ray-slots run` starts one"
        )
    return path


def split(words: Sequence[str], most: int | None = None) -> tuple[str | None, tuple[str, ...]]:
    """The FILE, if the first word is one, and the rest. There are at `most` so many of those."""
    first = words[0] if words else ""
    is_file = first.lower().endswith(_SUFFIXES) or (most is not None and len(words) > most)
    if is_file or (most is not None and os.path.isfile(first)):
        return first, tuple(words[1:])
    return None, tuple(words)

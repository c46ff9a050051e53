"""Preloads: processes that have done a type's imports, and from which its workers are forked."""

from __future__ import annotations

import enum
from dataclasses import dataclass


class Kind(enum.Enum):
    MODULES = "modules"  # For the workers and services of one type.
    RAY = "ray"  # For the workers of all types that list no module.
    AGENTS = "agents"  # For every raylet's two agents.


@dataclass(frozen=True)
class Preload:
    name: str
    version: str  # A host loads it anew when this changes.
    modules: tuple[str, ...] = ()
    folders: tuple[str, ...] = ()  # Where to look for a module that is not on a worker's path.
    kind: Kind = Kind.MODULES


class Phase(enum.Enum):
    LOADING = "loading"
    READY = "ready"
    DROPPED = "dropped"
    FAILED = "failed"


@dataclass(frozen=True)
class PreloadStatus:
    name: str
    modules: tuple[str, ...]
    phase: Phase
    reason: str = ""
    size: int = 0  # Resident bytes: now, or when it was dropped.
    used_at: float = 0
    started_fresh: str = ""  # Why the last process that asked was not forked, if it was not.
    kind: Kind = Kind.MODULES

"""Preloads: processes that have done a type's imports, and from which its workers are forked."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field


class PreloadKind(enum.Enum):
    MODULES = "modules"  # For the workers and services of one type.
    RAY = "ray"  # For every other worker.
    AGENTS = "agents"  # For every node's two agents and its log monitor.


@dataclass(frozen=True)
class Invocation:
    """How a stage's service is started. Its modules are imported in the same way."""

    words: tuple[str, ...] = ()
    folder: str = ""
    env: dict[str, str] = field(default_factory=dict)
    is_expanded: bool = False  # Otherwise these are as the cluster file has them, with `$` and `~`.


@dataclass(frozen=True)
class Preload:
    name: str
    version: str  # A host loads it anew when this changes.
    modules: tuple[str, ...] = ()
    type: str = ""  # Of the nodes that use its modules.
    service: Invocation = Invocation()
    kind: PreloadKind = PreloadKind.MODULES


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
    kind: PreloadKind = PreloadKind.MODULES

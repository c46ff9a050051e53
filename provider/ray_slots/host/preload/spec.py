"""What a preload's keeper and its loaded process are told, and what the second says back."""

from __future__ import annotations

from dataclasses import dataclass

from ray_slots.model.preloads import Preload


@dataclass(frozen=True)
class PreloadSpec:
    preload: Preload
    host_directory: str
    python: str
    env: dict[str, str]  # That of `ray start`, without what belongs to one node.
    allowance: int  # For all of the host's preloads, in bytes.
    head_ip: str
    head_port: int
    patience_s: float  # After this, a load has to show where it is.
    delay_s: float = 0


@dataclass(frozen=True)
class Progress:
    """With nothing set, it is ready."""

    importing: str = ""
    failure: str = ""
    is_final: bool = False  # Another try would use a GPU that the preload has no claim on.


class CannotFork(Exception):
    """Why a process must not be forked, with the remedy where there is one."""

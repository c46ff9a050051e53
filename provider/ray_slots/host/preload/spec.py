"""What a preload's keeper and its fork server are told, and what the second says back."""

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
    is_retry: bool = False  # The last load has failed.


@dataclass(frozen=True)
class Progress:
    """It is ready if none of the first three is set."""

    importing: str = ""
    failure: str = ""
    is_used_up: bool = False
    is_final: bool = False  # Of a failure: another try would do harm.
    single_use: str = ""  # Why only one fork can be made, if that is so.


class CannotFork(Exception):
    """Why a process must not be forked, with the remedy where there is one."""

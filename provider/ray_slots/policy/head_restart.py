"""How much of a head's Ray is started again after a failure, and when."""

from __future__ import annotations

import enum
from dataclasses import dataclass

_LONGEST_PAUSE_S = 30.0
_RECOVERED_S = 60.0  # From one failure to the next, with the pause.


class Scope(enum.Enum):
    GCS = enum.auto()
    HEAD = enum.auto()  # All of Ray there, with the stored state.
    EMPTY = enum.auto()  # The same without it.


@dataclass(frozen=True)
class Restart:
    scope: Scope
    at: float


@dataclass(frozen=True)
class FailureRun:
    """Of one run of failures."""

    failures: int = 0
    first_at: float = 0
    last_at: float = 0


def decide(
    only_gcs: bool, is_stored: bool, unreachable_s: float, memory: FailureRun, now: float
) -> tuple[Restart, FailureRun]:
    if not memory.failures or now > memory.last_at + _RECOVERED_S:
        memory = FailureRun(first_at=now)
    pause_s = min(2.0 ** min(memory.failures, 8) - 1, _LONGEST_PAUSE_S)
    scope = Scope.GCS if only_gcs else Scope.HEAD
    # A state that no GCS can start from is kept for as long as the workers wait for it.
    is_hopeless = pause_s == _LONGEST_PAUSE_S and now > memory.first_at + 2 * unreachable_s
    if not is_stored or is_hopeless:
        scope = Scope.EMPTY
    return Restart(scope, now + pause_s), FailureRun(memory.failures + 1, memory.first_at, now)

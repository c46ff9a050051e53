"""What clusters that share a host tell each other. Times are the teller's wall clock."""

from __future__ import annotations

import enum
from dataclasses import dataclass

LEAST_SHARE, MOST_SHARE = 0.01, 100.0
KEPT_DAYS = 30  # Of usage.


class Use(str, enum.Enum):
    NONE = "none"
    IDLE = "idle"
    SPARE = "spare"  # Idle, and only `request_resources` wants it.
    BUSY = "busy"
    GOING = "going"  # It finishes its work, and takes no more.
    ENDING = "ending"
    KEPT = "kept"  # It will not give way.


@dataclass(frozen=True)
class GpuNote:
    """Of a GPU that the cluster could use."""

    gpu: str
    use: Use = Use.NONE
    width: int = 0  # Of its node there,
    up_at: int = 0
    used_at: int = 0  # and when that last worked, if it is idle.
    claimed_ms: int = 0  # Since when the cluster has been next in line for it, if it is.


@dataclass(frozen=True)
class Notice:
    """All that one cluster says on one host."""

    party: str
    share: float = 1
    wanted: int = 0  # How many more GPUs it waits for, on any hosts,
    waiting_since: int = 0
    gpus: tuple[GpuNote, ...] = ()
    user: str = ""  # The host fills these two in.
    cluster: str = ""

    @property
    def who(self) -> str:
        return who(self.cluster, self.user)


@dataclass(frozen=True)
class Holding:
    """A GPU's lock."""

    gpu: str
    user: str
    cluster: str
    since: int = 0  # An earlier release does not say.
    is_ours: bool = False
    is_tied: bool = False  # To its cluster, by a node that has handed it on and is still near it.


@dataclass(frozen=True)
class Spent:
    """Seconds of one GPU within one hour. A wait is put down to a GPU that could have ended it."""

    hour: int  # Since 1970.
    gpu: str
    type: str
    held_s: float = 0
    idle_s: float = 0
    waited_s: float = 0
    user: str = ""  # The host fills these two in.
    cluster: str = ""


def who(cluster: str, user: str) -> str:
    return f"cluster {cluster} (user {user})"

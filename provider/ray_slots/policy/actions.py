"""What a policy can ask a controller to do."""

from __future__ import annotations

from dataclasses import dataclass

from ray_slots.model.nodes import Slot

NO_DEADLINE_S = 365 * 86400.0  # For a drain that waits for its work.


@dataclass(frozen=True)
class StopNode:
    """End a node, or a warm one."""

    slot: str
    node_id: str
    cause: str


@dataclass(frozen=True)
class DrainNode:
    slot: str
    node_id: str
    deadline_s: float
    reason: str


@dataclass(frozen=True)
class CloseNode:
    """Have it give way, which spares its groups and its owners."""

    slot: str
    node_id: str
    reason: str


@dataclass(frozen=True)
class Warm:
    slot: Slot
    type: str


@dataclass(frozen=True)
class StopVm:
    pass


@dataclass(frozen=True)
class Warn:
    text: str

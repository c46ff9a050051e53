"""The life of a slot, as one table of allowed transitions."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass


class State(str, enum.Enum):
    FREE = "free"
    CACHED = "cached"
    STARTING = "starting"
    RUNNING = "running"
    DRAINING = "draining"
    STOPPING = "stopping"
    COOLING = "cooling"
    BUSY = "busy"
    CORDONED = "cordoned"
    QUARANTINED = "quarantined"
    # These two describe a host that cannot be seen. No host records them, so they have no edges.
    UNREACHABLE = "unreachable"
    OFF = "off"


READY = (State.FREE, State.CACHED)
LIVE = (State.STARTING, State.RUNNING, State.DRAINING)
_HELD = {
    State.BUSY: "someone else has the GPU",
    State.CORDONED: "an operator took the slot out of service",
    State.QUARANTINED: "the GPU is faulty, or the slot keeps failing to start",
}

TRANSITIONS: dict[tuple[State, State], str] = {
    (State.FREE, State.STARTING): "a node claimed the slot",
    (State.CACHED, State.STARTING): "a node reused the slot",
    (State.STARTING, State.RUNNING): "the node is up",
    (State.STARTING, State.STOPPING): "the start failed or was called off",
    (State.RUNNING, State.DRAINING): "the node is to finish its work and end",
    (State.RUNNING, State.STOPPING): "the node was terminated or died",
    (State.DRAINING, State.STOPPING): "the node is empty, or the deadline has come",
    (State.RUNNING, State.COOLING): "the node has handed on GPUs, and lingers apart",
    (State.DRAINING, State.COOLING): "the same, while it finishes its work",
    (State.STOPPING, State.COOLING): "every process is gone and every port closed",
    (State.COOLING, State.FREE): "the cooldown is over",
    (State.COOLING, State.CACHED): "the cooldown is over, and the slot is kept for reuse",
    (State.FREE, State.CACHED): "a warm node was prepared",
    (State.CACHED, State.FREE): "what was kept has been dropped",
    **{
        (source, held): reason
        for held, reason in _HELD.items()
        for source in (*READY, State.COOLING, *_HELD)
        if source is not held
    },
    **{
        (held, target): f"the slot is no longer {held.value}"
        for held in _HELD
        for target in (*READY, State.COOLING)
    },
}


@dataclass(frozen=True)
class Event:
    time: float
    slot: str
    source: State
    target: State
    cause: str
    node_id: str | None = None
    node_type: str | None = None


class InvalidTransition(Exception):
    def __init__(self, slot: str, source: State, target: State, history: Sequence[Event]) -> None:
        past = ", ".join(f"{event.target.value} ({event.cause})" for event in history[-8:])
        super().__init__(
            f"slot {slot} cannot go from {source.value} to {target.value}; it has been: {past}"
        )

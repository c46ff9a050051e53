"""Which slot a node gets."""

from __future__ import annotations

from ray_slots.model.lifecycle import READY, State
from ray_slots.model.nodes import Slot, SlotStatus

Preference = tuple[int, ...]
_LAST = 2**30


def serves(status: SlotStatus, node_type: str) -> bool:
    return status.available and node_type not in status.blocked_types


def preference(
    slot: Slot, status: SlotStatus, node_type: str, place: int, cloud: bool, spoilt: int = 0
) -> Preference:
    """Lower is better. `place` is the host's position in the cluster file, and `spoilt` the GPUs
    of the empty slots that a node here would shut out."""
    off = status.state is State.OFF
    return (
        off,  # A cooling slot is back in seconds; a VM takes a minute and costs money.
        spoilt if not status.failures else _LAST,
        status.state not in READY and not off,
        status.failures,
        bool(status.warm and status.warm.waiting_for),  # A pull can take many minutes.
        place + 1 if cloud else 0,  # Fill one VM before the next, so that the rest can stop.
        len(slot.types),  # Even a cached multi-type slot may be another type's only one.
        not (status.warm and status.warm.type == node_type),
        not status.warm,  # One of another type can most often take this one.
        status.cached_type != node_type,
        place,
        slot.rank,
    )


def refusal(status: SlotStatus, node_type: str) -> str:
    """Why this slot cannot take a node of this type."""
    if status.behind:
        return f"behind {', '.join(status.behind[:4])}, with which it shares a GPU"
    if status.available or (status.usable and node_type in status.blocked_types):
        return status.blocked_types.get(node_type, status.state.value)
    if status.node and status.state in (State.STARTING, State.RUNNING) and status.usable:
        return f"{status.state.value} node {status.node.id}; wait for it to end, or add slots"
    return f"{status.state.value}: {status.reason}"

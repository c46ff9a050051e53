"""Nodes of an earlier head, and nodes on slots that have left the cluster file."""

from __future__ import annotations

from collections.abc import Iterator

from ray_slots.model.lifecycle import LIVE, State
from ray_slots.model.nodes import Slot, SlotStatus
from ray_slots.policy.actions import NO_DEADLINE_S, DrainNode, StopNode
from ray_slots.policy.eviction import is_giving_way


def is_removed(status: SlotStatus, slot: Slot | None) -> bool:
    """Whether it has a node that the file no longer allows. `slot` is None if that has left too."""
    if status.node is None or status.state not in LIVE:
        return False
    return slot is None or status.node.type not in slot.node_types


def decide(
    status: SlotStatus, slot: Slot | None, epoch: str, has_group: bool
) -> Iterator[StopNode | DrainNode]:
    """A placement group could start no more tasks on a draining node, so its end is awaited."""
    if status.warm and slot is None:
        yield StopNode(status.name, status.warm.id, "its slot was removed")
    node = status.node
    if node is None or status.state not in LIVE:
        return
    needs_drain = status.state is State.RUNNING or is_giving_way(status)
    if node.epoch != epoch:
        yield StopNode(status.name, node.id, "`ray up` has started a new head")
    elif is_removed(status, slot) and needs_drain and not has_group:
        reason = "`ray up` took its slot out of the cluster"
        yield DrainNode(status.name, node.id, NO_DEADLINE_S, reason)

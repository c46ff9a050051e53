"""Nodes of an earlier head, and nodes on slots that have left the cluster file."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from ray_slots.model.lifecycle import LIVE, State
from ray_slots.model.nodes import Slot, SlotStatus
from ray_slots.policy.actions import NO_DEADLINE_S, CloseNode, DrainNode, StopNode
from ray_slots.policy.eviction import is_giving_way

_REMOVED = "`ray up` took its slot out of the cluster"


def is_removed(status: SlotStatus, slot: Slot | None) -> bool:
    """Whether it has a node that the file no longer allows. `slot` is None if that has left too."""
    if status.node is None or status.state not in LIVE:
        return False
    return slot is None or status.node.type not in slot.node_types


class RemovedNode(NamedTuple):
    """What decides how a node leaves a slot that the file no longer has."""

    has_group: bool = False  # It could start no more tasks on a draining node.
    # Without our scheduler no node gives way, and a service moves only when it hears of a drain.
    needs_drain: bool = True


def decide(
    status: SlotStatus, slot: Slot | None, epoch: str, removed: RemovedNode
) -> Iterator[StopNode | DrainNode | CloseNode]:
    if status.warm and slot is None:
        yield StopNode(status.name, status.warm.id, "its slot was removed")
    node = status.node
    if node is None or status.state not in LIVE:
        return
    is_undrained = status.state is State.RUNNING or is_giving_way(status)
    if node.epoch != epoch:
        yield StopNode(status.name, node.id, "`ray up` has started a new head")
    elif not (is_removed(status, slot) and is_undrained):
        return
    elif removed.needs_drain and not removed.has_group:
        yield DrainNode(status.name, node.id, NO_DEADLINE_S, _REMOVED)
    elif not (removed.needs_drain or node.gives_way):
        yield CloseNode(status.name, node.id, _REMOVED)

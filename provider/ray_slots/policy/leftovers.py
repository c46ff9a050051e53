"""Nodes of an earlier head, and nodes on slots that have left the cluster file."""

from __future__ import annotations

from collections.abc import Iterator

from ray_slots.model.lifecycle import LIVE, State
from ray_slots.model.nodes import Slot, SlotStatus
from ray_slots.policy.actions import DrainNode, StopNode
from ray_slots.policy.eviction import is_giving_way

REMOVAL_DRAIN_S = 300.0


def decide(status: SlotStatus, slot: Slot | None, epoch: str) -> Iterator[StopNode | DrainNode]:
    """`slot` is None if the file no longer has it."""
    if status.warm and slot is None:
        yield StopNode(status.name, status.warm.id, "its slot was removed")
    node = status.node
    if node is None or status.state not in LIVE:
        return
    if node.epoch != epoch:
        yield StopNode(status.name, node.id, "`ray up` has started a new head")
    elif (slot is None or node.type not in slot.types) and (
        status.state is State.RUNNING or is_giving_way(status)
    ):
        reason = "`ray up` took its slot out of the cluster"
        yield DrainNode(status.name, node.id, REMOVAL_DRAIN_S, reason)

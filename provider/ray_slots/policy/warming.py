"""Which of a host's idle slots to keep warm: one at a time, and out of the way of real launches."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ray_slots.model.lifecycle import READY, State
from ray_slots.model.nodes import Slot, SlotStatus
from ray_slots.policy.actions import StopNode, Warm

_QUIET_S = 3.0  # After a real launch, while its first worker and its helpers start.
_LONGEST_BACKOFF_S = 600.0


@dataclass(frozen=True)
class HostSlots:
    slots: Sequence[tuple[Slot, SlotStatus]]
    limit: int
    fresh: Collection[str]  # The warm nodes that suit this head, this file and this environment.
    # Setup commands may use a GPU and must not be cut short, so only a real launch runs them.
    set_up_types: Collection[str]


@dataclass(frozen=True)
class WarmingMemory:
    not_before: float = 0
    failures: int = 0  # Tries since a warm node last got as far as its gate.
    awaited: str = ""  # The slot of the last try.


def is_warmable(status: SlotStatus) -> bool:
    """A warm node has no GPU, so another cluster may have a node there meanwhile."""
    return status.state in READY or (status.state is State.BUSY and status.usable)


def decide(
    host: HostSlots, memory: WarmingMemory, now: float
) -> tuple[Warm | StopNode | None, WarmingMemory]:
    warm = [(status, status.warm) for _, status in host.slots if status.warm]
    for place, (status, node) in enumerate(warm):
        if place >= host.limit or node.id not in host.fresh:
            return StopNode(status.name, node.id, "the warm node is out of date"), memory
    if any(status.state is State.STARTING for _, status in host.slots):
        memory = replace(memory, not_before=max(memory.not_before, now + _QUIET_S))
    if not all(node.parked for _, node in warm):
        return None, memory
    memory = _judge_last_try(host, memory, now)

    cold = [
        (slot, status)
        for slot, status in host.slots
        if is_warmable(status) and not (status.warm or slot.is_joined)
        if status.cached_type or not slot.is_on_demand
        if _likely_type(slot, status) in host.set_up_types
    ]
    if len(warm) >= host.limit:
        # A slot that has been needed before is the better bet.
        unused = [(status, node) for status, node in warm if not status.cached_type]
        if unused and any(status.cached_type for _, status in cold):
            status, node = unused[-1]
            return StopNode(status.name, node.id, "another slot is to be warm"), memory
    elif cold and now >= memory.not_before:
        slot, status = min(
            cold, key=lambda pair: (not pair[1].cached_type, len(pair[0].node_types))
        )
        return Warm(slot, _likely_type(slot, status)), replace(memory, awaited=slot.name)
    return None, memory


def _judge_last_try(host: HostSlots, memory: WarmingMemory, now: float) -> WarmingMemory:
    tried = [status for _, status in host.slots if status.name == memory.awaited]
    if not tried:
        return memory
    if tried[0].warm or tried[0].node:
        return WarmingMemory(memory.not_before)
    failures = memory.failures + 1
    return WarmingMemory(now + min(_LONGEST_BACKOFF_S, 5 * 2.0 ** min(failures, 10)), failures)


def _likely_type(slot: Slot, status: SlotStatus) -> str:
    return status.cached_type if status.cached_type in slot.node_types else slot.node_types[0]

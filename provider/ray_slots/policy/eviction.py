"""Which nodes must leave their GPUs because of a fault."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ray_slots.model.hardware import Hold
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import SlotStatus
from ray_slots.policy import health
from ray_slots.policy.actions import DrainNode, Warn

FAULT_DRAIN_S = 30.0
_SETTLE_S = 3.0  # Long enough to learn whether other slots have failed too.
_LARGER_FLEET = 10
_AT_ONCE_S = 300.0


@dataclass(frozen=True)
class EvictionMemory:
    confirmed_at: Mapping[str, float] = field(default_factory=dict)  # By slot.
    spared: frozenset[str] = frozenset()


def is_giving_way(status: SlotStatus) -> bool:
    """Its drain has no deadline."""
    return status.state is State.DRAINING and bool(status.node and status.node.gives_way)


def decide(
    slots: Sequence[SlotStatus],
    all_hosts_tried: bool,
    memory: EvictionMemory,
    now: float,
    joined: Collection[str] = (),
) -> tuple[list[DrainNode | Warn], EvictionMemory]:
    """Ray cannot take a drain back, so only a confirmed fault leads to one."""
    faults = {status.name: status.fault for status in slots if status.fault}
    confirmed_at = {
        name: memory.confirmed_at.get(name, now)
        for name, fault in faults.items()
        if health.is_confirmed(fault)
    }
    spared = mass_faults(faults, len(slots), joined)
    actions: list[DrainNode | Warn] = []
    if spared - memory.spared:
        actions.append(Warn(mass_fault_notice(len(spared), len(slots))))
    # A host that has yet to answer may show that the fault is everywhere.
    for status in slots if all_hosts_tried else ():
        is_due = now - confirmed_at.get(status.name, now) >= _SETTLE_S
        is_running = status.state is State.RUNNING or is_giving_way(status)
        if status.node and is_running and is_due and status.name not in spared:
            reason = f"the health check found that {faults[status.name].why}"
            actions.append(DrainNode(status.name, status.node.id, FAULT_DRAIN_S, reason))
    return actions, EvictionMemory(confirmed_at, frozenset(spared))


def mass_faults(
    faults: Mapping[str, Hold], fleet_size: int, joined: Collection[str] = ()
) -> set[str]:
    """The faulty slots whose nodes must be left running.

    When over a fifth of a larger fleet turns unhealthy together, the cause is more likely to be
    the driver or the check than the GPUs, and evicting would do the greater harm.
    `joined` slots have the GPUs of narrower ones, so they are not counted.
    """
    if (fleet_size := fleet_size - len(joined)) < _LARGER_FLEET:
        return set()
    onsets = [hold.since for name, hold in faults.items() if name not in joined]
    return {
        name
        for name, hold in faults.items()
        if 5 * sum(abs(onset - hold.since) <= _AT_ONCE_S for onset in onsets) > fleet_size
    }


def mass_fault_notice(faulty: int, total: int) -> str:
    return (
        f"{faulty} of {total} slots turned unhealthy at once, so their nodes are not being evicted."
        " Suspect the driver; `ray-slots drain` ends a node by hand."
    )

"""Which slot a node gets."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ray_slots.model.lifecycle import READY, State
from ray_slots.model.nodes import Slot, SlotStatus, gpu_keys

_NAMES_SHOWN = 4


@dataclass(frozen=True)
class SlotMap:
    """A cluster's slots at one moment. Both mappings are by name, in the order of the file."""

    slots: Mapping[str, Slot]
    statuses: Mapping[str, SlotStatus]
    vm_hosts: Collection[str] = ()

    @functools.cached_property
    def host_positions(self) -> dict[str, int]:
        hosts = dict.fromkeys(slot.host for slot in self.slots.values())
        return {host: position for position, host in enumerate(hosts)}


class Rank(NamedTuple):
    """Slots are compared by these, in this order. Lower is better."""

    is_off: bool  # A cooling slot is back in seconds. A VM takes a minute, and costs money.
    has_failed: bool
    blocked_gpus: int  # Of the empty slots that share a GPU with this one.
    is_cooling: bool
    failures: int
    awaits_image: bool  # A pull can take many minutes.
    vm_position: int  # One VM is filled before the next, so that the rest can stop.
    type_count: int  # Even a cached multi-type slot may be another type's only one.
    lacks_warm_node_of_type: bool
    lacks_warm_node: bool  # One of another type can most often take this one.
    is_uncached: bool
    host_position: int
    slot_rank: int


def choose_slots(
    slot_map: SlotMap,
    node_type: str,
    count: int,
    promised: Sequence[str] = (),
    held_gpus: Collection[str] = (),
) -> list[Slot]:
    """The slots for up to `count` new nodes: those that were promised, and then the best.

    `held_gpus` are kept for waiting work, so only a promise can give them away.
    """
    chosen: list[Slot] = []
    taken_gpus: set[str] = set()
    for slot in _candidates(slot_map, node_type, promised, held_gpus):
        if taken_gpus.isdisjoint(gpu_keys(slot)):
            taken_gpus.update(gpu_keys(slot))
            chosen.append(slot)
        if len(chosen) >= count:
            break
    return chosen[:count]


def _candidates(
    slot_map: SlotMap, node_type: str, promised: Sequence[str], held_gpus: Collection[str]
) -> Iterator[Slot]:
    free = {
        name: slot
        for name, slot in slot_map.slots.items()
        if node_type in slot.types and serves(slot_map.statuses[name], node_type)
    }
    yield from (free[name] for name in promised if name in free)

    held = set(held_gpus)
    occupied_gpus = set(held)
    for name, slot in slot_map.slots.items():
        if slot_map.statuses[name].node:
            occupied_gpus.update(gpu_keys(slot))
    unheld = [slot for slot in free.values() if held.isdisjoint(gpu_keys(slot))]
    yield from sorted(unheld, key=lambda slot: rank(slot_map, slot, node_type, occupied_gpus))


def rank(slot_map: SlotMap, slot: Slot, node_type: str, occupied_gpus: Container[str] = ()) -> Rank:
    status = slot_map.statuses[slot.name]
    is_off = status.state is State.OFF
    position = slot_map.host_positions[slot.host]
    return Rank(
        is_off=is_off,
        has_failed=status.failures > 0,
        blocked_gpus=_blocked_gpus(slot_map, slot, occupied_gpus),
        is_cooling=status.state not in READY and not is_off,
        failures=status.failures,
        awaits_image=bool(status.warm and status.warm.waiting_for),
        vm_position=position + 1 if slot.host in slot_map.vm_hosts else 0,
        type_count=len(slot.types),
        lacks_warm_node_of_type=not (status.warm and status.warm.type == node_type),
        lacks_warm_node=status.warm is None,
        is_uncached=status.cached_type != node_type,
        host_position=position,
        slot_rank=slot.rank,
    )


def _blocked_gpus(slot_map: SlotMap, slot: Slot, occupied_gpus: Container[str]) -> int:
    blocked = 0
    for name in slot.overlaps:
        gpus = gpu_keys(slot_map.slots[name])
        is_empty = not any(gpu in occupied_gpus for gpu in gpus)
        if is_empty and slot_map.statuses[name].usable:
            blocked += len(gpus)
    return blocked


def serves(status: SlotStatus, node_type: str) -> bool:
    return status.available and node_type not in status.blocked_types


def refusal(status: SlotStatus, node_type: str) -> str:
    """Why this slot cannot take a node of this type."""
    if status.behind:
        return f"behind {', '.join(status.behind[:_NAMES_SHOWN])}, with which it shares a GPU"
    if status.available or (status.usable and node_type in status.blocked_types):
        return status.blocked_types.get(node_type, status.state.value)
    if status.node and status.state in (State.STARTING, State.RUNNING) and status.usable:
        return f"{status.state.value} node {status.node.id}; wait for it to end, or add slots"
    return f"{status.state.value}: {status.reason}"

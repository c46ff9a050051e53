"""Which slot a node gets."""

from __future__ import annotations

import functools
from collections.abc import Collection, Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ray_slots.model.lifecycle import READY, State
from ray_slots.model.nodes import Slot, SlotStatus, gpu_keys, in_use, slot_name_for

_NAMES_SHOWN = 4


@dataclass(frozen=True)
class SlotMap:
    """A cluster's slots at one moment. Both mappings are by name, in the order of the file."""

    slots: Mapping[str, Slot]
    statuses: Mapping[str, SlotStatus]
    vm_hosts: Collection[str] = ()
    lingering: Sequence[SlotStatus] = ()  # Of the nodes that have handed on GPUs.

    @functools.cached_property
    def host_positions(self) -> dict[str, int]:
        hosts = dict.fromkeys(slot.host for slot in self.slots.values())
        return {host: position for position, host in enumerate(hosts)}

    def joined_by(self, slot: Slot) -> list[SlotStatus]:
        """The one-GPU slots that tell how the GPUs of a slot that `takes_any` are."""
        gpus = slot.gpus if slot.takes_any else ()
        return [self.statuses[slot_name_for(slot.host, (gpu,))] for gpu in gpus]

    def can_start(self, slot: Slot, node_type: str) -> bool:
        """`slot` has the GPUs of this launch."""
        are_free = all(status.available and is_at_rest(status) for status in self.joined_by(slot))
        return are_free and serves(self.statuses[slot.name], node_type)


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
    promised: Sequence[Slot] = (),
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
    slot_map: SlotMap, node_type: str, promised: Sequence[Slot], held_gpus: Collection[str]
) -> Iterator[Slot]:
    of_type = (slot for slot in promised if node_type in slot.node_types)
    yield from (slot for slot in of_type if slot_map.can_start(slot, node_type))

    held = set(held_gpus)
    occupied_gpus = set(held)
    unheld = []
    for name, slot in slot_map.slots.items():
        if node := slot_map.statuses[name].node:
            occupied_gpus.update(gpu_keys(slot, in_use(slot, node).gpus))
        is_free = node_type in slot.types and slot_map.can_start(slot, node_type)
        if is_free and held.isdisjoint(gpu_keys(slot)):
            # Ray takes a type's nodes to be alike, so without a promise a wide one has every GPU.
            unheld.append(slot.shaped(slot.usual_shape()) if slot.takes_any else slot)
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
    blocked = joinable = 0
    for name in slot.overlaps:
        other = slot_map.slots[name]
        empty = sum(gpu not in occupied_gpus for gpu in gpu_keys(other))
        if other.takes_any:
            joinable = empty  # Its twins have the same GPUs.
        elif empty == len(other.gpus) and slot_map.statuses[name].usable:
            blocked += empty
    return blocked + joinable


def is_at_rest(status: SlotStatus) -> bool:
    """Whether its GPUs have nothing left of its last node."""
    is_cooling = status.state is State.COOLING and status.available
    return status.is_known and not (status.node or is_cooling)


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

"""What a node would have, on each slot and as each of its types."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ray_slots.model.demand import Bundle, Capacity
from ray_slots.model.hardware import Gpu
from ray_slots.model.nodes import Shape, Slot, gpu_keys
from ray_slots.model.packing import NARROW_LABEL
from ray_slots.policy import topology
from ray_slots.policy.scheduling import fitting

_REMEMBERED_BUNDLES = 256
_REMEMBERED_CHOICES = 4096
_LEAST_JOINED = 2


class SlotOffer(NamedTuple):
    slot: Slot  # As the file has it.
    type: str
    shape: Shape
    capacity: Capacity
    gpu_keys: tuple[str, ...]
    stated_shares: Collection[str]  # Those of CPU and memory that do not follow the shape.

    @staticmethod
    def of(slot: Slot, node_type: str, base: Capacity, stated_shares: Collection[str]) -> SlotOffer:
        unshaped = SlotOffer(slot, node_type, slot.shape, base, (), stated_shares)
        return unshaped.shaped(slot.usual_shape())

    @property
    def width(self) -> int:
        return len(self.shape.gpus)

    @property
    def is_counted(self) -> bool:
        """Against `max_workers` and `min_workers`."""
        return not self.slot.borrowed_type

    def shaped(self, shape: Shape) -> SlotOffer:
        resources = dict(self.capacity.resources)
        for name, amount in (
            ("GPU", len(shape.gpus)),
            ("CPU", shape.cpus),
            ("memory", shape.memory),
        ):
            if amount and name not in self.stated_shares:
                resources[name] = amount
        labels = {**self.capacity.labels, **self.slot.narrow_label(shape)}
        keys = gpu_keys(self.slot, shape.gpus)
        return self._replace(shape=shape, capacity=Capacity(resources, labels), gpu_keys=keys)

    def on(self, gpus: tuple[str, ...]) -> SlotOffer:
        """The same node, on as many other GPUs."""
        return self.shaped(replace(self.shape, gpus=gpus))

    def grown_for(self, bundle: Bundle) -> SlotOffer:
        """With no more GPUs than the bundle needs, and as far as the slot allows, with its CPUs
        and memory. A fraction of a GPU gets those for all that can share the GPU with it."""
        slot = self.slot
        width = max(_LEAST_JOINED, fitting.whole_gpus(bundle)) if slot.takes_any else None
        usual = slot.usual_shape(slot.gpus[:width])
        sharers = math.floor(1 / bundle.gpus) if 0 < bundle.gpus < 1 else 1
        asked = dict(bundle.resources)
        cpus = min(slot.most_cpus, math.ceil(sharers * asked.get("CPU", 0)))
        memory = min(slot.most_memory, math.ceil(sharers * asked.get("memory", 0)))
        is_part = _is_too_narrow(slot.narrow_label(usual).get(NARROW_LABEL), bundle)
        shape = Shape(usual.gpus, max(usual.cpus, cpus), max(usual.memory, memory), is_part)
        return self if shape == self.shape else self.shaped(shape)


class Offers:
    """The offers of a whole cluster. They change only with its file."""

    def __init__(self, offers: Sequence[SlotOffer], cards: Mapping[str, tuple[Gpu, ...]]) -> None:
        """`cards` has the readings of the GPUs of each slot that `takes_any`."""
        self.all = offers
        self.slots = {offer.slot.name: offer.slot for offer in offers}
        self.by_slot_and_type = {(offer.slot.name, offer.type): offer for offer in offers}
        self.gpu_keys = {offer.slot.name: offer.gpu_keys for offer in offers}
        self.widths = {width for offer in offers for width in _widths(offer)}
        self.joined_widths = {
            width for offer in offers if offer.slot.is_joined for width in _widths(offer)
        }
        self.gpus_by_host = _gpus_by_host(offers)
        self.closest = functools.lru_cache(_REMEMBERED_CHOICES)(self._closest)
        self._cards = cards
        self._fitting: dict[Bundle, dict[str, list[SlotOffer]]] = {}

    def least_width(self, node_type: str) -> int:
        of_type = (offer for offer in self.all if offer.type == node_type and offer.is_counted)
        return min((min(_widths(offer)) for offer in of_type), default=0)

    def label_values(self, label: str) -> list[str]:
        """In the order of the file."""
        labels = (offer.capacity.labels for offer in self.all)
        return list(dict.fromkeys(own[label] for own in labels if label in own))

    def fitting_by_host(self, bundle: Bundle) -> dict[str, list[SlotOffer]]:
        """Those that could take the bundle. On each host, the narrowest comes first."""
        if bundle not in self._fitting:
            if len(self._fitting) > _REMEMBERED_BUNDLES:
                self._fitting.clear()
            by_host: dict[str, list[SlotOffer]] = {}
            for offer in self.all:
                grown = offer.grown_for(bundle)
                if fitting.fits(bundle, grown.capacity):
                    by_host.setdefault(offer.slot.host, []).append(grown)
            for offers in by_host.values():
                offers.sort(key=lambda offer: offer.width)
            self._fitting[bundle] = by_host
        return self._fitting[bundle]

    def fitting(self, bundle: Bundle) -> list[SlotOffer]:
        return [offer for offers in self.fitting_by_host(bundle).values() for offer in offers]

    def _closest(
        self, slot: str, among: tuple[str, ...], width: int, preferred: tuple[str, ...]
    ) -> tuple[str, ...]:
        cards = dict(zip(self.slots[slot].gpus, self._cards[slot], strict=True))
        indices = [cards[gpu].index for gpu in preferred]
        chosen = topology.closest([cards[gpu] for gpu in among], width, indices)
        return tuple(gpu for gpu in among if cards[gpu] in chosen)


def _is_too_narrow(label: str | None, bundle: Bundle) -> bool:
    """For the whole of the group that the bundle is a part of."""
    conditions = (condition for selector in bundle.selectors for condition in selector)
    return any(
        condition.label == NARROW_LABEL and not condition.is_among and label in condition.values
        for condition in conditions
    )


def _widths(offer: SlotOffer) -> range:
    least = _LEAST_JOINED if offer.slot.takes_any else offer.width
    return range(least, offer.width + 1)


def _gpus_by_host(offers: Sequence[SlotOffer]) -> dict[str, list[str]]:
    """Each host's GPUs, as the file names them."""
    listed: dict[str, list[str]] = collections.defaultdict(list)
    for offer in offers:
        listed[offer.slot.host] += offer.slot.gpus
    return {host: list(dict.fromkeys(gpus)) for host, gpus in listed.items()}

"""What a node would have, on each slot and as each of its types."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from ray_slots.model.demand import Bundle, Capacity
from ray_slots.model.nodes import Slot, gpu_keys
from ray_slots.policy.scheduling import fitting

_REMEMBERED_BUNDLES = 256


class SlotOffer(NamedTuple):
    slot: Slot
    type: str
    capacity: Capacity

    @property
    def width(self) -> int:
        return len(self.slot.gpus)


class Offers:
    """The offers of a whole cluster. They change only with its file."""

    def __init__(self, offers: Sequence[SlotOffer]) -> None:
        self.all = offers
        self.slots = {offer.slot.name: offer.slot for offer in offers}
        self.capacities = {(offer.slot.name, offer.type): offer.capacity for offer in offers}
        self.gpu_keys = {name: gpu_keys(slot) for name, slot in self.slots.items()}
        self.widths = {offer.width for offer in offers}
        self.gpus_by_host = _gpus_by_host(offers)
        self._fitting: dict[Bundle, dict[str, list[SlotOffer]]] = {}

    def least_width(self, node_type: str) -> int:
        return min((offer.width for offer in self.all if offer.type == node_type), default=0)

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
                if fitting.fits(bundle, offer.capacity):
                    by_host.setdefault(offer.slot.host, []).append(offer)
            for offers in by_host.values():
                offers.sort(key=lambda offer: offer.width)
            self._fitting[bundle] = by_host
        return self._fitting[bundle]

    def fitting(self, bundle: Bundle) -> list[SlotOffer]:
        return [offer for offers in self.fitting_by_host(bundle).values() for offer in offers]


def _gpus_by_host(offers: Sequence[SlotOffer]) -> dict[str, list[str]]:
    """Each host's GPUs, as the file names them."""
    listed: dict[str, list[str]] = collections.defaultdict(list)
    for offer in offers:
        listed[offer.slot.host] += offer.slot.gpus
    return {host: list(dict.fromkeys(gpus)) for host, gpus in listed.items()}

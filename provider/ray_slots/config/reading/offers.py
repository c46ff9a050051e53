"""What a node would advertise to Ray on each slot, for the scheduler to go by."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ray_slots.config.reading import node_types
from ray_slots.model.demand import Capacity
from ray_slots.model.nodes import Slot
from ray_slots.policy.scheduling.offers import Offers, SlotOffer


def offers_of(
    slots: Iterable[Slot],
    types: Mapping[str, Any],
    node_ips: Mapping[str, str],
) -> Offers:
    found = []
    for slot in slots:
        own = {f"node:{node_ips[slot.host]}": 1.0} if node_ips.get(slot.host) else {}
        for name in filter(types.__contains__, slot.types):
            resources = {**own, **types[name]["resources"]}
            if slot.gpus:  # With `gpus_per_slot: all`, the type has only the least of its slots'.
                resources["GPU"] = len(slot.gpus)
            labels = {"ray.io/node-group": name, **node_types.labels(slot, name)}
            labels.update(types[name]["labels"])
            found.append(SlotOffer(slot, name, Capacity(resources, labels)))
    return Offers(found)

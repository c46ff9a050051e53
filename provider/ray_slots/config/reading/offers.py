"""What a node would advertise to Ray on each slot, for the scheduler to go by."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

from ray_slots.config.reading import node_types
from ray_slots.model.demand import Capacity
from ray_slots.model.hardware import Facts, Gpu
from ray_slots.model.nodes import VERSION_LABEL, Slot
from ray_slots.policy import health
from ray_slots.policy.scheduling.offers import Offers, SlotOffer
from ray_slots.ray_compat import installed


def offers_of(
    slots: Iterable[Slot],
    types: Mapping[str, Any],
    facts: Mapping[str, Facts],
    node_ips: Mapping[str, str],
    stated_shares: Callable[[str], Collection[str]],
    version: Callable[[Slot, str], str] = lambda *_: "",
    gives_way_to_groups: Callable[[str], bool] = lambda _: False,
) -> Offers:
    """`stated_shares` says which of CPU and memory the file fixes for a type."""
    found = []
    cards = {}
    for slot in slots:
        readings = facts[slot.host].gpus if slot.host in facts else ()
        gpus = [health.find_gpu(readings, gpu) for gpu in slot.gpus]
        if slot.takes_any:
            cards[slot.name] = tuple(gpu or Gpu(place) for place, gpu in enumerate(gpus))
        models = [gpu.name if gpu else None for gpu in gpus]
        model = node_types.of_model(installed.accelerator_type(models))
        address = {f"node:{node_ips[slot.host]}": 1.0} if node_ips.get(slot.host) else {}
        for name in filter(types.__contains__, slot.node_types):
            if slot.borrowed_type:
                found.append(_without_a_gpu(slot, address))
                continue
            resources = {**address, **model.resources, **types[name]["resources"]}
            labels = {**_labels(slot, name), **model.labels, **types[name]["labels"]}
            labels[VERSION_LABEL] = version(slot, name)
            stated = stated_shares(name)
            own = replace(
                slot,
                most_cpus=0 if "CPU" in stated else slot.most_cpus,
                most_memory=0 if "memory" in stated else slot.most_memory,
                joins_up_to=slot.joins_up_to if gives_way_to_groups(name) else 0,
            )
            found.append(SlotOffer.of(own, name, Capacity(resources, labels), stated))
    return Offers(found, cards)


def _labels(slot: Slot, node_type: str) -> dict[str, str]:
    return {"ray.io/node-group": node_type, **node_types.labels(slot, node_type)}


def _without_a_gpu(slot: Slot, address: Mapping[str, float]) -> SlotOffer:
    labels = _labels(slot, slot.borrowed_type)
    capacity = Capacity({**address, **node_types.hosts_shares(slot)}, labels)
    return SlotOffer.of(slot, slot.borrowed_type, capacity, stated_shares=("CPU", "memory"))

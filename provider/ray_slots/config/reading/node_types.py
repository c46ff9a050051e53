"""Ray's `available_node_types`, derived from the slots."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

from ray_slots.config.commands import start_flags
from ray_slots.config.reading.fleet import uncounted
from ray_slots.config.reading.slots import fleet_slots
from ray_slots.model.demand import Capacity
from ray_slots.model.hardware import Facts
from ray_slots.model.nodes import HOST_LABEL, SLOT_LABEL, TYPE_LABEL, Slot, slot_label
from ray_slots.model.spec import WIDTH_WORDS, FleetSpec
from ray_slots.policy import health
from ray_slots.ray_compat import installed


def labels(slot: Slot, node_type: str) -> dict[str, str]:
    """Work that asks for a type wants one of its own slots, and not one that has borrowed it."""
    place = {HOST_LABEL: slot.host, SLOT_LABEL: slot_label(slot.name)}
    return place if slot.borrowed_type else {TYPE_LABEL: node_type, **place}


def of_model(model: str | None) -> Capacity:
    """What a node advertises for its GPUs' model, as Ray names that."""
    if not model:
        return Capacity({}, {})
    return Capacity({f"accelerator_type:{model}": 1}, {"ray.io/accelerator-type": model})


def hosts_shares(cpu_slot: Slot) -> dict[str, float]:
    """What a node advertises on the slot for work without a GPU."""
    memory = cpu_slot.most_memory or cpu_slot.memory
    return {"CPU": cpu_slot.cpus, **({"memory": memory} if memory else {})}


def derive(
    fleet: FleetSpec,
    facts: Mapping[str, Facts],
    written: Mapping[str, Any],
    ray: Mapping[str, Any],
    vm_models: Mapping[str, str | None] | None = None,
) -> dict[str, dict[str, Any]]:
    """Complete what the user has `written`. Without `facts`, shares are only the stated ones.

    `ray` has Ray's own keys. `vm_models` names the GPUs of hosts that are off, and have no facts.
    """
    head_type, max_workers = ray["head_node_type"], ray["max_workers"]
    by_flags = start_flags.advertised(ray["worker_start_ray_commands"])
    by_type: dict[str, list[Slot]] = {name: [] for name in fleet.types}
    for slot in (slot for slots in fleet_slots(fleet, facts).values() for slot in slots):
        for name in slot.types:
            by_type[name].append(slot)
    groups = [group for host in fleet.hosts.values() for group in host.groups]
    widths = {name: group.width for group in groups for name in group.types}
    derived = {head_type: {**_completed(written.get(head_type), {"CPU": 0}, {}), "max_workers": 0}}
    for name, slots in by_type.items():
        # A slot whose host could not be asked would drag the whole type down to one CPU.
        whole = [slot.shaped(slot.usual_shape()) for slot in slots]
        sized = [slot for slot in whole if slot.memory] or whole
        stated = 1 if widths[name] in WIDTH_WORDS.values() else widths[name]
        gpus = min((len(slot.gpus) for slot in slots), default=stated)
        cpus = min((slot.cpus for slot in sized), default=1)
        resources: dict[str, float] = {"GPU": gpus, name: 1, "CPU": cpus}
        if not gpus:
            del resources["GPU"]
        if memory := min((slot.memory for slot in sized), default=0):
            resources["memory"] = memory
        shared = {TYPE_LABEL: name}
        models = {model for slot in sized for model in _models(slot, facts, vm_models or {})}
        model = of_model(installed.accelerator_type(models))
        resources.update(model.resources)
        shared.update(model.labels)
        if slots:  # A label that all of the type's nodes will have can start one.
            every = [labels(slot, name) for slot in slots]
            shared.update({k: v for k, v in every[0].items() if all(e[k] == v for e in every)})
        offered = {**resources, **by_flags.resources, name: 1}
        entry = _completed(written.get(name), offered, {**by_flags.labels, **shared})
        count = max_workers if not facts and uncounted(fleet, name) else len(slots)
        derived[name] = {**entry, "max_workers": min(entry.get("max_workers", count), count)}
    return derived


def _models(
    slot: Slot, facts: Mapping[str, Facts], vm_models: Mapping[str, str | None]
) -> list[str | None]:
    known = facts[slot.host].gpus if slot.host in facts else ()
    gpus = [health.find_gpu(known, ref) for ref in slot.gpus]
    return [gpu.name if gpu else vm_models.get(slot.host) for gpu in gpus]


def _completed(
    written: Any, resources: Mapping[str, float], shared: dict[str, str]
) -> dict[str, Any]:
    entry = {"node_config": {}, "min_workers": 0, **copy.deepcopy(written or {})}
    entry["resources"] = {**resources, **entry.get("resources", {})}
    entry["labels"] = {**shared, **entry.get("labels", {})}
    return entry

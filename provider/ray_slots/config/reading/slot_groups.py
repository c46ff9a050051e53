"""A host's `slots` entries, each checked alone and against the others."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from typing import Any

from ray_slots.config.reading import schema, values
from ray_slots.model.nodes import PORT_UNIT
from ray_slots.model.spec import WHOLE_HOST, HostSettings, SlotGroup


def read(
    raws: list[Any], settings: HostSettings, host_path: str, mistakes: list[str]
) -> tuple[SlotGroup, ...]:
    most = values.MOST_GPU_INDEX + 1
    if len(raws) > most:
        mistakes.append(f"{host_path}.slots: has over {most} entries; use ranges and `count`")
    groups = [
        _group(raw, f"{host_path}.slots[{place}]", mistakes)
        for place, raw in enumerate(raws[:most])
    ]
    widths = collections.Counter(group.width for group in groups)
    owners: dict[int, dict[str, str]] = collections.defaultdict(dict)  # By width and GPU.
    for group in groups:
        repeats = _repeats(group, owners[group.width])
        problems = [*repeats, *_problems(group, settings, widths[group.width])]
        problems += _unlisted(group, groups) if group.takes_any else []
        mistakes += [f"{group.path}.{problem}" for problem in problems]
    nodes = 1 + sum(group.listed_slots for group in groups)
    if (settings.last_port + 1) // PORT_UNIT + settings.first_port // -PORT_UNIT < nodes:
        mistakes.append(
            f"{host_path}.ports: {settings.first_port}-{settings.last_port} is too narrow for its"
            f" slots and a head; allow at least {(nodes + 1) * PORT_UNIT} ports"
        )
    return tuple(groups)


def _group(raw: Any, path: str, mistakes: list[str]) -> SlotGroup:
    before = len(mistakes)
    block = schema.read(schema.SlotBlock, raw, path, mistakes)
    written = {str(k).strip().lower(): v for k, v in raw.items()} if isinstance(raw, dict) else {}
    if "gpus" in written and written["gpus"] is None:
        mistakes.append(f"{path}.gpus: is empty; list GPUs, or remove it for a slot without one")
    elif "gpus" in written and "count" in block.model_fields_set:
        mistakes.append(f"{path}.count: is for slots without a GPU; remove it, or remove `gpus`")
    elif "gpus" not in written and "gpus_per_slot" in block.model_fields_set:
        mistakes.append(f"{path}.gpus: missing; add it, or remove `gpus_per_slot`")
    # An unknown key may be a misspelt `gpus`, and one mistake should not bring on others.
    has_no_gpu = "gpus" not in written and ("count" in written or len(mistakes) == before)
    count = block.count if has_no_gpu else 0
    if block.gpus and block.gpus_per_slot == WHOLE_HOST:
        block.gpus_per_slot = len(block.gpus)
    return SlotGroup(path, **{**dict(block), "types": block.types or (), "count": count})


def _repeats(group: SlotGroup, owners: dict[str, str]) -> list[str]:
    repeated = []
    for ref in group.gpus or ():
        if ref in owners:
            repeated.append(ref)
        owners.setdefault(ref, group.path.rpartition(".")[2])
    return [
        f"gpus: GPU {ref} is listed twice, also in {owners[ref]}; a GPU belongs to one slot of each"
        " size, which may have several `types`"
        for ref in repeated[:1]
    ]


def _unlisted(joining: SlotGroup, groups: list[SlotGroup]) -> list[str]:
    narrow = [group.gpus for group in groups if group.width == 1]
    listed = {gpu for gpus in narrow for gpu in gpus or ()}
    has_all = None in narrow or (listed and listed.issuperset(joining.gpus or ()))
    problem = (
        "gpus_per_slot: `any` joins slots of one GPU; also list these GPUs in an entry that has no"
        " `gpus_per_slot`"
    )
    return [] if has_all else [problem]


def _problems(group: SlotGroup, settings: HostSettings, of_its_width: int) -> Iterator[str]:
    listed = len(group.gpus or ())
    if listed % group.gpus_per_slot and not group.takes_any:
        yield f"gpus_per_slot: {listed} GPUs do not divide into slots of {group.gpus_per_slot}"
    if group.gpus is None and of_its_width > 1:
        yield "gpus: `all` would list the other entries' GPUs twice; list the GPUs instead"
    if group.gpus is None and (settings.on_gce or not settings.check_gpus):
        yield (
            "gpus: `all` cannot be counted on a `gce` host or with `check_gpus: false`;"
            " list the GPUs, as in 0-3"
        )
    if settings.on_gce and not (group.cpus and group.memory):
        yield "cpus: a `gce` host may be off, so its slots must state `cpus` and `memory`"

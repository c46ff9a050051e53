"""Writing cluster files: for `ray-slots init`, and for imports."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from ray_slots.config.cluster import MODULE
from ray_slots.core.model import Facts, Gpu
from ray_slots.errors import SlotsError

_TEMPLATE = """\
{notes}{name}
max_workers: {slots}  # The most nodes at once. Here, every slot.
idle_timeout_minutes: 1  # A slot's node stops when it has been idle for this long.

# Ray reads these three, and max_workers, before it loads a provider. Keep them, even empty.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

# A task asks for a type like this: @ray.remote(num_gpus={width}, resources={{"{example}": 1}})
# The first host runs Ray's head, which takes no GPU.
{provider}"""


class _Flow(dict[str, Any]):
    """A mapping that reads best on one line."""


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)


_Dumper.add_representer(
    _Flow, lambda dumper, data: dumper.represent_mapping("tag:yaml.org,2002:map", data, True)
)


def render(name: str, provider: dict[str, Any], slots: int, notes: Sequence[str]) -> str:
    hosts = {
        key: {**host, "slots": [_Flow(slot) for slot in host["slots"]]}
        for key, host in provider["hosts"].items()
    }
    block = {"type": "external", "module": MODULE, **provider, "hosts": hosts}
    first = next(slot for host in hosts.values() for slot in host["slots"])
    return _TEMPLATE.format(
        notes="".join(f"# {line}\n" for note in notes for line in note.splitlines()) + "\n",
        name=yaml.safe_dump({"cluster_name": name}).strip(),
        slots=slots,
        width=first.get("gpus_per_slot", 1),
        example=first["types"] if isinstance(first["types"], str) else first["types"][0],
        provider=yaml.dump({"provider": block}, Dumper=_Dumper, sort_keys=False, width=1000),
    )


def _closeness(one: Gpu, other: Gpu) -> tuple[int, bool, int]:
    links = one.nvlinks.count(other.bus) if other.bus else 0
    return links, one.cpus == other.cpus, -abs(one.index - other.index)


def _neighbours(free: list[Gpu], width: int) -> list[Gpu]:
    """The best-connected `width` GPUs: by NVLink, then by NUMA node, then by index."""

    def grown(seed: Gpu) -> list[Gpu]:
        group = [seed]
        while len(group) < width:
            rest = (gpu for gpu in free if gpu not in group)
            group.append(max(rest, key=lambda gpu: score([*group, gpu])))
        return group

    def score(group: list[Gpu]) -> list[int]:
        pairs = [_closeness(*pair) for pair in itertools.combinations(group, 2)]
        return [sum(column) for column in zip(*pairs, strict=True)]

    best = max(map(grown, free), key=score)
    return sorted(best, key=lambda gpu: gpu.index)


def split(
    facts: Mapping[str, Facts], wanted: Sequence[tuple[str, int, int]]
) -> dict[str, list[dict[str, Any]]]:
    """Each host's `slots`, for (type, slots, GPUs per slot) in the order wanted."""
    free = {
        host: [each for gpu in found.gpus if not gpu.failure for each in gpu.instances or (gpu,)]
        for host, found in facts.items()
    }
    total = sum(map(len, free.values()))
    taken: dict[tuple[str, str, int], list[Gpu]] = collections.defaultdict(list)
    # Wide slots choose first, while neighbours are still to be had.
    for node_type, count, width in sorted(wanted, key=lambda each: -each[2]):
        for _ in range(count):
            usable = {h: [g for g in gpus if width == 1 or not g.mig] for h, gpus in free.items()}
            host = next((host for host in free if len(usable[host]) >= width), None)
            if host is None:
                needed = sum(count * width for _, count, width in wanted)
                raise SlotsError(
                    f"--types needs {needed} GPUs, with each slot's on one host; the hosts have"
                    f" {total}. Ask for fewer"
                )
            group = _neighbours(usable[host], width)
            free[host] = [gpu for gpu in free[host] if gpu not in group]
            taken[host, node_type, width] += group
    slots: dict[str, list[dict[str, Any]]] = {host: [] for host in facts}
    for (host, node_type, width), gpus in taken.items():
        wide = {"gpus_per_slot": width} if width > 1 else {}
        slots[host].append({"gpus": _written(gpus), **wide, "types": node_type})
    return slots


def _written(gpus: list[Gpu]) -> Any:
    if any(gpu.mig for gpu in gpus):
        return [gpu.uuid if gpu.mig else gpu.index for gpu in gpus]
    indices = [gpu.index for gpu in gpus]
    if len(indices) > 1 and indices == list(range(indices[0], indices[-1] + 1)):
        return f"{indices[0]}-{indices[-1]}"
    return indices[0] if len(indices) == 1 else indices

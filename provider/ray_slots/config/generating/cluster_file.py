"""Writing cluster files: for `ray-slots init`, and for imports."""

from __future__ import annotations

import collections
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import yaml

from ray_slots.config.reading import values
from ray_slots.config.reading.cluster import MODULE, SETUP_KEYS
from ray_slots.errors import SlotsError
from ray_slots.model.hardware import Facts, Gpu
from ray_slots.policy import topology, visibility

_TEMPLATE = """\
{notes}{name}
max_workers: {most}  # The most nodes at once.
idle_timeout_minutes: {idle}  # A slot's node stops when it has been idle for this long.

# Ray reads these three, and max_workers, before it loads a provider. Keep them, even empty.
{setup}
{others}# A task asks for {example}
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


def _dump(data: Mapping[str, Any]) -> str:
    return yaml.dump(dict(data), Dumper=_Dumper, sort_keys=False, width=10**6, allow_unicode=True)


def _example(slots: Sequence[Mapping[str, Any]]) -> str:
    first = slots[0]
    name = first["types"] if isinstance(first["types"], str) else first["types"][0]
    if any(entry.get("gpus_per_slot") == "any" for entry in slots):
        return "GPUs like this, and gets a node that has so many: @ray.remote(num_gpus=2)"
    gpus = f"num_gpus={first.get('gpus_per_slot', 1)}, " if "gpus" in first else ""
    return f'a type like this: @ray.remote({gpus}resources={{"{name}": 1}})'


def render(
    name: str,
    provider: dict[str, Any],
    max_workers: int,
    notes: Sequence[str],
    rays_keys: Mapping[str, Any] | None = None,
) -> str:
    hosts = {
        key: {**host, "slots": [_Flow(slot) for slot in host["slots"]]}
        for key, host in provider["hosts"].items()
    }
    block = {"type": "external", "module": MODULE, **provider, "hosts": hosts}
    lines = (line for note in notes for line in note.splitlines())
    others = dict(rays_keys or {})
    idle = others.pop("idle_timeout_minutes", 1)
    setup = {key: others.pop(key, []) for key in SETUP_KEYS}
    return _TEMPLATE.format(
        notes="".join(f"# {x if x.isprintable() else ascii(x)}\n" for x in lines) + "\n",
        name=yaml.safe_dump({"cluster_name": name}).strip(),
        most=max_workers,
        idle=json.dumps(idle),
        setup=_dump(setup),
        others=f"{_dump(others)}\n" if others else "",
        example=_example([slot for host in hosts.values() for slot in host["slots"]]),
        provider=_dump({"provider": block}),
    )


def host_blocks(addresses: Iterable[str]) -> dict[str, dict[str, Any]]:
    """A host for each address, named after it. Raises ValueError for what is no address."""
    hosts: dict[str, dict[str, Any]] = {}
    for address in dict.fromkeys(addresses):
        name = re.sub(r"[^\w.-]+", "-", values.address(address)[1]).strip("-._")[:58].rstrip("-._")
        if name in hosts:
            name += f"-{len(hosts) + 1}"
        hosts[name] = {} if name == address else {"address": address}
    return hosts


def usable_gpus(facts: Facts) -> list[Gpu]:
    return [gpu for gpu in visibility.offered(facts) if not gpu.failure]


def split(
    facts: Mapping[str, Facts], wanted: Sequence[tuple[str, int, int]]
) -> dict[str, list[dict[str, Any]]]:
    """Each host's `slots`, for (type, slots, GPUs per slot) in the order wanted."""
    free = {host: usable_gpus(found) for host, found in facts.items()}
    total = sum(map(len, free.values()))
    taken: dict[tuple[str, str, int], list[Gpu]] = collections.defaultdict(list)
    # Wide slots choose first, while neighbours are still to be had.
    for node_type, count, width in sorted(wanted, key=lambda group: -group[2]):
        for _ in range(count):
            usable = {h: [g for g in gpus if width == 1 or not g.mig] for h, gpus in free.items()}
            host = next((host for host in free if len(usable[host]) >= width), None)
            if host is None:
                needed = sum(count * width for _, count, width in wanted)
                raise SlotsError(
                    f"--types needs {needed} GPUs, with each slot's on one host; the hosts have"
                    f" {total}. Ask for fewer"
                )
            group = topology.closest(usable[host], width)
            free[host] = [gpu for gpu in free[host] if gpu not in group]
            taken[host, node_type, width] += group
    slots: dict[str, list[dict[str, Any]]] = {host: [] for host in facts}
    for (host, node_type, width), gpus in taken.items():
        wide = {"gpus_per_slot": width} if width > 1 else {}
        slots[host].append({"gpus": _written(gpus), **wide, "types": node_type})
    return slots


def joining(gpus: Any, node_type: str) -> dict[str, Any]:
    """The entry by which any of these GPUs make one node."""
    return {"gpus": gpus, "gpus_per_slot": "any", "types": f"{node_type}-wide"}


def joining_all(facts: Facts, node_type: str) -> list[dict[str, Any]]:
    """None for a host that has no two GPUs to join."""
    gpus = [gpu for gpu in usable_gpus(facts) if not gpu.mig]
    return [joining(_written(gpus), node_type)] if len(gpus) > 1 else []


def _written(gpus: list[Gpu]) -> Any:
    if any(gpu.mig for gpu in gpus):
        return [gpu.uuid if gpu.mig else gpu.index for gpu in gpus]
    indices = [gpu.index for gpu in gpus]
    if len(indices) > 1 and indices == list(range(indices[0], indices[-1] + 1)):
        return f"{indices[0]}-{indices[-1]}"
    return indices[0] if len(indices) == 1 else indices

"""Which GPUs belong together: by NVLink, then by NUMA node, then by index."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ray_slots.model.hardware import Gpu


class _Closeness(NamedTuple):
    """Of a group. Groups are compared by these, in this order. Higher is better."""

    links: int
    pairs_on_one_numa_node: int
    preferred_gpus: int
    nearness_of_indices: int


def _closeness(group: Sequence[Gpu], preferred: Collection[int]) -> _Closeness:
    pairs = list(itertools.combinations(group, 2))
    return _Closeness(
        links=sum(one.nvlinks.count(other.bus) for one, other in pairs if other.bus),
        pairs_on_one_numa_node=sum(one.cpus == other.cpus for one, other in pairs),
        preferred_gpus=sum(gpu.index in preferred for gpu in group),
        nearness_of_indices=-sum(abs(one.index - other.index) for one, other in pairs),
    )


def closest(free: Sequence[Gpu], width: int, preferred: Collection[int] = ()) -> list[Gpu]:
    """`preferred` has the indices of those to take where the connections are no worse."""

    def grown(seed: Gpu) -> list[Gpu]:
        group = [seed]
        while len(group) < width:
            rest = (gpu for gpu in free if gpu not in group)
            group.append(max(rest, key=lambda gpu: _closeness([*group, gpu], preferred)))
        return group

    best = max(map(grown, free), key=lambda group: _closeness(group, preferred))
    return sorted(best, key=lambda gpu: gpu.index)


def nested(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Those that can be joined, in an order that gives good groups if cut into 2s, 4s or 8s."""
    whole = [gpu for gpu in gpus if not gpu.mig]
    if len(whole) <= 2:
        return whole
    first = closest(whole, 2 ** ((len(whole) - 1).bit_length() - 1))
    return [*nested(first), *nested([gpu for gpu in whole if gpu not in first])]

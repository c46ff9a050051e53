"""Which GPUs belong together: by NVLink, then by NUMA node, then by index."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from ray_slots.model.hardware import Gpu


def _closeness(one: Gpu, other: Gpu) -> tuple[int, bool, int]:
    links = one.nvlinks.count(other.bus) if other.bus else 0
    return links, one.cpus == other.cpus, -abs(one.index - other.index)


def closest(free: Sequence[Gpu], width: int) -> list[Gpu]:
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


def nested(gpus: Sequence[Gpu]) -> list[Gpu]:
    """Those that can be joined, in an order that gives good groups if cut into 2s, 4s or 8s."""
    whole = [gpu for gpu in gpus if not gpu.mig]
    if len(whole) <= 2:
        return whole
    first = closest(whole, 2 ** ((len(whole) - 1).bit_length() - 1))
    return [*nested(first), *nested([gpu for gpu in whole if gpu not in first])]


def sizes(gpus: int) -> list[int]:
    """Of joined slots: 2, 4 and so on, and then all."""
    return [*(2**n for n in range(1, (gpus - 1).bit_length())), gpus] if gpus > 1 else []

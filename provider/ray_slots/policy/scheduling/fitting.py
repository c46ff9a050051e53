"""Which bundles fit on a node, and the ways in which a group can be laid out on nodes."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ray_slots.model.demand import Bundle, Capacity, Condition, Demand

_ROUNDING = 1e-6
_MOST_SELECTORS = 8
_IMPLICIT = "node:__internal_implicit_resource_"  # Every node has one of each.


class Layout(NamedTuple):
    parts: tuple[Bundle, ...]
    is_spread: bool = False  # No two of them may share a node.


def _amount(resources: Mapping[str, float], name: str) -> float:
    return resources.get(name, 1 if name.startswith(_IMPLICIT) else 0)


def selects(bundle: Bundle, labels: Mapping[str, str]) -> bool:
    return not bundle.selectors or any(
        all((labels.get(each.label) in each.values) == each.is_among for each in selector)
        for selector in bundle.selectors
    )


def lacking(bundle: Bundle, resources: Mapping[str, float]) -> list[str]:
    return [n for n, amount in bundle.resources if amount > _amount(resources, n) + _ROUNDING]


def fits(bundle: Bundle, room: Capacity) -> bool:
    return not lacking(bundle, room.resources) and selects(bundle, room.labels)


def how_many(bundle: Bundle, room: Capacity, most: int) -> int:
    if not selects(bundle, room.labels):
        return 0
    counts = (_amount(room.resources, name) / amount for name, amount in bundle.resources)
    return max(0, math.floor(min([most, *counts]) + _ROUNDING))


def after(bundle: Bundle, room: Capacity, count: int = 1) -> Capacity:
    left = {name: _amount(room.resources, name) - count * n for name, n in bundle.resources}
    return Capacity({**room.resources, **left}, room.labels)


def merged(bundles: Iterable[Bundle]) -> Bundle:
    total: dict[str, float] = collections.defaultdict(float)
    selectors: list[tuple[Condition, ...]] = [()]
    for bundle in bundles:
        for name, amount in bundle.resources:
            total[name] += amount
        both = (tuple(sorted({*a, *b})) for a in selectors for b in bundle.selectors or [()])
        selectors = list(dict.fromkeys(both))[:_MOST_SELECTORS]
    return Bundle(tuple(sorted(total.items())), tuple(selectors) if any(selectors) else ())


def is_multiple(used: Mapping[str, float], bundle: Bundle) -> bool:
    """Whether some number of these, and nothing else, would use just that."""
    count = used.get("GPU", 0) / bundle.gpus if bundle.gpus else 0
    wanted = dict(bundle.resources)
    names = wanted.keys() | (used.keys() & {"CPU"})
    is_whole = count >= 1 and abs(count - round(count)) < _ROUNDING
    return is_whole and all(abs(used.get(n, 0) - count * wanted.get(n, 0)) < 1e-3 for n in names)


def packed(bundles: Sequence[Bundle], widths: Iterable[int]) -> Iterator[Layout]:
    """On as few nodes as each width allows, the widest first."""
    last = None
    for width in sorted((each for each in widths if each > 1), reverse=True):
        chunks: list[list[Bundle]] = [[]]
        gpus = 0.0
        for bundle in bundles:
            if gpus and gpus + bundle.gpus > width + _ROUNDING:
                chunks.append([])
                gpus = 0
            chunks[-1].append(bundle)
            gpus += bundle.gpus
        if len(chunks) < len(bundles) and (layout := Layout(tuple(map(merged, chunks)))) != last:
            yield (last := layout)


def layouts(request: Demand, widths: Iterable[int]) -> list[Layout]:
    """The best first. Ray accepts whatever holds the last."""
    bundles = tuple(sorted(request.bundles, key=lambda each: -each.gpus))
    if request.strategy == "STRICT_PACK":
        return [Layout((merged(bundles),))]
    if request.strategy == "STRICT_SPREAD":
        return [Layout(bundles, is_spread=True)]
    if request.strategy == "SPREAD":
        return [Layout(bundles, is_spread=True), Layout(bundles)]
    return [*packed(request.bundles, widths if len(bundles) > 1 else ()), Layout(bundles)]

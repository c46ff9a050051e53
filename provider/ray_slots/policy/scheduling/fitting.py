"""Which bundles fit on a node, and the ways in which a group can be laid out on nodes."""

from __future__ import annotations

import collections
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ray_slots.model.demand import IMPLICIT_RESOURCE, Bundle, Capacity, Condition, Demand

_ROUNDING = 1e-6
_RAYS_ROUNDING = 1e-3  # Ray keeps four decimals of an amount.
_MOST_SELECTORS = 8


class Layout(NamedTuple):
    parts: tuple[Bundle, ...]  # Each goes on one node.
    is_spread: bool = False  # No two of them may share a node.


def _amount(resources: Mapping[str, float], name: str) -> float:
    return resources.get(name, 1 if name.startswith(IMPLICIT_RESOURCE) else 0)


def _meets(condition: Condition, labels: Mapping[str, str]) -> bool:
    is_among = labels.get(condition.label) in condition.values
    return is_among == condition.is_among


def selects(bundle: Bundle, labels: Mapping[str, str]) -> bool:
    if not bundle.selectors:
        return True
    return any(
        all(_meets(condition, labels) for condition in selector) for selector in bundle.selectors
    )


def lacking(bundle: Bundle, resources: Mapping[str, float]) -> list[str]:
    """The names of the resources of which there is too little."""
    return [
        name for name, amount in bundle.resources if amount > _amount(resources, name) + _ROUNDING
    ]


def is_limited_per_node(bundle: Bundle) -> bool:
    """As by Ray Serve's `max_replicas_per_node`."""
    return any(name.startswith(IMPLICIT_RESOURCE) for name, _ in bundle.resources)


def whole_gpus(bundle: Bundle) -> int:
    return math.ceil(bundle.gpus - _RAYS_ROUNDING)


def fits(bundle: Bundle, capacity: Capacity) -> bool:
    return not lacking(bundle, capacity.resources) and selects(bundle, capacity.labels)


def how_many(bundle: Bundle, capacity: Capacity, most: int) -> int:
    if not selects(bundle, capacity.labels):
        return 0
    counts = [_amount(capacity.resources, name) / amount for name, amount in bundle.resources]
    return max(0, math.floor(min([most, *counts]) + _ROUNDING))


def remainder(capacity: Capacity, bundle: Bundle, count: int = 1) -> Capacity:
    resources = dict(capacity.resources)
    for name, amount in bundle.resources:
        resources[name] = _amount(resources, name) - count * amount
    return Capacity(resources, capacity.labels)


def total(bundles: Iterable[Bundle]) -> dict[str, float]:
    amounts: dict[str, float] = collections.defaultdict(float)
    for bundle in bundles:
        for name, amount in bundle.resources:
            amounts[name] += amount
    return dict(sorted(amounts.items()))


def _gpus_to_hold(bundles: Iterable[Bundle]) -> int:
    """A fraction is never split between two GPUs."""
    whole = 0
    left: list[float] = []
    for gpus in sorted((bundle.gpus for bundle in bundles if bundle.gpus), reverse=True):
        roomy = [place for place, room in enumerate(left) if gpus <= room + _ROUNDING]
        if gpus >= 1:
            whole += round(gpus)
        elif roomy:
            left[roomy[0]] -= gpus
        else:
            left.append(1 - gpus)
    return whole + len(left)


def merged(bundles: Sequence[Bundle]) -> Bundle:
    """One bundle that stands for all of these on the same node."""
    amounts = total(bundles)
    if (gpus := _gpus_to_hold(bundles)) > math.ceil(amounts.get("GPU", 0) - _ROUNDING):
        amounts["GPU"] = gpus
    selectors: list[tuple[Condition, ...]] = [()]
    for bundle in bundles:
        pairs = itertools.product(selectors, bundle.selectors or [()])
        combined = [tuple(sorted({*earlier, *own})) for earlier, own in pairs]
        selectors = list(dict.fromkeys(combined))[:_MOST_SELECTORS]
    return Bundle(tuple(amounts.items()), tuple(selectors) if any(selectors) else ())


def is_multiple(used: Mapping[str, float], bundle: Bundle) -> bool:
    """Whether some number of these, and nothing else, would use just that."""
    if not bundle.gpus:
        return False
    count = used.get("GPU", 0) / bundle.gpus
    if count < 1 or abs(count - round(count)) >= _ROUNDING:
        return False
    wanted = {"CPU": 0.0, **dict(bundle.resources)}
    return all(
        abs(used.get(name, 0) - count * amount) < _RAYS_ROUNDING for name, amount in wanted.items()
    )


def confined(layout: Layout, label: str, value: str) -> Layout:
    """The same, on nodes whose label has this value."""
    condition = Condition(label, (value,))
    return layout._replace(parts=tuple(part.narrowed(condition) for part in layout.parts))


def packed(bundles: Sequence[Bundle], widths: Iterable[int]) -> list[Layout]:
    """On as few nodes as each width allows, the widest first."""
    found: list[Layout] = []
    for width in sorted(widths, reverse=True):
        if width <= 1:
            break
        layout = _packed_into(bundles, width)
        if len(layout.parts) < len(bundles) and layout not in found:
            found.append(layout)
    return found


def _packed_into(bundles: Sequence[Bundle], width: int) -> Layout:
    nodes: list[list[Bundle]] = [[]]
    gpus = 0.0
    for bundle in bundles:
        if gpus and gpus + bundle.gpus > width + _ROUNDING:
            nodes.append([])
            gpus = 0
        nodes[-1].append(bundle)
        gpus += bundle.gpus
    return Layout(tuple(map(merged, nodes)))


def layouts(demand: Demand, widths: Iterable[int]) -> list[Layout]:
    """The best first. Ray accepts whatever holds the last."""
    bundles = tuple(sorted(demand.bundles, key=lambda bundle: -bundle.gpus))
    if demand.strategy == "STRICT_PACK":
        return [Layout((merged(bundles),))]
    if demand.strategy == "STRICT_SPREAD":
        return [Layout(bundles, is_spread=True)]
    if demand.strategy == "SPREAD":
        return [Layout(bundles, is_spread=True), Layout(bundles)]
    if len(bundles) == 1:
        return [Layout(bundles)]
    if sum(bundle.gpus for bundle in bundles) <= 1:
        return [Layout((merged(bundles),)), Layout(bundles)]
    return [*packed(demand.bundles, widths), Layout(bundles)]

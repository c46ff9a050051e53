"""Work that waits for a node, and the nodes that it could go to."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


class Condition(NamedTuple):
    """On one of a node's labels."""

    label: str
    values: tuple[str, ...]
    is_among: bool = True


class Bundle(NamedTuple):
    """What has to be on one node."""

    resources: tuple[tuple[str, float], ...]
    selectors: tuple[tuple[Condition, ...], ...] = ()  # Any will do, the first best.

    @property
    def gpus(self) -> float:
        return dict(self.resources).get("GPU", 0)

    def narrowed(self, *conditions: Condition) -> Bundle:
        """The same, for nodes that also meet these."""
        selectors = tuple((*own, *conditions) for own in self.selectors or [()])
        return self._replace(selectors=selectors)


class DemandKind(enum.Enum):
    MINIMUM = "min_workers"
    TASKS = "tasks"  # Or actors: Ray does not tell them apart.
    GROUP = "placement group"
    HOLDER = "stage instance"
    STAGE = "stage"  # It has yet to find a slot for which to ask for a holder.
    RESERVE = "request_resources"


@dataclass(frozen=True)
class Demand:
    kind: DemandKind
    bundles: tuple[Bundle, ...]  # Only a group has several.
    count: int = 1
    name: str = ""  # A group's id, or a stage's name.
    strategy: str = "PACK"
    same_label: str = ""  # Of a `topology_strategy`: all of the group's nodes have one value of it.

    @property
    def key(self) -> str:
        return f"{self.kind.name} {self.name or self.bundles}"

    @property
    def needs_new_node(self) -> bool:
        """These two have been counted against the running nodes already."""
        return self.kind in (DemandKind.MINIMUM, DemandKind.STAGE)


class Capacity(NamedTuple):
    resources: Mapping[str, float]
    labels: Mapping[str, str]


class Activity(enum.Enum):
    STARTING = "starting"
    IDLE = "idle"
    STORING = "storing"  # It runs nothing, and has objects that are still wanted.
    BUSY = "busy"
    ENDING = "ending"


@dataclass(frozen=True)
class RayNode:
    type: str
    is_draining: bool = False
    id: str = ""  # Ray's own.
    activity: Activity = Activity.BUSY
    available: Mapping[str, float] = field(default_factory=dict)
    total: Capacity = Capacity({}, {})
    idle_s: float = 0
    has_group: bool = False

    @property
    def is_idle(self) -> bool:
        return self.activity is Activity.IDLE and not self.is_draining


@dataclass(frozen=True)
class RayState:
    nodes: Mapping[str, RayNode] = field(default_factory=dict)  # The live ones, by our id.
    demands: tuple[Demand, ...] = ()


@dataclass(frozen=True)
class Wait:
    """A demand, as `status` shows it."""

    kind: str
    count: int
    resources: dict[str, float]  # Of one of the `count`. A group's are its bundles' together.
    since: float
    why: str
    can_be_served: bool = True

    @property
    def what(self) -> str:
        kind = "" if self.kind == DemandKind.TASKS.value else f" ({self.kind})"
        amounts = ", ".join(f'"{name}": {amount:g}' for name, amount in self.resources.items())
        return f"{self.count} x {{{amounts}}}{kind}"

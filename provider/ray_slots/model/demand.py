"""Work that waits for a node, and the nodes that it could go to."""

from __future__ import annotations

import enum
import functools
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

    @property
    def uses_the_slot(self) -> bool:
        """Whether it asks for a GPU or a type, and not only for what any node has."""
        names = (name for name, _ in self.resources)
        return any(name not in ("CPU", "memory") and not name.startswith("node:") for name in names)

    def narrowed(self, *conditions: Condition) -> Bundle:
        """The same, for nodes that also meet these."""
        selectors = tuple((*own, *conditions) for own in self.selectors or [()])
        return self._replace(selectors=selectors)


# Every node has one of each resource whose name begins so. These tell our own actors apart.
IMPLICIT_RESOURCE = "node:__internal_implicit_resource_"
HOLDERS_MARK = f"{IMPLICIT_RESOURCE}ray-slots-holder"
PLACEHOLDERS_MARK = f"{IMPLICIT_RESOURCE}ray-slots-placeholder"
JOBS_MARK = f"{IMPLICIT_RESOURCE}ray-slots-job-"
MARKS_AMOUNT = 0.001


def job_mark(number: int) -> str:
    return f"{JOBS_MARK}{number}"


class DemandKind(enum.Enum):
    MINIMUM = "min_workers"
    TASKS = "tasks"  # Or actors: Ray does not tell them apart.
    GROUP = "placement group"
    STAGE = "stage"  # It wants more instances.
    HOLDER = "stage instance"  # It has been given a slot, and needs a node there.
    JOBS = "jobs"
    ADMITTED_JOB = "job"  # It has been given a slot, as a holder has.
    RESERVE = "request_resources"


@dataclass(frozen=True)
class Demand:
    kind: DemandKind
    bundles: tuple[Bundle, ...]  # Only a group has several.
    count: int = 1
    name: str = ""  # Of a stage, a job or a type.
    strategy: str = "PACK"
    same_label: str = ""  # Of a `topology_strategy`: all of the group's nodes have one value of it.
    id: str = ""  # A stage's want, a holder's slot, or a job's number.

    @functools.cached_property
    def key(self) -> str:
        """Groups that are alike are one demand. Ray Train makes its own anew every minute."""
        what = self.id or self.name or self.bundles
        return f"{self.kind.name} {what} {self.strategy} {self.same_label}"

    @property
    def needs_new_node(self) -> bool:
        """Ray does not put these on a running node by itself."""
        return self.kind in (DemandKind.MINIMUM, DemandKind.STAGE, DemandKind.JOBS)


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
    has_holder: bool = False
    jobs: tuple[int, ...] = ()  # By number.
    has_objects: bool = False
    is_fetching: bool = False  # The arguments of a task, which has no GPU until they have come.

    def used(self, resource: str) -> float:
        return self.total.resources.get(resource, 0) - self.available.get(resource, 0)

    @property
    def is_idle(self) -> bool:
        return self.activity is Activity.IDLE and not self.is_draining


class ActorRole(enum.Enum):
    WORK = enum.auto()
    SERVICE = enum.auto()  # A Serve replica.
    HOLDER = enum.auto()  # Of the stages.
    PLACEHOLDER = enum.auto()

    @property
    def is_endless(self) -> bool:
        return self in (ActorRole.SERVICE, ActorRole.HOLDER)


@dataclass(frozen=True)
class Actor:
    id: str
    node: str  # Ray's id. One that has yet to start may be waiting at a node.
    role: ActorRole = ActorRole.WORK
    is_alive: bool = True
    uses_the_slot: bool = True  # It has asked for a GPU or a type, outside a placement group.
    gpu_positions: tuple[int, ...] = ()  # In its node's CUDA_VISIBLE_DEVICES, once it is alive.


@dataclass(frozen=True)
class Workers:
    """What a raylet says of its worker processes."""

    gpu_use: Mapping[int, float] = field(default_factory=dict)  # By position.
    has_task: bool = False
    has_driver: bool = False
    has_owner: bool = False  # Of an object, an actor or a task, which would fail without it.
    unplaced_tasks: frozenset[str] = frozenset()  # Those that they own, and that have no node.


@dataclass(frozen=True)
class Limits:
    least: dict[str, int] = field(default_factory=dict)  # Nodes, by type.
    most: dict[str, int] = field(default_factory=dict)
    total: int = 2**16

    def of(self, node_type: str) -> int:
        return self.most.get(node_type, self.total)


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

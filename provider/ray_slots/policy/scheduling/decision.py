"""What the scheduler answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ray_slots.model.demand import Wait
from ray_slots.model.jobs import JobOrders
from ray_slots.model.nodes import Shape
from ray_slots.model.placing import StageOrders
from ray_slots.model.sharing import Notice


class Promise(NamedTuple):
    """Ray's autoscaler is to launch a node of this type, and `create_node` to give it this slot."""

    slot: str
    type: str
    has_barrier: bool = False  # It takes no task until the rest of its group has come.
    shape: Shape | None = None  # By default its slot's.


class GiveWay(NamedTuple):
    node_id: str
    reason: str
    keeps: int = 0  # How many of its GPUs. With none, it ends as soon as nothing needs it.


class GpuHold(NamedTuple):
    """A GPU is kept for somebody."""

    who: str


@dataclass
class Decision:
    promises: list[Promise] = field(default_factory=list)
    barriers_to_lower: list[str] = field(default_factory=list)  # Of nodes whose group is complete.
    give_way: list[GiveWay] = field(default_factory=list)
    holds: dict[str, GpuHold] = field(default_factory=dict)  # By GPU.
    waits: dict[str, Wait] = field(default_factory=dict)  # By a demand's key, the oldest first.
    wanted_gpus: dict[str, str] = field(default_factory=dict)  # Each with the type to have it.
    idle_gpus: set[str] = field(default_factory=set)  # Of those that this cluster's nodes have.
    awaited_nodes: set[str] = field(default_factory=set)  # Somebody waits for their work to end.
    unneeded_nodes: set[str] = field(default_factory=set)  # Only these may time out.
    owners: set[str] = field(default_factory=set)  # Idle nodes that stay for what a worker owns.
    notices: dict[str, Notice] = field(default_factory=dict)  # By host.
    stages: StageOrders | None = None
    jobs: JobOrders | None = None

"""What the scheduler answers."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ray_slots.model.demand import Wait
from ray_slots.model.sharing import Notice


class Promise(NamedTuple):
    """Ray's autoscaler is to launch a node of this type, and `create_node` to give it this slot."""

    slot: str
    type: str
    has_barrier: bool = False  # It takes no task until the rest of its group has come.


class GiveWay(NamedTuple):
    node_id: str
    to: str


class GpuHold(NamedTuple):
    """A GPU is kept for somebody."""

    who: str
    stage_slot: str = ""  # If it is a stage that waits: the slot that it is to have.


@dataclass
class Decision:
    promises: list[Promise] = field(default_factory=list)
    barriers_to_lower: list[str] = field(default_factory=list)  # Of nodes whose group is complete.
    give_way: list[GiveWay] = field(default_factory=list)
    holds: dict[str, GpuHold] = field(default_factory=dict)  # By GPU.
    waits: dict[str, Wait] = field(default_factory=dict)  # By a demand's key, the oldest first.
    wanted_gpus: dict[str, str] = field(default_factory=dict)  # Each with the type to have it.
    idle_nodes: set[str] = field(default_factory=set)
    needed_nodes: set[str] = field(default_factory=set)  # They must not time out just now.
    notices: dict[str, Notice] = field(default_factory=dict)  # By host.

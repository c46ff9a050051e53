"""What the stage controller writes down on the head, for `status` and for the autoscaler."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from ray_slots.model.demand import HOLDERS_MARK, MARKS_AMOUNT
from ray_slots.protocol.codec import decode
from ray_slots.protocol.plan import Plan


@dataclass(frozen=True)
class ListedInstance:
    id: str
    type: str
    address: str
    slot: str
    version: str
    is_ready: bool
    requests: int | None  # In flight through the front door. None without a route.
    by_hand: bool
    why_fresh: str = "an earlier release started it"  # Empty if its service is a fork.
    step: str = "not ready"
    age_s: int = 0
    rank: int = 0


@dataclass(frozen=True)
class ListedStage:
    name: str
    crashes: int  # Failed starts too.
    last_error: str
    waiting_s: int | None  # For a slot.
    why_waiting: str


@dataclass(frozen=True)
class StagesView:
    instances: tuple[ListedInstance, ...] = ()
    notices: tuple[str, ...] = ()
    stages: tuple[ListedStage, ...] = ()
    orders: dict[str, str] = field(default_factory=dict)  # By slot: the type that is to have it.
    idle_slots: tuple[str, ...] = ()  # Those whose instances would all give way.
    unmet: tuple[str, ...] = ()  # The stages that want a slot, and have found none.


def holders_resources(plan: Plan, slot_type: str) -> dict[str, float]:
    gpus = plan.types[slot_type]["resources"].get("GPU", 0)
    return {slot_type: 1, HOLDERS_MARK: MARKS_AMOUNT, **({"GPU": gpus} if gpus else {})}


def read(text: str) -> StagesView:
    try:
        return decode(StagesView, json.loads(text))
    except ValueError:  # It has yet to be written, or is damaged. Its writer will replace it.
        return StagesView()

"""What the stage controller writes down on the head, for `status`."""

from __future__ import annotations

import json
from dataclasses import dataclass, field

from ray_slots.protocol.codec import decode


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
    # As measured:
    start_s: float | None = None
    wake_s: float | None = None
    service_s: float | None = None
    concurrency: int | None = None
    asleep_on: tuple[str, ...] = ()


@dataclass(frozen=True)
class ListedStep:
    stage: str
    service_s: float | None
    queue: int
    instances: int
    is_bottleneck: bool


@dataclass(frozen=True)
class StagesView:
    instances: tuple[ListedInstance, ...] = ()
    notices: tuple[str, ...] = ()
    stages: tuple[ListedStage, ...] = ()
    pipelines: dict[str, tuple[ListedStep, ...]] = field(default_factory=dict)


def read(text: str) -> StagesView:
    try:
        return decode(StagesView, json.loads(text))
    except ValueError:  # It has yet to be written, or is damaged. Its writer will replace it.
        return StagesView()

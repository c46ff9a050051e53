"""What the stage controller writes down on the head: for `status`, and for its own successor."""

from __future__ import annotations

import json
from dataclasses import dataclass

from ray_slots.protocol.codec import decode


@dataclass(frozen=True)
class ListedInstance:
    id: str
    type: str
    address: str
    slot: str
    version: str
    created: float
    is_ready: bool
    requests: int | None  # In flight through the front door. None without a route.
    by_hand: bool
    why_fresh: str = "an earlier release started it"  # Empty if its service is a fork.


@dataclass(frozen=True)
class StagesView:
    instances: tuple[ListedInstance, ...] = ()
    notices: tuple[str, ...] = ()
    to_restart: tuple[str, ...] = ()  # The ids that `instance restart` has yet to replace.


def read(text: str) -> StagesView:
    try:
        return decode(StagesView, json.loads(text))
    except ValueError:  # It has yet to be written, or is damaged. Its writer will replace it.
        return StagesView()

"""What the front door and the couriers say to each other, in HTTP. See `stages/courier.py`."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from ray_slots.model.instances import Courier

ORDER = "X-Ray-Slots-Order"  # A `StepOrder`, in JSON.
OUTCOME = "X-Ray-Slots-Outcome"  # A reply without it is the service's own.
SECRET = "X-Ray-Slots-Secret"


class Outcome(enum.Enum):
    KEPT = "kept"  # The body is a `KeptReply`, in JSON. With the others, it is the cause.
    INPUT_LOST = "input lost"
    FAILED = "failed"


@dataclass(frozen=True)
class KeptReply:
    """A step's reply, on the disk of its host."""

    name: str
    size: int
    content_type: str


@dataclass(frozen=True)
class StepOrder:
    instance: str
    target: str  # The client's path and query.
    keep_as: str = ""  # Without it, the reply is passed back.
    input: KeptReply | None = None  # Without it, the input is this request's body.
    source: Courier | None = None  # One that has the input, if any is left on its host.


@dataclass(frozen=True)
class WantedReplies:
    """Of those that a door has named so far. Any other can be removed."""

    door: str
    next_number: int
    numbers: tuple[int, ...]

    def includes(self, name: str) -> bool:
        door, _, number = name.partition("-")
        if door != self.door or not number.isdigit():
            return False
        return int(number) >= self.next_number or int(number) in self.numbers

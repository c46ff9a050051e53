"""What becomes of a stage's instance that is drained, lost or out of date."""

from __future__ import annotations

import enum

from ray_slots.model.spec import Stage

_LAST_CALL_S = 5.0


class Action(enum.Enum):
    WAIT = enum.auto()
    CREATE = enum.auto()
    RETIRE = enum.auto()


def is_last_call(left_s: float) -> bool:
    """Before a drain's deadline, an instance leaves even with no replacement."""
    return left_s < _LAST_CALL_S


def is_made_again(stage: Stage | None, by_hand: bool, instances: int) -> bool:
    """For one that is lost. `stage` is None if the file no longer has it.

    `instances` are the scaler's. Behind the door, that makes another if requests still need one.
    """
    if stage is None or by_hand:
        return stage is not None
    return not (stage.is_served or (stage.policy and instances >= stage.policy.max))


def for_rollout(instances: int, under_way: int, has_a_slot: bool, expects_a_slot: bool) -> Action:
    """For an instance that is out of date. Without a free slot, it has to give up its own."""
    if under_way >= max(1, instances // 4):
        return Action.WAIT
    if has_a_slot:
        return Action.CREATE
    return Action.WAIT if under_way or expects_a_slot else Action.RETIRE

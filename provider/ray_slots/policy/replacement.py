"""What becomes of a stage's instance that is drained, lost or out of date."""

from __future__ import annotations

from ray_slots.model.spec import Stage

_LAST_CALL_S = 5.0
_PASSING_S = 20.0  # A rollout waits this long for a slot that may only have a short task.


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


def may_begin(instances: int, under_way: int) -> bool:
    """Whether a rollout replaces one more."""
    return under_way < max(1, instances // 4)


def takes_own_slot(under_way: int, may_a_slot_come: bool, waited_s: float) -> bool:
    """For an instance that is out of date, when there is no free slot for its successor."""
    return not (under_way or (may_a_slot_come and waited_s < _PASSING_S))

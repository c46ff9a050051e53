"""A stage's durations and targets: the cluster file's, or else multiples of what was measured."""

from __future__ import annotations

from ray_slots.model.measures import Measures
from ray_slots.model.spec import Policy, Stage

_LEAST_TURN_S = 10.0
_STARTS_A_TURN = 3
_LEAST_COOLDOWN_S = 30.0
_STARTS_A_COOLDOWN = 20
_LEAST_QUIET_S = 30.0


def turn_s(policy: Policy, start_s: float) -> float:
    """`start_s` is what it takes to bring the instance back."""
    if policy.turn_s is not None:
        return policy.turn_s
    return max(_LEAST_TURN_S, _STARTS_A_TURN * start_s)


def cooldown_s(stage: Stage, measures: Measures) -> float:
    """It can be long behind the door, where an unused instance gives way to whoever wants it."""
    assert stage.policy
    if stage.policy.cooldown_s is not None:
        return stage.policy.cooldown_s
    starts = _STARTS_A_COOLDOWN if stage.is_served else 1
    return max(_LEAST_COOLDOWN_S, starts * (measures.start_s or 0))


def quiet_s(measures: Measures) -> float:
    """For which a finished job or a WebSocket keeps its instance busy, after its last word."""
    return max(_LEAST_QUIET_S, measures.start_s or 0)


def target_requests(policy: Policy, measures: Measures) -> float:
    """What an instance works on at once, and the next."""
    return policy.target_requests or measures.concurrency + 1

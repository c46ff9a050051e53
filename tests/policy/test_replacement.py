import pytest

from ray_slots.model.spec import Policy, Stage
from ray_slots.policy.replacement import Action, for_rollout, is_made_again


@pytest.mark.parametrize(
    ("stage", "by_hand", "expected"),
    [
        (Stage("serve"), False, True),
        (Stage("serve", policy=Policy(max=2)), False, False),
        (Stage("serve", policy=Policy(), route="/a"), False, False),
        (Stage("serve", policy=Policy(max=1), route="/a"), True, True),
        (None, True, False),
    ],
)
def test_a_lost_instance_is_made_again_if_it_is_still_wanted(stage, by_hand, expected):
    assert is_made_again(stage, by_hand, 2) == expected


@pytest.mark.parametrize(
    ("instances", "under_way", "has_a_slot", "step"),
    [
        (1, 0, True, Action.CREATE),
        (1, 0, False, Action.RETIRE),
        (7, 1, True, Action.WAIT),
        (8, 1, True, Action.CREATE),
        (8, 1, False, Action.WAIT),
        (8, 2, True, Action.WAIT),
    ],
)
def test_a_rollout_takes_a_few_at_a_time_and_prefers_free_slots(
    instances, under_way, has_a_slot, step
):
    assert for_rollout(instances, under_way, has_a_slot, expects_a_slot=False) is step


def test_no_instance_gives_up_its_slot_while_another_slot_is_on_its_way_back():
    assert for_rollout(2, 0, has_a_slot=False, expects_a_slot=True) is Action.WAIT

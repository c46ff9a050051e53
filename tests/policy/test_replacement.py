import pytest

from ray_slots.model.spec import Policy, Stage
from ray_slots.policy.replacement import is_made_again, may_begin, takes_own_slot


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
    ("instances", "under_way", "expected"),
    [(1, 0, True), (7, 1, False), (8, 1, True), (8, 2, False)],
)
def test_a_rollout_takes_a_few_at_a_time(instances, under_way, expected):
    assert may_begin(instances, under_way) is expected


@pytest.mark.parametrize(
    ("under_way", "may_a_slot_come", "waited_s", "expected"),
    [(0, False, 0, True), (1, False, 99, False), (0, True, 19, False), (0, True, 21, True)],
)
def test_an_instance_gives_up_its_own_slot_only_if_no_other_is_on_its_way(
    under_way, may_a_slot_come, waited_s, expected
):
    assert takes_own_slot(under_way, may_a_slot_come, waited_s) is expected

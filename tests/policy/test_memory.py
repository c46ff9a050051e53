import pytest

from ray_slots.policy import memory


@pytest.mark.parametrize(
    ("excess", "rivals", "short_for_s", "gives_way"),
    [
        (5, [], 1, True),
        (5, [0, 4], 1, True),
        (5, [6], 1, False),
        (5, [], 0.1, False),  # The others may not have noticed yet.
        (5, [6], 11, True),  # That one is stalled, or lies.
        (0, [], 3600, False),
    ],
)
def test_the_slot_furthest_over_its_share_gives_way(excess, rivals, short_for_s, gives_way):
    assert memory.gives_way(excess, rivals, short_for_s) == gives_way


def test_the_less_room_a_host_has_the_more_often_it_is_read():
    assert [memory.pause_s(gib * 2**30) for gib in (-1, 2, 100)] == [0.1, 0.5, 3]

import pytest

from ray_slots.policy import sleeping


@pytest.mark.parametrize(
    ("used", "share", "released", "is_short"),
    [
        (2, 1, None, False),
        (3, 1, None, True),
        (12, 0.5, None, False),
        (3, 1, 20, False),
        (5, 1, 20, True),
    ],
)
def test_a_start_needs_most_of_its_share_and_a_wake_what_was_released(
    used, share, released, is_short
):
    assert sleeping.is_gpu_short(used, 24, share, released) == is_short


def test_gpus_that_cannot_be_read_end_no_sleeper():
    assert not sleeping.is_gpu_short(used=0, total=0, share=1, released=0)

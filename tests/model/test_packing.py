import pytest

from ray_slots.model.packing import NARROW_LABEL, selectors

GPU, CPU = {"GPU": 1.0}, {"CPU": 1}


def test_bundles_with_gpus_keep_off_nodes_that_have_too_few_for_all():
    wide, own = {NARROW_LABEL: "!in(1,2)"}, {"zone": "a"}
    assert selectors([CPU, GPU, {"GPU": 2}], [own, {}, own]) == [own, wide, {**wide, **own}]


@pytest.mark.parametrize(
    ("bundles", "own"),
    [
        ([CPU, {"GPU": 4}], [{}, {}]),
        ([GPU, GPU, {"GPU": 0.5}], [{}, {}, {}]),
        ([GPU, GPU], [{"ray.io/node-id": "ab12"}, {}]),
    ],
    ids=["one bundle has them all", "a fraction", "a node by name"],
)
def test_a_group_that_cannot_be_spread_or_needs_a_running_node_is_left_alone(bundles, own):
    assert selectors(bundles, own) == own

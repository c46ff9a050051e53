import pytest

from ray_slots.model.measures import Measures
from ray_slots.model.spec import Policy
from ray_slots.policy import demand
from ray_slots.policy.scaling import Load, Reading, RequestCounts, StageState


def stage(*loads, policy=None, **more):
    found = tuple(Load(str(n), 99, *load) for n, load in enumerate(loads))
    more = {"coming": 0, "since_change_s": 99, "has_queue": True, "cooldown_s": 30, **more}
    return Reading(StageState("a", policy or Policy(1, 3), found, **more))


@pytest.mark.parametrize(
    ("reading", "change"),
    [
        (stage((81, 0)), 1),
        (stage((50, 3)), 1),
        (stage((80, 2)), 0),
        (stage((99, 9), (99, 9), (99, 9)), 0),
        (stage((99, 9), since_change_s=29), 0),
        (stage((99, 9), coming=1), 0),
        (stage((99, 9), policy=Policy(warmup_s=100)), 0),
        (stage(since_change_s=0), 1),
        (stage(policy=Policy(0), backlog=1), 1),
        (stage((15, 0), (5, 0)), -1),
        (stage((5, 0)), 0),
        (stage((5, 1), (5, 0)), 0),
        (stage((None, 0), (5, 0)), 0),
        (stage((5, None), (5, 0)), 0),
        (stage((None, 0, False), (None, 0, False)), -1),
        (stage((None, None, False), (None, None, False), has_queue=False), 0),
    ],
)
def test_a_stage_without_a_route_follows_its_signals(reading, change):
    assert reading.change == change


def test_the_least_busy_goes_first_and_a_decision_carries_its_numbers():
    reading = stage((90, 4), (84, 1))
    assert str(reading) == "a: 2 instances (min 1, max 3), utilisation 87%, queue 2.5"
    assert reading.spare[0].id == "1"


IDLE, BY_HAND, WORKING = (None, None, False), (None, None, False, True), (90, None)
POLLED = (*IDLE, False, 0, True)


def routed(requests, *loads, limits=(0, 4), **more):
    asked = (
        RequestCounts(*requests) if isinstance(requests, tuple) else RequestCounts(*[requests] * 4)
    )
    return stage(*loads, policy=Policy(*limits), has_queue=False, demand=asked, **more)


def loaded(requests, per_second, *loads, short_s=60):
    """Its requests take a second, and its start a minute."""
    counts = (*[requests] * 3, 99, per_second, per_second, short_s)
    return routed(counts, *loads, measures=Measures(start_s=60, service_s=1))


@pytest.mark.parametrize(
    ("reading", "change"),
    [
        (routed(0), 0),
        (routed((1, 0, 1, 1), since_change_s=0), 1),
        (routed(5), 3),
        (routed(99, IDLE, since_change_s=0), 3),
        (routed(5, coming=2), 1),
        (routed((9, 2, 9, 9), IDLE), 0),
        (routed(9, silent=4), 0),
        (routed(1, silent=1), 1),
        (routed(0, IDLE, IDLE), -2),
        (routed(0, IDLE, IDLE, limits=(1, 4)), -1),
        (routed((0, 0, 0, 3), IDLE, IDLE), 0),
        (routed(0, IDLE, since_change_s=29), 0),
        (routed(0, WORKING), 0),
        (routed(0, POLLED), 0),
        (routed(0, BY_HAND, BY_HAND, limits=(0, 1)), 0),
        (routed(0, BY_HAND, IDLE, limits=(1, 1)), 0),
    ],
)
def test_a_stage_with_a_route_follows_its_requests(reading, change):
    assert max(reading.change, -len(reading.spare)) == change


@pytest.mark.parametrize(
    ("donor", "taker", "yields"),
    [
        (stage((0, 0), (1, 0)), stage((99, 9)), True),
        (stage((0, 0)), stage((99, 9)), False),
        (stage((50, 0), (50, 0)), stage((99, 9)), False),
        (routed((0, 0, 0, 9), IDLE, IDLE), routed(9, IDLE), True),
        (routed(9, IDLE, IDLE), routed(1), True),
        (routed(1, IDLE), routed(1), False),
        (routed(0, IDLE, limits=(1, 4)), routed(1), False),
        (routed(0, BY_HAND), routed(1), False),
        (routed(9, IDLE, IDLE), routed(9, IDLE), False),
        (routed(1, IDLE, IDLE), routed(20, IDLE), True),
        (loaded(9, 3, IDLE, IDLE, IDLE), loaded(9, 1, IDLE), True),
        (loaded(9, 2, IDLE, IDLE), loaded(90, 1, IDLE), False),
        (loaded(4, 0.7, IDLE, IDLE), loaded(99, 1, IDLE), True),
        (loaded(2, 0.9, IDLE, IDLE), loaded(99, 1, IDLE), False),
        (loaded(1, 0, IDLE, IDLE), loaded(9, 1, IDLE, short_s=50), False),
        (loaded(1, 0, IDLE, IDLE), loaded(9, 1, IDLE, short_s=51), True),
    ],
)
def test_a_slot_goes_at_once_to_a_stage_that_has_more_use_for_it(donor, taker, yields):
    assert donor.yields_to(taker) == yields


def test_a_peak_is_remembered_for_the_cooldown_in_little_memory():
    traffic, seen = demand.Traffic(), {}
    for tick in range(1000):
        count = {10: 7, 400: 3}.get(tick, 1)
        traffic.add(demand.Sample(tick / 10, count, count), remembered_s=60, averaged_s=2)
        seen[tick] = traffic.counts(start_s=1, cooldown_s=60)
        assert len(traffic.samples) < 30
    assert [seen[10], seen[29], seen[40]] == [
        RequestCounts(7, 1, 7, 7),
        RequestCounts(1, 1, 7, 7),
        RequestCounts(1, 1, 1, 7),
    ]
    assert [seen[tick].lasting for tick in (609, 612, 999)] == [7, 3, 3]

import pytest

from ray_slots.policy import head_restart
from ray_slots.policy.head_restart import Scope


def restarts(lives_s, only_gcs=True, is_stored=True):
    """The pause and the scope after each of these runs."""
    now, memory, found = 0, head_restart.FailureRun(), []
    for life_s in lives_s:
        restart, memory = head_restart.decide(only_gcs, is_stored, 300, memory, now + life_s)
        found.append((restart.at - now - life_s, restart.scope))
        now = restart.at
    return found


@pytest.mark.parametrize(
    ("only_gcs", "is_stored", "scope"),
    [(True, True, Scope.GCS), (False, True, Scope.HEAD), (True, False, Scope.EMPTY)],
)
def test_no_more_is_started_again_than_has_to_be(only_gcs, is_stored, scope):
    assert restarts([5], only_gcs, is_stored) == [(0, scope)]


def test_pauses_grow_while_it_keeps_failing_and_a_good_run_ends_that():
    assert [pause for pause, _ in restarts([1] * 7 + [100])] == [0, 1, 3, 7, 15, 30, 30, 0]


def test_a_state_is_given_up_only_when_no_worker_waits_for_it_any_more():
    scopes = [scope for _, scope in restarts([1] * 30)]
    assert scopes == [Scope.GCS] * 24 + [Scope.EMPTY] * 6

"""Three users' clusters at real time scales. `make simulate-weeks` runs whole weeks."""

from ray_slots.policy.scheduling.turns import Stance, Turns
from testbed.simulator import traces, weeks
from testbed.simulator.traces import DAY_S, HOUR_S, Piece

CROWDED = [
    *(Piece(0, "sweeper", "group", 1, (2 + number / 7) * HOUR_S) for number in range(20)),
    Piece(HOUR_S, "trainer", "actor", 4, 3 * DAY_S),
    Piece(HOUR_S, "prototyper", "task", 2, 10),
]


def test_hours_of_trials_give_way_to_days_of_training_and_no_gpu_idles_beside_a_waiter():
    outcome = weeks.simulate(0, CROWDED)
    assert outcome.failures == [] and outcome.unused_launches == 0
    assert max(outcome.began[piece] for piece in CROWDED[-2:]) < 4 * HOUR_S


def test_idle_gpus_that_do_not_give_way_are_found(monkeypatch):
    monkeypatch.setattr(Turns, "stance", lambda *_: Stance.STAYS)
    monkeypatch.setattr(weeks, "_IDLE_S", 30)
    pieces = [Piece(0, "sweeper", "task", 4, 10) for _ in range(3)]
    pieces.append(Piece(30, "trainer", "task", 4, 10))
    assert "GPUs idle beside" in weeks.simulate(0, pieces).failures[0]


def test_the_models_that_it_is_compared_with():
    pieces = [Piece(0, user, "task", 3, 10 * (1 + n)) for n, user in enumerate(traces.USERS)]
    pieces += [Piece(1, "prototyper", "task", 4, 100), Piece(2, "prototyper", "task", 2, 5)]
    assert list(map(traces.like_slurm(pieces).get, pieces)) == [0, 0, 0, 10, 20]
    assert list(map(traces.on_whole_hosts(pieces).get, pieces)) == [0, 0, 0, 30, 130]

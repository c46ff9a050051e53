import pytest

from ray_slots.config.reading import cluster
from ray_slots.host.state.holds import Holds
from ray_slots.host.state.ledger import HISTORY_BYTES, Ledger
from ray_slots.model.lifecycle import TRANSITIONS, InvalidTransition, State
from ray_slots.model.spec import HostSettings
from ray_slots.protocol.records import Record
from testbed.cluster import cluster_file
from testbed.system import find


@pytest.fixture
def ledger(tmp_path):
    return Ledger(HostSettings("c", "h", str(tmp_path)), "h/0")


@pytest.mark.parametrize(("source", "target"), TRANSITIONS)
def test_each_edge_is_stored_with_its_cause(ledger, source, target):
    ledger.move(Record(source), target)
    (event,) = ledger.history()
    assert ledger.read().state is target
    assert (event.source, event.target, event.cause) == (
        source,
        target,
        TRANSITIONS[source, target],
    )


def test_every_other_move_is_refused_with_the_history(ledger):
    ledger.move(Record(), State.STARTING, "the first")
    for pair in {(a, b) for a in State for b in State} - set(TRANSITIONS):
        with pytest.raises(InvalidTransition, match="the first"):
            ledger.move(Record(pair[0]), pair[1])


def test_history_is_bounded_and_keeps_the_newest(ledger, tmp_path):
    for number in range(1000):
        ledger.move(Record(), State.CACHED, f"{number} {'x' * 1000}")
    assert sum(f.stat().st_size for f in find(tmp_path, "history*")) < 2.1 * HISTORY_BYTES
    assert ledger.history()[-1].cause.startswith("999 ")


def test_a_damaged_cordon_still_holds(tmp_path):
    (tmp_path / "gpus").mkdir()
    (tmp_path / "gpus/0.json").write_text('{"format": 1, "cord')
    assert "damaged" in Holds(str(tmp_path)).read("0").cordon.why


@pytest.mark.parametrize(
    ("written", "is_clean", "pause_s"),
    [({}, True, 0), ({}, False, 5), ({"reuse_cooldown_s": 5}, True, 5)],
)
def test_a_slot_that_is_seen_clean_cools_only_if_the_file_says_so(written, is_clean, pause_s):
    given = {"hosts": {"localhost": {"slots": [{"gpus": 0, "types": "t"}]}}, **written}
    timing = cluster.complete(cluster_file(given)).fleet.hosts["localhost"].settings.timing
    assert timing.pause_s(is_clean) == pause_s

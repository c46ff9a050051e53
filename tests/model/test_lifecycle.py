from pathlib import Path

import pytest

from ray_slots.model.lifecycle import TRANSITIONS, State
from testbed import diagram

RECORDED = [state for state in State if state not in (State.UNREACHABLE, State.OFF)]


@pytest.mark.parametrize("state", RECORDED)
def test_each_state_leads_back_to_free(state):
    reached = {state}
    for _ in State:
        reached |= {target for source, target in TRANSITIONS if source in reached}
    assert State.FREE in reached


def test_a_node_leaves_only_through_stopping_or_to_linger():
    with_node = {State.STARTING, State.RUNNING, State.DRAINING, State.STOPPING}
    exits = {edge for edge in TRANSITIONS if edge[0] in with_node and edge[1] not in with_node}
    assert exits == {(state, State.COOLING) for state in with_node - {State.STARTING}}


def test_the_manuals_diagram_is_drawn_from_the_table():
    manual = (Path(__file__).parents[2] / "docs/architecture.md").read_text()
    assert diagram.lifecycle() in manual, "paste in the output of: python -m testbed.diagram"

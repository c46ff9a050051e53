"""What earlier releases have stored on a host.

`format-1` is part of a `state_dir` that 0.1.0 (commit d6bfc70) wrote, with a head, a running node,
a warm one and a cordon. `events.json` is what that release printed for it.
"""

import json
import shutil
from pathlib import Path

import pytest

from ray_slots.model.lifecycle import Event
from ray_slots.protocol import records
from ray_slots.protocol.plan import Plan
from testbed.system import find

STORED = Path(__file__).with_name("format-1")
BOOKKEEPING = {"protocol", "reader"}  # By which 0.1.0 told releases apart.


def lost(stored, opened, where=""):
    """The places of what has not come through."""
    if isinstance(stored, dict) and isinstance(opened, dict):
        for key in stored.keys() - BOOKKEEPING:
            yield from lost(stored[key], opened.get(key, "missing"), f"{where}.{key}")
    elif stored != opened:
        yield where


@pytest.mark.parametrize(
    ("name", "kind", "count"),
    [
        ("record.json", records.Record, 4),
        ("history.jsonl", Event, 7),
        ("gpus/*.json", records.Marks, 1),
        ("plan.json", Plan, 1),
    ],
)
def test_each_file_opens_whole(name, kind, count):
    lines = [line for path in find(STORED, name) for line in path.read_bytes().splitlines()]
    assert len(lines) == count
    for line in lines:
        again = records.dumps(records.loads(kind, line, name))
        assert list(lost(json.loads(line), json.loads(again))) == []


def test_its_history_and_its_cordon_are_shown(bed):
    shutil.copytree(STORED, bed.folder / "state")
    cluster = bed.cluster({"localhost": {"slots": [{"gpus": "0-2", "types": "t"}]}})
    printed = json.loads((STORED / "events.json").read_text())
    assert json.loads(cluster.cli("events", "--json")) == {**printed, "jobs": []}
    slot = cluster.slots()["localhost/2"]
    assert slot["state"] == "cordoned" and "a loud fan" in slot["reason"]

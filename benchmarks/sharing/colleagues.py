"""Clusters that share one host's GPUs."""

import collections
import json
import sys
import time
from pathlib import Path

from benchmarks.latency import await_warm
from benchmarks.sharing import rig as rigs
from benchmarks.sharing.slurm import Slurm
from ray_slots.cli import timeline
from ray_slots.model.lifecycle import Event, State
from ray_slots.protocol.codec import decode

_TASK_S = 5
_LOAD_S = 300
_NAMES = ("first", "second", "third")


def _clusters(count, gpus, stem=""):
    entries, made = [{"gpus": f"0-{gpus - 1}", "types": "w"}], []
    for name in _NAMES[:count]:
        made.append(rigs.up(stem + name, entries, made[0] if made else None))
    await_warm(made[0], count * gpus)
    return made


def _draw(both, since, path):
    """Each cluster's own history, with its name as the type."""
    events = []
    for rig in both:
        listed = json.loads(rig.cluster.cli("events", "gpus", "--json"))["events"]
        for each in (e for e in listed if e["time"] > since and e["node_id"]):
            state = State.FREE if each["target"] == "cooling" else each["target"]
            name = f"cluster {rig.cluster.config['cluster_name']}"
            events.append(decode(Event, {**each, "target": state, "node_type": name}))
    events.sort(key=lambda each: each.time)
    Path(path).write_text(timeline.draw(sorted({e.slot for e in events}), events, time.time()))


def two(count, picture=None):
    (first, second), samples = _clusters(2, 4), collections.defaultdict(list)
    for rig in (first, second):
        rigs.first_line_s(rig, 1)  # A driver's first task is slow.

    def from_zero():
        rigs.empty(first, second)
        await_warm(first, 8)

    for _ in range(count):
        from_zero()
        samples["colleague: a cached launch, s"].append(rigs.first_line_s(first, 1))
        first.ask("submit", [(1, 2)] * 4)
        first.ask("await")
        first.await_workers(4)
        samples["colleague: beside idle nodes, s"].append(rigs.first_line_s(second, 1))
        first.ask("submit", [(1, _TASK_S)] * 200)
        first.await_workers(4)
        time.sleep(2)
        samples["colleague: beside a sweep, s"].append(rigs.first_line_s(second, 1))
        first.ask("cancel")
        from_zero()
        began = min(rig.ask("group", (3, _TASK_S)) for rig in (first, second))
        ends = [end for rig in (first, second) for _, end in rig.ask("await")]
        samples["colleague: two groups of three, s"].append(max(ends) - began)
        print({name: round(each[-1], 2) for name, each in samples.items()}, file=sys.stderr)
    if picture:
        from_zero()
        began = first.ask("submit", [(1, _TASK_S)] * 32)
        time.sleep(12)
        second.ask("submit", [(1, _TASK_S)] * 8)
        first.ask("await")
        _draw((first, second), began, picture)
    for rig in (first, second):
        rig.close()
    return samples


def _figures(name, spans_by_cluster, began):
    """A cluster's wait is the longest time for which none of its tasks was running."""
    end, worked, waits = began + _LOAD_S, [], []
    for spans in spans_by_cluster:
        clipped = sorted((start, min(stop, end)) for start, stop in spans if start < end)
        worked.append(sum(stop - start for start, stop in clipped))
        last, gaps = began, []
        for start, stop in [*clipped, (end, end)]:
            gaps.append(start - last)
            last = max(last, stop)
        waits.append(max(gaps))
    return {
        f"{name}: furthest from its share, %": [
            max(abs(300 * e / sum(worked) - 100) for e in worked)
        ],
        f"{name}: GPUs at work, %": [100 * sum(worked) / (6 * _LOAD_S)],
        f"{name}: longest wait, s": [max(waits)],
    }


def three(_):
    tasks = 6 * _LOAD_S // _TASK_S
    clusters = _clusters(3, 6, "fair-")
    began = min(rig.ask("submit", [(1, _TASK_S)] * tasks) for rig in clusters)
    time.sleep(_LOAD_S + _TASK_S + 1)
    samples = _figures("three clusters", [rig.ask("cancel") for rig in clusters], began)
    for rig in clusters:
        rig.close()
    return samples


def three_on_slurm(_):
    with Slurm(6, _NAMES) as slurm:
        began = time.time()
        for account in _NAMES:
            slurm.submit(1, _TASK_S, account, count=6 * _LOAD_S // _TASK_S)
        time.sleep(_LOAD_S + _TASK_S + 1)
        spans = slurm.spans(0)
    by_account = [[each[1:] for each in spans if each[0] == name] for name in _NAMES]
    return _figures("three on Slurm", by_account, began)

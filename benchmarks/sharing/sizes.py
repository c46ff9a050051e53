"""Slots that join and split."""

import collections
import random
import time

from benchmarks.latency import await_warm
from benchmarks.sharing import rig as rigs
from benchmarks.sharing.slurm import Slurm
from ray_slots.config.reading import cluster, slots
from ray_slots.config.reading.offers import offers_of
from ray_slots.model.demand import Bundle, Demand, DemandKind, Limits, RayNode, RayState
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Node, NodeView, SlotStatus
from ray_slots.policy.placement import SlotMap
from ray_slots.policy.scheduling import scheduler
from ray_slots.policy.scheduling.observation import Observation, SchedulerMemory
from testbed.cluster import cluster_file

_TASK_S = 6
_TRACE = [(gpus, _TASK_S) for gpus in (1, 2, 4) for _ in range(16 // gpus)]
random.Random(0).shuffle(_TRACE)


def _entry(gpus, width):
    cpus = 1 if width == "any" else width  # That is for each GPU.
    return {"gpus": gpus, "gpus_per_slot": width, "types": f"w-{width}", "cpus": cpus}


def _sizes(gpus, *widths):
    return [_entry(f"0-{gpus - 1}", each) for each in widths]


def join(count):
    rig, samples = rigs.up("join", _sizes(4, 1, 2, 4)), collections.defaultdict(list)
    rigs.first_line_s(rig, 1)  # A driver's first task is slow.
    for _ in range(count):
        rigs.empty(rig)
        await_warm(rig, 4)
        samples["join: a cached launch, s"].append(rigs.first_line_s(rig, 1))
        rig.ask("submit", [(1, 2)] * 4)
        rig.ask("await")
        rig.await_workers(4)
        samples["join: four idle nodes to one, s"].append(rigs.first_line_s(rig, 4))
    rig.close()
    return samples


def trace(_):
    layouts = {
        "sizes 1, 2, 4 and 8": _sizes(8, 1, 2, 4, 8),
        "fixed 4 + 2 + 1 + 1": [_entry("0-3", 4), _entry("4-5", 2), _entry("6-7", 1)],
        "fixed 4 + 4": _sizes(8, 4),
    }
    samples = {"trace: ideal, s": [sum(gpus * seconds for gpus, seconds in _TRACE) / 8]}
    for number, (name, entries) in enumerate(layouts.items()):
        rig = rigs.up(f"trace-{number}", entries)
        await_warm(rig, (8, 4, 2)[number])
        began = rig.ask("submit", _TRACE)
        samples[f"trace: {name}, s"] = [max(end for _, end in rig.ask("await")) - began]
        rig.close()
    fixed = [each[0] for name, each in samples.items() if "fixed" in name]
    with Slurm(8) as slurm:
        began = time.time()
        for gpus, seconds in _TRACE:
            slurm.submit(gpus, seconds)
        samples["trace: Slurm, s"] = [max(end for _, _, end in slurm.spans(len(_TRACE))) - began]
    return {**samples, "trace: the best fixed split, s": [min(fixed)]}


def _full_fleet(widths):
    """1,024 GPUs, each with a busy node, and more tasks of each size waiting."""
    hosts = {f"h{number}": {"slots": _sizes(8, *widths)} for number in range(128)}
    found = cluster.complete(cluster_file({"hosts": hosts}, max_workers=1024))
    every = [slot for each in slots.fleet_slots(found.fleet, {}).values() for slot in each]
    types = {name: found.config["available_node_types"][name] for name in found.fleet.types}
    offers = offers_of(every, types, {}, {}, lambda _: ())
    statuses = {slot.name: SlotStatus(slot.name, State.FREE, usable=True) for slot in every}
    nodes, in_ray = {}, {}
    for slot in (each for each in every if len(each.gpus) == 1):
        node = Node(slot.name, "w-1")
        statuses[slot.name] = SlotStatus(slot.name, State.RUNNING, node=node, usable=True)
        nodes[node.id] = NodeView(node, slot.host, slot.name, State.RUNNING)
        total = offers.by_slot_and_type[slot.name, "w-1"].capacity
        in_ray[node.id] = RayNode("w-1", id=node.id, total=total)
    asked = (1, 2, 4, 8) if "any" in widths else widths
    requests = (Demand(DemandKind.TASKS, (Bundle((("CPU", 1), ("GPU", n))),), 100) for n in asked)
    limits = Limits({}, {name: each["max_workers"] for name, each in types.items()})
    return Observation(
        offers, SlotMap(offers.slots, statuses), nodes, RayState(in_ray, tuple(requests)), limits
    )


def rounds(count):
    samples = collections.defaultdict(list)
    files = {"one size": (1,), "four sizes": (1, 2, 4, 8), "any size": (1, "any")}
    for name, widths in files.items():
        observed, memory = _full_fleet(widths), SchedulerMemory()
        for now in range(count + 1):
            began = time.perf_counter()
            scheduler.decide(observed, memory, now)
            spent_ms = [(time.perf_counter() - began) * 1000] if now else []
            samples[f"scheduler's round: 1024 GPUs, {name}, ms"] += spent_ms
    return samples

"""Clusters whose drivers run tasks that only sleep, and say when each did."""

import functools

from benchmarks.latency import Rig
from testbed.gpus import Gpus

DRIVER = """
import json, sys, threading, time, ray
ray.init(address=sys.argv[1], logging_level=40, log_to_driver=False)
@ray.remote
def work(seconds):
    began = time.time()
    time.sleep(seconds)
    return began, time.time()
refs, answers, sys.stdout = [], sys.stdout, open("/dev/null", "w")
for line in sys.stdin:
    command, given = json.loads(line)
    value = time.time()
    if command == "submit":
        refs = [work.options(num_gpus=gpus).remote(seconds) for gpus, seconds in given]
    elif command == "await":
        value = ray.get(refs)
    elif command == "cancel":
        done, left = ray.wait(refs, num_returns=len(refs), timeout=0)
        value = ray.get(done)
        for each in reversed(left):
            ray.cancel(each, force=True)
    elif command == "group":
        group = ray.util.placement_group([{"GPU": 1}] * given[0])
        inside = ray.util.scheduling_strategies.PlacementGroupSchedulingStrategy(group)
        task = work.options(num_gpus=1, num_cpus=0, scheduling_strategy=inside)
        refs = [task.remote(given[1]) for _ in range(given[0])]
        def leave(group, refs):
            ray.get(refs)
            ray.util.remove_placement_group(group)
        threading.Thread(target=leave, args=(group, refs)).start()
    else:
        value = sum(node["Alive"] for node in ray.nodes()) - 1
    print("RESULT " + json.dumps(value), file=answers, flush=True)
"""


def _provider(rig, config, name, entries, beside):
    if beside:
        rig.worker.close()
        rig.worker, rig.gpus = beside.worker, beside.gpus
    else:
        rig.gpus = Gpus(rig.cluster.folder / "gpus", 8)
    worker = rig.worker.sshd.host(*entries, env=rig.gpus.env)
    config.update(cluster_name=name, idle_timeout_minutes=5)
    config["provider"] = {
        "type": "external",
        "module": "ray_slots.StaticSlotNodeProvider",
        "hosts": {"head": rig.head.sshd.host(check_gpus=False), "gpus": worker},
    }


def up(name, entries, beside=None):
    """`beside` is a rig whose worker host this one shares."""
    rig = Rig(name, functools.partial(_provider, name=name, entries=entries, beside=beside), DRIVER)
    rig.cluster.up()
    rig.ask("count")
    return rig


def first_line_s(rig, gpus, seconds=0):
    submitted = rig.ask("submit", [(gpus, seconds)])
    return rig.ask("await")[0][0] - submitted


def empty(*rigs):
    for rig in rigs:
        rig.cluster.cli("drain", "gpus", "--deadline", 0)
    for rig in rigs:
        rig.await_workers(0)
    rigs[0].cluster.cli("uncordon", "gpus")  # They have one `state_dir`.

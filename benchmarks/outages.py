"""What the GCS's storage costs and buys, and what a long cut in the network does to work."""

import collections
import subprocess
import sys
import tempfile
import time

from benchmarks import latency, speedups
from testbed.namespaces import FOLDER
from testbed.system import kill, processes, until

CUT_S = 295  # Just within the default `unreachable_timeout_s`.
DRIVER = """
import json, os, sys, time, ray
ray.init(address=sys.argv[1], logging_level=40, log_to_driver=False)
def wait_for(path):
    while not os.path.exists(path): time.sleep(0.2)
@ray.remote(num_gpus=1)
class Busy:
    def run(self, work, *arguments): return work(*arguments)
answers, sys.stdout = sys.stdout, open("/dev/null", "w")
for line in sys.stdin:
    command, path = json.loads(line)
    value = None
    if command == "begin":
        actor = Busy.remote()
        ray.wait([stored := actor.run.remote(bytes, 10**7)], fetch_local=False)
        task = ray.remote(num_gpus=1, max_retries=0)(wait_for)
        calls = [actor.run.remote(wait_for, path), task.remote(path)]
    elif command == "count":
        value = sum(node["Alive"] for node in ray.nodes()) - 1
    elif command == "new actor":  # Which only a GCS can give.
        ray.get(Busy.options(num_gpus=0, num_cpus=0).remote().run.remote(os.getpid))
    elif command == "fetch":
        on_head = {"num_cpus": 0, "max_retries": 0, "resources": {"node:__internal_head__": 0.01}}
        calls.append(ray.remote(**on_head)(lambda kept: len(ray.get(kept[0]))).remote([stored]))
    elif command == "ended":
        value = len(ray.wait(calls, num_returns=2, timeout=5)[0]) == 2
    elif command == "lost":
        ray.wait(calls, num_returns=len(calls))
        value = 0
        for call in [*calls, actor.run.remote(os.getpid)]:
            try: ray.get(call)
            except ray.exceptions.RayError: value += 1
    print("RESULT " + json.dumps(value), file=answers, flush=True)
"""


def _begin_work(rig, end):
    rig.cluster.up()
    rig.ask("begin", str(end))
    rig.await_workers(2)
    time.sleep(5)  # For the task to begin on its node.


def storage(count):
    """A host's /tmp is in memory here, so the head's is moved to this machine's disk."""
    samples = collections.defaultdict(list)
    with tempfile.TemporaryDirectory(dir="/var/tmp") as disk:
        rig = latency.Rig("storage", latency.one_slot)
        subprocess.run([*rig.head.enter, "mount", "--bind", disk, "/tmp"], check=True)
        ways = {"on disk": {}, "in memory": {"RAY_gcs_storage": "memory"}}
        for name, env in 2 * [*ways.items()]:
            rig.cluster.config["provider"]["env"] = env
            rig.cluster.save()
            _, *launches = speedups.launches(rig, count, is_warm=True)
            samples[f"cached launch: GCS state {name}, s"] += launches
    return {**samples, **_restarts(min(count, 3))}


def _restarts(count):
    rig, end = latency.Rig("restarts", latency.slots, DRIVER), FOLDER / "restarted"
    _begin_work(rig, end)
    seconds = []
    for _ in range(count):
        on_head = processes(HOME=str(rig.head.sshd.home))
        (gcs,) = (pid for pid, line in on_head.items() if "gcs/gcs_server" in line)
        began = time.monotonic()
        kill([gcs])
        rig.ask("new actor")
        seconds.append(time.monotonic() - began)
        time.sleep(65)  # Or the next restart would be put off, as one of a series.
    end.touch()
    lost = rig.ask("lost")
    rig.close()
    return {"GCS killed: to a new actor's answer, s": seconds, "GCS killed: calls lost": [lost]}


def cut(_):
    """Four clusters at once, each with a busy actor, a task that may not be retried, and an object.

    The one whose host does not come back takes longest, so the others' timeouts have run out too.
    """
    gone = latency.Rig("gone", latency.slots, DRIVER)
    _begin_work(gone, FOLDER / "never")
    end, rigs, severed = FOLDER / "mended", {}, []
    for number, name in enumerate(["both ways", "head to worker", "worker to head"]):
        rig = rigs[name] = latency.Rig(f"cut-{number}", latency.slots, DRIVER)
        _begin_work(rig, end)
        severed += [(rig.head, rig.worker)] if name != "worker to head" else []
        severed += [(rig.worker, rig.head)] if name != "head to worker" else []
    for sender, receiver in severed:
        sender.lose_packets_to(receiver.ip, True)
    gone.worker.set_cable(False)
    began = time.monotonic()
    for rig in rigs.values():
        rig.ask("fetch")
    time.sleep(began + CUT_S - time.monotonic())
    for sender, receiver in severed:
        sender.lose_packets_to(receiver.ip, False)
    end.touch()
    until(lambda: gone.ask("ended"), 900)
    samples = {"host gone for good: to its calls' errors, s": [time.monotonic() - began]}
    samples |= {f"cut {name}: calls lost": [rig.ask("lost")] for name, rig in rigs.items()}
    print(samples, file=sys.stderr)
    gone.worker.set_cable(True)
    for rig in (gone, *rigs.values()):
        rig.close()
    return samples

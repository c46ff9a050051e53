"""`make chaos`: seeded faults against a real cluster with warm slots, and a rival on its GPUs.

The judge is not the product. Each node that gets work leaves a detached child, deaf to SIGTERM,
holding a file lock for its GPU. If another node finds that lock taken, the GPU was booked twice
or handed on too early. Two more slots keep one busy actor each from start to end. They suffer every
operation that may not end healthy work and no other, so if either actor dies, the run fails.
"""

import argparse
import collections
import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from ray.autoscaler.node_launch_exception import NodeLaunchException

from ray_slots.errors import SlotsError
from ray_slots.protocol import calls
from testbed.cluster import Cluster, next_result
from testbed.direct import TYPE, Direct, guard_and_supervisor
from testbed.gpus import Gpus
from testbed.relay import Relay
from testbed.sshd import Sshd, keygen
from testbed.system import Unavailable, alive, kill, private_network, until

SLOTS = ["a/0", "a/1", "b/2", "b/3"]
JOINED = ["a/0+1", "b/2+3"]
KEPT = ["a/4", "b/5"]
SMALL = {"memory": "600MiB", "object_store_memory": "100MiB"}
PACE_S = 0.2
NOBODY = 65534
JUDGE = """
cd "$(dirname "$0")"
if [ -z "$1" ]; then
    for gpu in $(echo "$CUDA_VISIBLE_DEVICES" | tr , ' '); do sh "$0" $gpu; done; exit
fi
lock=gpu-$1
[ "$(cat $lock.owner 2>/dev/null)" = "$RAY_SLOTS_NODE_ID" ] && exit
exec 9>$lock
flock -n 9 || { echo "$RAY_SLOTS_NODE_ID after $(cat $lock.owner)" >> violations; exit; }
echo "$RAY_SLOTS_NODE_ID" | tee -a judged > $lock.owner
env -i setsid sh -c 'trap "" TERM; exec sleep 3000' </dev/null >/dev/null 2>&1 &
"""
DRIVER = """
import subprocess
sys.stdout = open(os.devnull, "w")  # Nobody reads Ray's messages until the end.
work = ray.remote(max_retries=-1)(lambda: subprocess.call(["sh", JUDGE]) and 0)
asked = []
kept = [keep_busy("kept", name) for name in "ab"]
result([each["pid"] for each in kept])
greedy = ray.remote(max_retries=0, **on("x"))(lambda: [b"x" * 800 * 2**20, time.sleep(60)] and 0)
for line in sys.stdin:
    if line == "greedy\\n":
        greedy.remote()
    elif line.strip().isdigit():
        asked.append(work.options(num_gpus=int(line)).remote())
    else:
        asked.append(work.options(**on(line.strip())).remote())
done = len(ray.get(asked, timeout=150))
group = ray.util.placement_group([{"GPU": 1}] * 4)
ray.get(group.ready(), timeout=120)
result(done)
"""


class Chaos:
    def __init__(self, folder, seed, stack):
        self.random, self.folder = random.Random(seed), folder
        self.gpus, key = Gpus(folder / "gpus", 6), keygen(folder / "key")
        (folder / "judge.sh").write_text(JUDGE)
        servers = [Sshd(folder / name, key).start() for name in "ab"]
        for server in servers:
            stack.callback(server.stop)
            (state := server.folder / "state").mkdir()
            subprocess.run(
                ["mount", "-t", "tmpfs", "-o", "size=64m,mode=700", "x", state], check=True
            )
            stack.callback(subprocess.run, ["umount", "--lazy", state])
        self.relay = Relay(servers[1].port)
        pair = {"gpus_per_slot": 2, "types": "pair", **SMALL}
        hosts = {
            "a": servers[0].host(
                {"gpus": "0-1", "types": "x", **SMALL},
                {"gpus": "0-1", **pair},
                {"gpus": 4, "types": "kept"},
            ),
            "b": servers[1].host(
                {"gpus": "2-3", "types": ["y", "x"], **SMALL},
                {"gpus": "2-3", **pair},
                {"gpus": 5, "types": "kept"},
            ),
        }
        hosts["b"]["address"] = f"{servers[1].user}@127.0.0.1:{self.relay.port}"
        env = {**self.gpus.env, "RAY_memory_usage_threshold": "0.01"}  # The host is always short.
        shared = {"check_gpus": True, "env": env, "terminate_grace_s": 0.5}
        top = {"idle_timeout_minutes": 0.02, "auth": {"ssh_private_key": str(key)}}
        self.cluster = Cluster(folder, hosts, top, **shared)
        stack.callback(self.cluster.destroy)
        os.environ["HOME"] = str(self.cluster.home)
        self.operator = Direct({**self.cluster.config["provider"], "_auth": top["auth"]}, "test")
        every = {"localhost": {"slots": [{"gpus": "0-5", "types": "r"}]}}
        rival = {**shared, "hosts": every, "state_dir": f"{folder}/rival", "reuse_cooldown_s": 0}
        self.rival = Direct(rival, "rival")
        self.background = stack.enter_context(ThreadPoolExecutor(64))
        self.jobs, self.wounded = [], set()
        self.launching, self.exits = threading.Lock(), collections.Counter()
        self.onlookers = self.make_onlookers(hosts["a"], shared)

    def make_onlookers(self, host, shared):
        """Each has host `a` as its own machine: from a sandbox, or as another user."""
        self.folder.chmod(0o755)
        as_nobody = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups"]
        onlookers = {}
        for name, prefix, state_dir in (
            ("network", ["unshare", "--net"], host["state_dir"]),
            (
                "container",
                ["unshare", "--net", "--pid", "--fork", "--mount-proc"],
                host["state_dir"],
            ),
            ("user", as_nobody, f"{self.folder}/user/state"),
        ):
            hosts = {"a": {**host, "address": "localhost", "state_dir": state_dir}}
            onlookers[name] = Cluster(self.folder / name, hosts, **shared)
            onlookers[name].prefix = prefix
        subprocess.run(["chown", "-R", str(NOBODY), self.folder / "user"], check=True)
        return onlookers

    def later(self, work, *arguments, **more):
        def attempt():
            with contextlib.suppress(SlotsError, NodeLaunchException):
                work(*arguments, **more)

        self.jobs.append(self.background.submit(attempt))

    def pick(self, among):
        """Always one draw, so that the seed fixes the sequence whatever there is to pick from."""
        share, among = self.random.random(), sorted(among)
        return among[int(share * len(among)) :][:1]

    def briefly(self, do, undo, longest_s=4):
        seconds = self.random.uniform(0.5, longest_s)
        self.later(lambda: (do(), time.sleep(seconds), undo()))

    def on_slot(self, request, slot, *more):
        self.later(self.operator.call, slot[0], request((slot,), *more))

    def submit_task(self):
        print(self.random.choice("xxyy12"), file=self.driver.stdin, flush=True)

    def rival_claims(self):
        def claim():
            for node in self.rival.create_node({}, {TYPE: "r"}, 1):
                try:
                    self.rival.shell(node, f"sh {self.folder}/judge.sh")
                finally:
                    self.rival.terminate_node(node)

        self.later(claim)

    def terminate_node(self):
        self.later(self.operator.terminate_nodes, self.pick(self.workers()))

    def workers(self):
        return [
            i for i, view in self.operator.cache.live.copy().items() if view.slot in SLOTS + JOINED
        ]

    def kill_supervisor_or_guard(self):
        statuses = [
            status for _, status in self.operator.cache.slots() if status.name in SLOTS + JOINED
        ]
        nodes = {node.id for each in statuses for node in (each.node, each.warm) if node}
        which = self.random.randrange(2)
        for node in self.pick(nodes - self.wounded):  # One of the two must live to see it.
            self.wounded.add(node)
            with contextlib.suppress(OSError):
                kill(guard_and_supervisor(node)[which:][:1])

    def kill_raylet(self):
        kill(
            self.pick(
                self.cluster.pids("raylet/raylet", RAY_CLOUD_INSTANCE_ID="x-")
                + self.cluster.pids("raylet/raylet", RAY_CLOUD_INSTANCE_ID="y-")
                + self.cluster.pids("raylet/raylet", RAY_CLOUD_INSTANCE_ID="pair-")
            )
        )

    def kill_host_program(self):
        kill(self.pick(self.cluster.pids("ray-slots: host")))

    def kill_autoscaler(self):
        kill(self.cluster.pids("autoscaler/v2/monitor.py"))

    def kill_gcs(self):
        kill(self.cluster.pids("gcs/gcs_server"))

    def overfill_a_slot(self):
        print("greedy", file=self.driver.stdin, flush=True)

    def degrade_gpu(self):
        gpu = self.random.randrange(6)
        self.briefly(
            lambda: self.gpus.set(gpu, recovery=4), lambda: self.gpus.set(gpu, recovery="")
        )

    def stall_supervisor(self):
        pids = self.pick(
            self.cluster.pids("ray-slots: guard") + self.cluster.pids("ray-slots: supervisor")
        )
        self.briefly(lambda: kill(pids, signal.SIGSTOP), lambda: kill(pids, signal.SIGCONT))

    def cut_link(self):
        self.briefly(lambda: self.relay.cut(and_refuse=True), self.relay.mend)

    def lose_replies(self):
        self.briefly(lambda: self.relay.freeze(requests_too=False), self.relay.cut)

    def truncate_record(self):
        for path in self.pick(self.folder.glob("[ab]/state/clusters/*/*/slots/*/record.json")):
            os.truncate(path, 20)

    def upset_gpu(self):
        gpu, fault = self.random.randrange(4), self.random.choice(["compute", "lost", "ecc"])
        on, off = ("1 0", "") if fault == "compute" else (1, 0)
        self.briefly(
            lambda: self.gpus.set(gpu, **{fault: on}), lambda: self.gpus.set(gpu, **{fault: off})
        )

    def raise_xid(self):
        self.gpus.raise_xid(self.random.randrange(4), self.random.choice([13, 79]))

    def stall_driver(self):
        gpu = self.random.randrange(6)
        self.briefly(lambda: self.gpus.set(gpu, hang=1), lambda: self.gpus.set(gpu, hang=0), 15)

    def raise_harmless_xid(self):
        self.gpus.raise_xid(self.random.randrange(6), self.random.choice([31, 63, 94, 145, 163]))

    def restart_autoscaler_on_a_bad_link(self):
        is_frozen = self.random.random() < 0.5

        def spoil():
            self.relay.delay_s = 8
            if is_frozen:
                self.relay.freeze()
            self.kill_autoscaler()
            time.sleep(12)

        def mend():
            self.relay.delay_s = 0
            self.relay.mend()

        self.briefly(spoil, mend, 12)

    def fill_disk(self):
        filler = self.folder / self.random.choice("ab") / "state/filler"

        def fill():
            with contextlib.suppress(OSError), filler.open("ab", buffering=0) as file:
                while file.write(bytes(2**20)):
                    continue

        self.briefly(fill, lambda: filler.unlink(missing_ok=True))

    def look_from_elsewhere(self):
        name = self.random.choice(list(self.onlookers))
        command, *rest = self.random.choice(["status", "events", "doctor", "logs a/4"]).split()
        onlooker = self.onlookers[name]

        def look():
            with onlooker.start("ray-slots", command, onlooker.path, *rest) as process:
                process.communicate()
            self.exits[f"looking from another {name}: exit {process.returncode}"] += 1

        self.later(look)

    def launcher(self, *words, interrupt_after_s=None):
        """One at a time, as an operator would. Amid these faults it may well fail."""
        if not self.launching.acquire(blocking=False):
            return
        with self.cluster.start("ray", words[0], self.cluster.path, "-y", *words[1:]) as process:
            how = ""
            try:
                process.communicate(timeout=interrupt_after_s)
            except subprocess.TimeoutExpired:
                how = ", with Ctrl-C"
                process.send_signal(signal.SIGINT)
                process.communicate()
        self.exits[f"ray {' '.join(words)}{how}: exit {process.returncode}"] += 1
        self.launching.release()

    def up_again(self):
        self.later(self.launcher, "up", "--no-restart")

    def interrupt_up(self):
        after_s = self.random.uniform(2, 10)
        self.later(self.launcher, "up", "--no-restart", interrupt_after_s=after_s)

    def cordon(self):
        self.on_slot(calls.Cordon, self.random.choice(SLOTS + KEPT), "chaos", "chaos")

    def drain(self):
        self.on_slot(calls.DrainSlots, self.random.choice(SLOTS), 2, "chaos")

    def uncordon(self):
        self.on_slot(calls.Uncordon, self.random.choice(SLOTS), "chaos", "chaos")

    WEIGHTS = {
        submit_task: 30,
        uncordon: 20,
        rival_claims: 12,
        terminate_node: 6,
        upset_gpu: 4,
        cordon: 4,
        drain: 4,
        kill_raylet: 3,
        kill_supervisor_or_guard: 3,
        kill_host_program: 3,
        truncate_record: 3,
        stall_supervisor: 2,
        raise_xid: 2,
        cut_link: 1.5,
        lose_replies: 1.5,
        stall_driver: 1.5,
        raise_harmless_xid: 1.5,
        look_from_elsewhere: 1.5,
        fill_disk: 1,
        overfill_a_slot: 1,
        degrade_gpu: 1,
        kill_gcs: 0.5,
        up_again: 0.5,
        interrupt_up: 0.5,
        kill_autoscaler: 0.5,
        restart_autoscaler_on_a_bad_link: 0.5,
    }

    def run(self, count):
        self.launcher("up", interrupt_after_s=self.random.uniform(2, 6))
        self.cluster.up()
        script = DRIVER.replace("JUDGE", repr(f"{self.folder}/judge.sh"))
        # Not through `ray exec`, whose host program is among the victims.
        pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        self.driver = self.cluster.own_driver(script, **pipes)
        kept = next_result(self.driver.stdout)
        began = time.monotonic()
        plan = self.random.choices(list(self.WEIGHTS), list(self.WEIGHTS.values()), k=count)
        for operation in plan:
            operation(self)
            time.sleep(PACE_S)
        for job in self.jobs:
            job.result()
        self.rival.end_everything()
        time.sleep(3)  # For the last XID to be seen, so that it can be released.
        for host in "ab":
            self.cluster.cli("uncordon", host)
        self.driver.stdin.close()
        try:
            tasks = next_result(self.driver.stdout)  # Only once all four slots run at once.
        except AssertionError as error:
            sys.exit(f"{error}\n{self.cluster.story()}")
        events = json.loads(self.cluster.cli("events", "--json"))["events"]
        ended = [pid for pid in kept if not alive(pid)]
        self.operator.close()
        self.launcher("down", interrupt_after_s=self.random.uniform(2, 5))
        self.cluster.down()
        with contextlib.suppress(AssertionError):
            until(lambda: not self.cluster.processes(), 10)
        return {
            "operations": dict(collections.Counter(each.__name__ for each in plan).most_common()),
            "commands": dict(sorted(self.exits.items())),
            "seconds": round(time.monotonic() - began),
            "tasks_done": tasks,
            "ray_launches": sum(e["target"] == "starting" for e in events) - 1,
            "nodes_judged": len(self.lines("judged")),
            "healthy_work_ended": [
                *(f"process {pid}" for pid in ended),
                *(
                    e
                    for e in events
                    if e["slot"] in KEPT and e["target"] in ("draining", "stopping")
                ),
            ],
            "causes_of_ends": collections.Counter(
                re.sub(r"\d+(\.\d+)?", "N", e["cause"])[:90]
                for e in events
                if e["target"] == "stopping"
            ),
            "out_of_memory": collections.Counter(
                e["slot"] for e in events if e["cause"].startswith("out of memory")
            ),
            "booked_twice": self.lines("violations"),
            "stray_processes": list(self.cluster.processes().values()),
            "locks_still_held": [
                n
                for n in range(4)
                if subprocess.call(["flock", "-n", f"{self.folder}/gpu-{n}", "true"])
            ],
            "slots_not_recovered": sorted(
                {*SLOTS, *JOINED, *KEPT} - set(self.cluster.in_state("free"))
            ),
        }

    def lines(self, name):
        path = self.folder / name
        return path.read_text().splitlines() if path.exists() else []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--operations", type=int, default=1000)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(private_network())
        except Unavailable as error:
            sys.exit(f"The chaos run {error}.")
        signal.signal(signal.SIGINT, signal.default_int_handler)  # Children inherit an ignoring.
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="chaos-")))
        result = Chaos(folder, options.seed, stack).run(options.operations)
    print(json.dumps({"seed": options.seed, **result}, indent=2))
    bad = ("booked_twice", "stray_processes", "locks_still_held", "slots_not_recovered")
    bad += ("healthy_work_ended",)
    sys.exit(any(result[key] for key in bad) or not result["nodes_judged"])


main()

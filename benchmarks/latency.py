"""Launch times, `ray up` and `ray down`, memory and idle CPU. Every host is reached over SSH."""

import collections
import compileall
import functools
import json
import random
import select
import subprocess
import sys
import time
from pathlib import Path

import ray

from testbed.cluster import BIN, Cluster, next_result
from testbed.gpus import Gpus
from testbed.namespaces import FOLDER, Host
from testbed.sshd import keygen
from testbed.system import processes, until

IDLE_MINUTES = 0.05
LOCAL_TICK_S = 5
QUICK_TICK = "AUTOSCALER_UPDATE_INTERVAL_S=1 RAY_gcs_pull_resource_loads_period_milliseconds=100"
DRIVER = """
import json, sys, time, ray
ray.init(address=sys.argv[1], logging_level=40, log_to_driver=False)
@ray.remote
def first_line(hold):
    now = time.time()
    time.sleep(hold)
    return now
kept, answers, sys.stdout = [], sys.stdout, open("/dev/null", "w")
for line in sys.stdin:
    command, shapes = json.loads(line)
    began = time.time()
    if command == "time":  # In a burst each task holds its slot, so that all slots are needed.
        hold = 6 * (len(shapes) > 1)
        value = max(ray.get([first_line.options(**s).remote(hold) for s in shapes])) - began
    elif command == "hold":
        kept = [first_line.options(**shape).remote(50) for shape in shapes]
        value = None
    else:
        value = sum(node["Alive"] for node in ray.nodes()) - 1
    print("RESULT " + json.dumps(value), file=answers, flush=True)
"""
EIGHT = [{"num_gpus": 1, "resources": {t: 1}} for t in ["encoder", "decoder"] + ["transformer"] * 6]


_OWN_MARKS = ("ray-slots: ", " -IS ")


@functools.cache
def _key():
    compileall.compile_dir(Path(ray.__file__).parent, quiet=2)
    return keygen(FOLDER / "key")


class Rig:
    """A head host and a worker host, with a cluster file for them."""

    def __init__(self, name, provider, script=DRIVER):
        self._script = script
        self.head, self.worker = Host(_key()), Host(_key())
        self.cluster = Cluster(FOLDER / name, {})
        auth = {"ssh_user": "root", "ssh_private_key": str(_key())}
        self.cluster.config.update(auth=auth, idle_timeout_minutes=IDLE_MINUTES)
        provider(self, self.cluster.config)
        self.cluster.save()
        self._driver = None

    def env(self):
        return {**self.cluster.env, "RAY_AUTH_MODE": "token", "TMPDIR": "/tmp"}

    def ask(self, command, shapes=()):
        self._driver = self._driver or subprocess.Popen(
            [*self.head.enter, sys.executable, "-c", self._script, f"{self.head.ip}:6379"],
            env=self.env(),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        print(json.dumps([command, shapes]), file=self._driver.stdin, flush=True)
        if not select.select([self._driver.stdout], [], [], 120)[0]:
            sys.exit(f"No answer to {command} {shapes}.\n{self.cluster.story()}")
        return next_result(self._driver.stdout)

    def await_workers(self, count):
        until(lambda: time.sleep(0.3) or self.ask("count") == count, 120)

    def close(self):
        self._driver.stdin.close()
        self._driver.wait()
        self._driver = None
        self.cluster.down()


def slots(rig, config, **more):
    gpus = Gpus(rig.cluster.folder / "gpus", 8)
    split = [(0, "encoder"), ("1-6", "transformer"), (7, "decoder")]
    worker = rig.worker.sshd.host(*({"gpus": g, "types": t} for g, t in split), env=gpus.env)
    config["provider"] = {
        "type": "external",
        "module": "ray_slots.StaticSlotNodeProvider",
        "hosts": {"head": rig.head.sshd.host(check_gpus=False), "worker": worker},
        **more,
    }


def one_slot(rig, config):
    slots(rig, config, reuse_cooldown_s=0)
    config["provider"]["hosts"]["worker"]["slots"] = [{"gpus": 7, "types": "transformer"}]
    config["idle_timeout_minutes"] = 0.01


def local(rig, config, tick=""):
    """Ray's provider with its own default commands, but a head that takes no tasks."""
    head, worker = rig.head.ip, rig.worker.ip
    # Under autoscaler v2 it starts no worker unless it finds the head in its state file.
    tags = {"ray-node-type": "head", "ray-user-node-type": "local.cluster.node"}
    state = {
        head: {"state": "running", "tags": {**tags, "ray-node-status": "up-to-date"}},
        worker: {"state": "terminated", "tags": {"ray-node-type": "worker"}},
    }
    config.update(
        provider={"type": "local", "head_ip": head, "worker_ips": [worker]},
        min_workers=0,
        max_workers=1,
        head_start_ray_commands=[
            "ray stop",
            # Nor does it start one for a task unless its node type has a resource to offer.
            """sed -i 's/"resources": {}/"resources": {"CPU": 1}/' ~/ray_bootstrap_config.yaml""",
            # The test host's home is not the account's, which is where ssh would look for ~.
            'sed -i "s|~/ray_bootstrap_key|$HOME/ray_bootstrap_key|" ~/ray_bootstrap_config.yaml',
            f"mkdir -p /tmp/ray; echo '{json.dumps(state)}' > /tmp/ray/cluster-test.state;"
            f" unset RAY_OVERRIDE_RESOURCES; {tick} ray start --head --port=6379 --num-cpus=0"
            " --autoscaling-config=~/ray_bootstrap_config.yaml",
        ],
        worker_start_ray_commands=["ray stop", "ray start --address=$RAY_HEAD_IP:6379"],
    )


def _ours(rig, **variables):
    return processes(HOME=str(rig.worker.sshd.home), **variables)


def _own(rig):
    """This package's processes, without the preloads."""
    lines = {pid: line for pid, line in _ours(rig).items() if "ray-slots: preload " not in line}
    return [pid for pid, line in lines.items() if any(mark in line for mark in _OWN_MARKS)]


def await_warm(rig, count=8):
    def parked():
        time.sleep(0.3)
        records = rig.worker.sshd.folder.glob("state/clusters/*/*/slots/*/record.json")
        return sum(
            '"parked": true' in r.read_text() and '"node": null' in r.read_text() for r in records
        )

    until(lambda: parked() == count, 180)


def _bare_start(rig, host, number):
    start = [BIN / "ray", "start", f"--address={rig.head.ip}:6379", "--num-cpus=1"]
    quiet = {"env": rig.env(), "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    resources = {f"bare{number}": 1}
    with subprocess.Popen([*host.enter, *start, f"--resources={json.dumps(resources)}"], **quiet):
        seconds = rig.ask("time", [{"resources": resources}])
    # Safe here: the host is a PID namespace of its own.
    subprocess.run([*host.enter, BIN / "ray", "stop", "--grace-period=2"], **quiet)
    return seconds


def launch(count):
    cached = Rig("cached", slots)
    cold = Rig("cold", functools.partial(slots, warm_slots_per_host=0))
    shipped, quick = Rig("local", local), Rig("quick", functools.partial(local, tick=QUICK_TICK))
    bare = Host(_key())
    rigs = [cached, cold, shipped, quick]
    for rig in rigs:
        rig.cluster.up()
        rig.ask("count")
    cases = {
        "cached slot": (cached, EIGHT[-1:]),
        "local provider": (shipped, [{}]),
        "cold slot": (cold, EIGHT[-1:]),
        "local provider, 1 s tick": (quick, [{}]),
    }
    samples = collections.defaultdict(list)
    for number in range(count):
        for name, (rig, shapes) in cases.items():
            await_warm(cached)  # So that no warming competes with any sample.
            rig.await_workers(0)
            time.sleep(random.uniform(0, LOCAL_TICK_S if rig is shipped else 1))
            samples[f"launch: {name}, s"].append(rig.ask("time", shapes))
            if rig is cached:
                rig.await_workers(0)
        await_warm(cached)
        samples["launch: bare ray start, s"].append(_bare_start(cold, bare, number))
        print({name: round(each[-1], 2) for name, each in samples.items()}, file=sys.stderr)
    for rig in rigs:
        rig.close()
    return samples


def burst(count):
    """With no other cluster up: idle heads would take a share of the CPU that a burst needs."""
    rig = Rig("burst", slots)
    rig.cluster.up()
    rig.ask("time", EIGHT[-1:])  # A driver's first task is slow, which would flatter the ratio.
    samples = collections.defaultdict(list)
    for _ in range(count):
        for name, shapes in {"one cached slot": EIGHT[-1:], "all 8 cached slots": EIGHT}.items():
            rig.await_workers(0)
            await_warm(rig)
            time.sleep(random.uniform(0, 1))
            samples[f"burst: {name}, s"].append(rig.ask("time", shapes))
        print({name: round(each[-1], 2) for name, each in samples.items()}, file=sys.stderr)
    rig.await_workers(0)
    samples.update(_footprint(rig))
    rig.close()
    return samples


def megabytes(pids):
    """Proportional set size: pages that processes share are divided among them."""
    lines = [
        line for p in pids for line in Path(f"/proc/{p}/smaps_rollup").read_text().splitlines()
    ]
    return sum(int(line.split()[1]) for line in lines if line.startswith("Pss:")) * 1024 / 1e6


def _cpu_percent(pids, seconds=15):
    def used():
        threads = (t for pid in pids for t in Path(f"/proc/{pid}/task").glob("*/schedstat"))
        return sum(int(thread.read_text().split()[0]) for thread in threads)

    before = used()
    time.sleep(seconds)
    return (used() - before) / seconds / 1e7


def _footprint(rig):
    await_warm(rig)
    time.sleep(2)
    everything, warm = _ours(rig), _ours(rig, RAY_SLOTS_SCOPE="")
    found = {
        "memory: host, MB": [megabytes(everything.keys() - warm.keys())],
        "memory: warm slot, MB": [megabytes(warm) / 8],
        "idle CPU: host with 8 warm slots, %": [_cpu_percent(everything)],
    }
    rig.ask("hold", EIGHT)
    rig.await_workers(8)
    time.sleep(20)  # For Ray's helpers to finish starting.
    own = _own(rig)
    running = set(own) & _ours(rig, RAY_SLOTS_SCOPE="").keys()
    found["memory: running slot, MB"] = [megabytes(running) / 8]
    found["memory: running slot, with Ray, MB"] = [megabytes(_ours(rig, RAY_SLOTS_SCOPE="")) / 8]
    found["idle CPU: host with 8 running slots, %"] = [_cpu_percent(own)]
    return found


def up_and_down(count):
    rigs = {"ray-slots": Rig("up-slots", slots), "local provider": Rig("up-local", local)}
    samples = collections.defaultdict(list)
    for _ in range(count):
        for name, rig in rigs.items():
            for verb in ("up", "down"):
                began = time.monotonic()
                rig.cluster.ray(verb, "-y")
                samples[f"ray {verb}: {name}, s"].append(time.monotonic() - began)
                time.sleep(1)
        print({name: round(each[-1], 2) for name, each in samples.items()}, file=sys.stderr)
    return samples

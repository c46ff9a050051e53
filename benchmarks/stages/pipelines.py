"""Pipelines with default settings. A step's time is simulated by sleeping, and all else is real."""

import collections
import subprocess
import time
from pathlib import Path

from benchmarks.report import LINKS, PIPELINES
from benchmarks.stages.swaps import CLIENT, seconds_of, up
from testbed import door
from testbed.cluster import LEAN_HEAD, Cluster
from testbed.namespaces import FOLDER, GATEWAY, Machine
from testbed.simulator.serving import best_rate
from testbed.sshd import Sshd, keygen
from testbed.system import program

STEPS, SLOTS, _START_S, _SETTLING_S, _MEASURED_S = ["a", "b", "c"], 6, 5, 40, 60


def _step(name, **options):
    return {**door.model_stage(FOLDER, name, **options), "slot_type": name, "route": None}


def _run():
    return bool(CLIENT.echo("/p/work", "POST", b"x"))


def _steady(cluster):
    """Runs a second, and the instances that were started meanwhile."""
    with door.Load(_run, 24).running() as load:
        time.sleep(_SETTLING_S)
        before, starts = load.answered.total(), cluster.stage_log().count("created a ")
        time.sleep(_MEASURED_S)
        rate = (load.answered.total() - before) / _MEASURED_S
        starts = cluster.stage_log().count("created a ") - starts
    assert not load.failures, load.failures
    return rate, starts


def splits(_):
    samples = {}
    for number, costs in enumerate(PIPELINES):
        stages = {
            name: _step(name, start_s=_START_S, request_s=cost)
            for name, cost in zip(STEPS, costs, strict=True)
        }
        pipelines = {"p": {"steps": STEPS, "route": "/p"}}
        cluster = up(f"split-{number}", stages, STEPS, SLOTS, pipelines=pipelines)
        first_s = seconds_of(_run)
        start_s = max(stage["start_s"] for stage in cluster.status()["stages"])
        rate, starts = _steady(cluster)
        cluster.down()
        name = f"pipeline {costs}"
        samples[f"{name}: first answer, less start and work, s"] = [first_s - start_s - sum(costs)]
        samples[f"{name}: runs/s"] = [rate]
        samples[f"{name}: of the best fixed split"] = [rate / best_rate(costs, SLOTS)]
        samples[f"{name}: moves once settled"] = [starts]
    whole = {**_step("a", start_s=_START_S, request_s=sum(PIPELINES[0])), "route": "/p"}
    cluster = up("whole", {"a": whole}, "a", SLOTS)
    samples[f"pipeline {PIPELINES[0]}: unsplit on each slot, runs/s"] = [_steady(cluster)[0]]
    cluster.down()
    return samples


def _bytes_at_the_head():
    (line,) = (line for line in Path("/proc/net/dev").read_text().splitlines() if " lan:" in line)
    counts = line.partition(":")[2].split()
    return int(counts[0]) + int(counts[8])


def transfer(count):
    """Direct is `curl` on the second host, which fetches the same reply from the same service."""
    machines, hosts = {}, {"localhost": {"node_ip": GATEWAY}}
    key = keygen(FOLDER / "transfer-key")
    for name in "ab":
        machine = machines[name] = Machine()
        machine.ip = machine.take_address(1)
        place = {"address": machine.ip, "port": 22, "prefix": machine.enter}
        server = Sshd(FOLDER / f"host-{name}", key, **place).start()
        hosts[name] = server.host({"gpus": "ab".index(name), "types": name})
    stages = {"a": _step("a", reply_mb=500, host="0.0.0.0"), "b": _step("b")}
    pipelines = {"p": {"steps": ["a", "b"], "route": "/p"}}
    top = {"head_start_ray_commands": LEAN_HEAD, "auth": {"ssh_private_key": str(key)}}
    cluster = Cluster(FOLDER / "transfer", hosts, top, stages=stages, pipelines=pipelines)
    cluster.up()
    _run()
    url = f"http://{cluster.instances('a')[0]['address']}/work"
    fetch = [*machines["b"].enter, program("curl"), "-sf", "-o", "/dev/null", url]
    samples = collections.defaultdict(list)
    for link, rate in LINKS.items():
        shaping = f"qdisc replace dev eth0 root tbf rate {rate} burst 4mb latency 50ms".split()
        subprocess.run([*machines["a"].enter, program("tc"), *shaping], check=True)
        for _ in range(count):
            samples[f"500 MB, {link}: direct, s"].append(seconds_of(subprocess.check_call, fetch))
            before = _bytes_at_the_head()
            samples[f"500 MB, {link}: pipeline, s"].append(seconds_of(_run))
            samples["500 MB: through the head, %"].append((_bytes_at_the_head() - before) / 5e6)
    cluster.down()
    return samples

"""`make soak`: launch after launch on an SSH host, to see whether anything that stays grows."""

import argparse
import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from testbed.cluster import Cluster, next_result
from testbed.gpus import Gpus
from testbed.sshd import Sshd, keygen
from testbed.system import Unavailable, private_network, processes

SAMPLE_S = 10
WINDOWS = 6
DRIVER = """
sys.stdout = open(os.devnull, "w")
launched = set()
result("ready")
end = time.monotonic() + SECONDS
while time.monotonic() < end:
    holders = [Holder.options(**on("t")).remote() for _ in range(2)]
    seen = ray.get([holder.run.remote() for holder in holders])
    launched.update(each["RAY_SLOTS_NODE_ID"] for each in seen)
    del holders
    while "t" in ray.cluster_resources():
        time.sleep(0.2)
result(len(launched))
"""


def _use(pids):
    found = {"MB": 0, "threads": 0, "descriptors": 0}
    for process in map(psutil.Process, pids):
        found["MB"] += process.memory_info().rss / 1e6
        found["threads"] += process.num_threads()
        found["descriptors"] += process.num_fds()
    return found


def _disk(path):
    said = subprocess.run(["du", "-sb", path], capture_output=True, text=True).stdout
    return {"MB": int(said.split()[0]) / 1e6}


def sample(head, host):
    on_head, on_host = ({"HOME": str(server.home)} for server in (head, host))

    def pids(words, where):
        return [pid for pid, line in processes(**where).items() if words in line]

    (record,) = head.folder.glob("state/clusters/*/*/slots/head/record.json")
    parts = {
        "head: autoscaler": _use(pids("autoscaler/v2/monitor.py", on_head)),
        "head: guard, supervisor, host program": _use(
            pids("ray-slots: guard", on_head)
            + pids("ray-slots: supervisor", on_head)
            + pids("ray-slots: host", on_head)
        ),
        "head: Ray's GCS": _use(pids("gcs/gcs_server", on_head)),
        "head: state_dir": _disk(head.folder / "state"),
        "head: Ray's folder": _disk(json.loads(record.read_text())["node"]["directory"]),
        "host: host program": _use(pids("ray-slots: host", on_host)),
        "host: state_dir": _disk(host.folder / "state"),
        "host: processes": {"count": len(processes(**on_host))},
        "host: node folders": {"count": len(list(host.folder.glob("temp/*")))},
    }
    return {f"{part}, {unit}": n for part, found in parts.items() for unit, n in found.items()}


def run(folder, seconds, stack):
    key, gpus = keygen(folder / "key"), Gpus(folder / "gpus", 4)
    head, host = (Sshd(folder / name, key).start() for name in ("head", "host"))
    stack.callback(head.stop)
    stack.callback(host.stop)
    slots = {"gpus": "0-3", "types": "t"}
    hosts = {"head": head.host(), "host": host.host(slots, temp_dir=str(host.folder / "temp"))}
    top = {"idle_timeout_minutes": 0.02, "auth": {"ssh_private_key": str(key)}}
    cluster = Cluster(folder, hosts, top, check_gpus=True, env=gpus.env)
    stack.callback(cluster.destroy)
    cluster.up()
    # Not through `ray exec`, whose host program would be counted.
    script = DRIVER.replace("SECONDS", str(seconds))
    with cluster.own_driver(script, stderr=subprocess.DEVNULL) as driver:
        next_result(driver.stdout)
        samples, end = [], time.monotonic() + seconds
        while time.monotonic() < end:
            samples.append(sample(head, host))
            time.sleep(SAMPLE_S)
        launches = next_result(driver.stdout)
    size = len(samples) // WINDOWS
    windows = [samples[n * size : (n + 1) * size] for n in range(WINDOWS)]
    medians = {
        name: [round(statistics.median(each[name] for each in window), 2) for window in windows]
        for name in samples[0]
    }
    return launches, medians


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="at least 2")
    minutes = max(2, parser.parse_args().minutes)
    with contextlib.ExitStack() as stack:
        try:
            stack.enter_context(private_network())
        except Unavailable as error:
            sys.exit(f"The soak {error}.")
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="soak-")))
        launches, medians = run(folder, minutes * 60, stack)
    print(f"{launches} launches in {minutes:g} minutes. The median of each sixth of the run:")
    for name, values in medians.items():
        print(f"{name:55}", *(f"{value:8g}" for value in values))


main()

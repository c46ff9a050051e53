"""Links at their limits: a large file, and a fleet that is silent."""

import collections
import os
import socket
import subprocess
import time

from ray_slots.fleet import sync
from testbed.cluster import Cluster
from testbed.direct import Direct
from testbed.namespaces import FOLDER, Host
from testbed.sshd import keygen, make_home

SILENT_HOSTS = 1000


def _seconds(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


def copy(count):
    """One file of 1 GB from this machine to a host's /tmp. Both are in memory."""
    key = keygen(FOLDER / "copy-key")
    host, source = Host(key), FOLDER / "weights"
    source.write_bytes(os.urandom(10**6) * 1000)
    os.environ["HOME"] = str(make_home(FOLDER / "copy-home"))
    ssh = f"ssh -F /dev/null -i {key} -o UserKnownHostsFile=/dev/null -o StrictHostKeyChecking=no"

    def ours(client):
        entry = host.sshd.host({"count": 1, "types": "t"}, ssh={"key": str(key), "client": client})
        provider = Direct({"hosts": {"a": entry}}, "copy")
        sync.copy(provider.fleet.connections["a"], str(source), "/tmp/weights", [], [])
        provider.close()

    ways = {
        "rsync": lambda: subprocess.run(
            ["rsync", "-a", "-e", f"{ssh} -q", source, f"{host.ip}:/tmp/weights"], check=True
        ),
        "paramiko": lambda: ours("paramiko"),
        "openssh": lambda: ours("openssh"),
    }
    samples = collections.defaultdict(list)
    for _ in range(count):
        for name, work in ways.items():
            samples[f"copy 1 GB: {name}, s"].append(_seconds(work))
            subprocess.run([*host.enter, "cmp", source, "/tmp/weights"], check=True)
            subprocess.run([*host.enter, "rm", "/tmp/weights"], check=True)
    source.unlink()
    return samples


def silence(count):
    """`status`, where each host takes a connection and never says a word."""
    samples = {}
    with socket.create_server(("", 0), backlog=1) as server:
        for size in (1, SILENT_HOSTS):
            addresses = (f"127.1.{n // 250}.{n % 250 + 1}" for n in range(size))
            port, slots = server.getsockname()[1], [{"gpus": 0, "types": "t"}]
            hosts = {
                f"h{n}": {"address": f"{address}:{port}", "slots": slots}
                for n, address in enumerate(addresses)
            }
            cluster = Cluster(FOLDER / f"silent-{size}", hosts)

            def status(cluster=cluster):
                assert {each["state"] for each in cluster.status()["hosts"]} == {"unreachable"}

            samples[f"status: {size} silent, s"] = [_seconds(status) for _ in range(min(count, 3))]
    return samples

"""Requests a second from `wrk`, at 64 connections, to a trivial aiohttp service."""

import collections
import re
import subprocess
from pathlib import Path

from testbed.cluster import WITHOUT_DASHBOARD, Cluster
from testbed.namespaces import FOLDER
from testbed.system import program, until

SERVICE = """
import os
from aiohttp import web
async def hello(request): return web.Response(text="hello")
app = web.Application()
app.add_routes([web.get("/", hello)])
web.run_app(app, host="127.0.0.1", port=int(os.environ["RAY_SLOTS_PORT"]), backlog=1024)
"""


def _cpu_s(pids):
    return sum(int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) for pid in pids) / 1e9


def measure(count):
    (folder := FOLDER / "throughput").mkdir()
    (folder / "hello.py").write_text(SERVICE)
    stages = {"t": {"command": f"exec python {folder}/hello.py", "route": "/", "scale": {"min": 1}}}
    hosts = {"localhost": {"slots": [{"gpus": 0, "types": "t"}]}}
    cluster = Cluster(folder, hosts, {"head_start_ray_commands": WITHOUT_DASHBOARD}, stages=stages)
    cluster.up()
    ways = {"direct": until(lambda: cluster.instances("t"))[0]["address"], "door": "127.0.0.1:8000"}
    parts = {"door": cluster.pids("ray-slots: door"), "service": cluster.pids("hello.py")}
    samples = collections.defaultdict(list)
    for _ in range(count):
        for way, address in ways.items():
            before = {name: _cpu_s(pids) for name, pids in parts.items()}
            command = [program("wrk"), "-t1", "-c64", "-d4s", f"http://{address}/"]
            said = subprocess.check_output(command, text=True)
            assert "Non-2xx" not in said and "Socket errors" not in said, said
            total = int(re.search(r"(\d+) requests in", said)[1])
            samples[f"throughput: {way}, requests/s"].append(
                float(re.search(r"sec: +(\S+)", said)[1])
            )
            for name in parts if way == "door" else ["service"]:
                spent = 1e6 * (_cpu_s(parts[name]) - before[name]) / total
                samples[f"throughput: {way}, CPU of the {name}, µs"].append(spent)
    cluster.down()
    return samples

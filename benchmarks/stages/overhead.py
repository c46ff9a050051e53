"""What the front door adds to a request, and what a Ray Serve deployment in its place would."""

import collections
import re
import time
from pathlib import Path
from statistics import median

from testbed import door
from testbed.cluster import Cluster
from testbed.namespaces import FOLDER
from testbed.system import until

REQUESTS, UPLOAD_MB = 400, 512
RELAY = """
import aiohttp
from ray import serve
from starlette.responses import Response
on_head = {"num_cpus": 0, "resources": {"node:__internal_head__": 0.01}}
@serve.deployment(ray_actor_options=on_head, logging_config={"enable_access_log": False})
class Relay:
    async def __init__(self):
        self.session = aiohttp.ClientSession()
    async def __call__(self, request):
        body = request.stream() if request.method == "POST" else None
        url = "http://ADDRESS" + request.url.path
        async with self.session.request(request.method, url, data=body) as reply:
            return Response(await reply.read(), reply.status)
serve.run(Relay.bind())
result(1)
"""


def _milliseconds(client):
    began = time.perf_counter()
    client.echo("/")
    return 1000 * (time.perf_counter() - began)


def _peak_mb(pids):
    texts = (Path(f"/proc/{pid}/status").read_text() for pid in pids)
    return sum(int(re.search(r"VmHWM:\s*(\d+)", text)[1]) for text in texts) / 1000


def _growth_mb(client, pids):
    """While it carries an upload to a service that begins to read after ten seconds."""
    assert pids
    before = _peak_mb(pids)
    client.echo("/work/10", "POST", (bytes(10**6) for _ in range(UPLOAD_MB)))
    return _peak_mb(pids) - before


def measure(count):
    folder = FOLDER / "overhead"
    stages = {"t": door.stage(folder, route="/", scale={"min": 1})}
    hosts = {"localhost": {"slots": [{"gpus": 0, "types": "t"}]}}
    cluster = Cluster(folder, hosts, stages=stages, http={"listen": 8001})
    cluster.up()
    address = until(lambda: cluster.instances("t"))[0]["address"]
    cluster.drive(RELAY.replace("ADDRESS", address))
    ip, port = address.split(":")
    direct = door.Client(int(port), ip=ip)
    ways = {"front door": door.Client(8001), "Ray Serve": door.Client(8000)}
    samples = collections.defaultdict(list)
    for _ in range(count):
        rounds = [list(map(_milliseconds, [direct, *ways.values()])) for _ in range(REQUESTS)]
        base, *others = map(median, zip(*rounds, strict=True))
        samples["latency: direct, ms"].append(base)
        for name, value in zip(ways, others, strict=True):
            samples[f"added latency: {name}, ms"].append(value - base)
    for name, title in {"front door": "ray-slots: door", "Ray Serve": "ray::ProxyActor"}.items():
        pids = cluster.pids(title) + cluster.pids("ray::ServeReplica") * (name == "Ray Serve")
        samples[f"memory for a {UPLOAD_MB} MB upload: {name}, MB"] = [_growth_mb(ways[name], pids)]
    cluster.down()
    return samples

"""`make bench-stages`: a fixed split against multi-type slots, as the bottleneck moves.

Stage time is simulated, by sleeping. Everything else is real.
"""

import json
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from testbed.cluster import Cluster, next_result

STAGES = ["encoder", "transformer", "decoder"]
SERVICE = """
import os, signal, threading, time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
device, waiting = threading.Lock(), set()
class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        if self.path != "/metrics":
            waiting.add(self)
            with device:
                waiting.remove(self)
                time.sleep(float(self.path[1:]))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b"waiting %d\\n" % len(waiting))
    def log_message(self, *_): pass
class Server(ThreadingHTTPServer):
    daemon_threads, request_queue_size = False, 128
address = os.environ["RAY_SLOTS_NODE_IP"], int(os.environ["RAY_SLOTS_PORT"])
with Server(address, Handler) as server:
    signal.signal(signal.SIGTERM, lambda *_: threading.Thread(target=server.shutdown).start())
    server.serve_forever()
"""
LOAD = """
import urllib.request, ray_slots
from concurrent.futures import ThreadPoolExecutor
STAGES, PHASE_S, CLIENTS = ["encoder", "transformer", "decoder"], 60, 24
while not all(map(ray_slots.list_instances, STAGES)): time.sleep(0.5)
result("ready")
sys.stdin.readline()
began = time.time()
def client(_):
    latencies = []
    while (phase := int((time.time() - began) / PHASE_S)) < len(STAGES):
        sent = time.time()
        for stage in STAGES:
            seconds = 0.4 if stage == STAGES[phase] else 0.02
            urllib.request.urlopen(f"http://{ray_slots.pick_instance(stage)}/{seconds}").read()
        latencies.append(time.time() - sent)
    return latencies
with ThreadPoolExecutor(CLIENTS) as pool:
    result([sorted(sum(pool.map(client, range(CLIENTS)), [])), began, time.time()])
"""


def _slot_seconds(events, began, ended):
    starts = {e["node_id"]: e["time"] for e in events if e["target"] == "starting"}
    ends = {e["node_id"]: e["time"] for e in events if e["target"] == "cooling"}
    workers = [node for node in starts if not node.startswith("head")]
    return sum(max(0, min(ends.get(n, ended), ended) - max(starts[n], began)) for n in workers)


def _cluster(folder, slots):
    folder.mkdir()
    (folder / "service.py").write_text(SERVICE)
    url = "http://$RAY_SLOTS_NODE_IP:$RAY_SLOTS_PORT/metrics"
    scale = {"min": 1, "max": 4, "cooldown_s": 1, "queue_url": url, "queue_metric": "waiting"}
    stage = {"command": "python service.py", "workdir": str(folder), "scale": scale}
    # An instance that is reclaimed may hold every client's request: 24 times 0.4 s.
    options = {"stages": dict.fromkeys(STAGES, stage), "terminate_grace_s": 30}
    return Cluster(folder, {"localhost": {"slots": slots}}, **options)


def _measure(cluster, driver):
    print(file=driver.stdin, flush=True)
    latencies, began, ended = next_result(driver.stdout)
    events = json.loads(cluster.cli("events", "--json"))["events"]
    return {
        "requests_per_s": round(len(latencies) / (ended - began), 2),
        "p95_latency_s": round(latencies[int(0.95 * len(latencies))], 2),
        "slot_seconds": round(_slot_seconds(events, began, ended)),
    }


def main():
    splits = {
        "fixed": [{"gpus": [2 * n, 2 * n + 1], "types": name} for n, name in enumerate(STAGES)],
        "multi-type": [{"gpus": "0-5", "types": STAGES}],
    }
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor() as pool:
        clusters = [_cluster(Path(folder, name), slots) for name, slots in splits.items()]
        try:
            drivers = []
            for cluster in clusters:
                cluster.up()
                drivers.append(cluster.driver(LOAD, stdin=-1))
                next_result(drivers[-1].stdout)
            found = dict(zip(splits, pool.map(_measure, clusters, drivers), strict=True))
        finally:
            for cluster in clusters:
                cluster.destroy()
    gain = found["multi-type"]["requests_per_s"] / found["fixed"]["requests_per_s"]
    json.dump({**found, "gain": round(gain, 2), "stage_time": "simulated"}, sys.stdout, indent=2)
    print()


main()

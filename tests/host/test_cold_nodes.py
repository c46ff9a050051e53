"""Nodes that start from nothing, under a real autoscaler."""

import pytest

from testbed.cluster import LEAN_HEAD
from testbed.system import alive, until

pytestmark = pytest.mark.cluster
# Stands before the real module, which both `ray start` and the dashboard agent import.
SLOW_DISK = """
import inspect, os, re, sys, time
folder = os.path.dirname(__file__)
if any(re.search("dashboard/.*agent.py", frame.filename) for frame in inspect.stack(0)):
    time.sleep(16)
    print(os.environ["RAY_SLOTS_TYPE"], file=open(f"{folder}/../waited", "a"), flush=True)
sys.path.remove(folder)
del sys.modules["aiohttp_cors"]
import aiohttp_cors
"""


@pytest.mark.contract("agent-port")
def test_an_agent_may_take_longer_to_import_than_its_raylet_would_wait(bed):
    (slow := bed.folder / "slow").mkdir()
    (slow / "aiohttp_cors.py").write_text(SLOW_DISK)
    top = {
        "head_start_ray_commands": [f"PYTHONPATH={slow} {LEAN_HEAD[0]}"],
        "worker_start_ray_commands": [
            f"PYTHONPATH={slow} ray start --address=$RAY_HEAD_IP:6379",
        ],
    }
    hosts = {"localhost": {"slots": [{"gpus": 0, "types": "t"}]}}
    cluster = bed.cluster(hosts, top, warm_slots_per_host=0)
    cluster.up()
    seen = cluster.drive("result(ray.get(where.options(**on('t')).remote(), timeout=180))")
    until(lambda: (bed.folder / "waited").read_text() == "head\nt\n", what=cluster.story)
    assert alive(int(seen["RAY_RAYLET_PID"])) and cluster.status()["notices"] == []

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
def test_neither_a_slow_agent_nor_a_slow_command_after_ray_start_ends_a_node(bed):
    (slow := bed.folder / "slow").mkdir()
    (slow / "aiohttp_cors.py").write_text(SLOW_DISK)
    top = {
        "head_start_ray_commands": [f"PYTHONPATH={slow} {LEAN_HEAD[0]}"],
        "worker_start_ray_commands": [
            f"PYTHONPATH={slow} ray start --address=$RAY_HEAD_IP:6379",
            "sleep 999",
        ],
    }
    hosts = {"localhost": {"slots": [{"gpus": 0, "types": "t"}, {"gpus": 1, "types": "brief"}]}}
    # Its node is given back in mid-start, which is no failed start.
    stages = {"brief": {"command": "exit 3", "start_timeout_s": 200}}
    cluster = bed.cluster(hosts, top, start_timeout_s=50, warm_slots_per_host=0, stages=stages)
    cluster.up()
    worker = cluster.drive("result(keep_busy('t', 'x'))")
    until(lambda: (bed.folder / "waited").read_text() == "head\nt\n", what=cluster.story)
    assert cluster.status()["notices"] == []
    assert "exited with 3" in cluster.cli("instance create", "brief", code=1)
    cluster.await_workers("localhost/0")
    assert cluster.records()["localhost/1"]["failures"] == 0
    cluster.await_slot("localhost/0", state="running")
    assert alive(worker["pid"])

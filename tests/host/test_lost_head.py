"""What hosts do when their head never comes back."""

import pytest

from testbed.cluster import LEAN_HEAD
from testbed.direct import guard_and_supervisor
from testbed.system import kill, until

pytestmark = pytest.mark.cluster


def test_with_the_head_gone_for_good_running_and_warm_slots_free_themselves(bed):
    hosts = {"localhost": {"slots": [{"gpus": "0-1", "types": "t"}]}}
    # At this interval, only an early tick can start the node.
    more = {"env": {"AUTOSCALER_UPDATE_INTERVAL_S": 3600}, "unreachable_timeout_s": 10}
    cluster = bed.cluster(hosts, {"head_start_ray_commands": LEAN_HEAD}, **more)
    cluster.up()
    cluster.await_slot("localhost/1", warm=True)
    cluster.drive("result(keep_busy('t', 'x'))")
    kill(guard_and_supervisor(cluster.status()["head"]["node_id"]))
    kill(cluster.processes(RAY_SLOTS_TYPE="head"))
    until(lambda: not cluster.processes(), 120, cluster.processes)
    assert not cluster.in_state("starting", "running", "draining", "stopping")

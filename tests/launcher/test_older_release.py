"""A cluster that an earlier release started.

That release is this one under another number. `tests/protocol` pins what 0.1.0 itself understands.
"""

import shutil
from pathlib import Path

import pytest

import ray_slots
from testbed.cluster import LEAN_HEAD
from testbed.system import alive

pytestmark = pytest.mark.cluster
REFUSAL = "ray-slots 0.0.9 started this cluster"


@pytest.fixture
def cluster(bed):
    shutil.copytree(Path(ray_slots.__file__).parent, copy := bed.folder / "earlier/ray_slots")
    (copy / "model/release.py").write_text('VERSION = "0.0.9"\n')
    hosts = {"a": bed.sshd().host(), "b": bed.sshd().host({"gpus": 0, "types": "t"})}
    cluster = bed.cluster(hosts, {"head_start_ray_commands": LEAN_HEAD}, warm_slots_per_host=0)
    cluster.env["PYTHONPATH"] = str(copy.parent)
    cluster.up()
    cluster.busy = cluster.drive("result(keep_busy('t', 'a'))")
    del cluster.env["PYTHONPATH"]
    return cluster


def test_it_is_shown_and_taken_down_and_all_else_is_refused(cluster):
    cluster.await_slot("b/0", state="running")
    assert REFUSAL in cluster.up("--no-restart", code=1)
    assert REFUSAL in cluster.ray("exec", "true", code=1)
    assert REFUSAL in cluster.ray("rsync-up", cluster.path, "~/copy", code=1)
    assert REFUSAL in cluster.cli("instance list", code=1)
    assert REFUSAL in cluster.cli("drain", "b/0", code=1)
    assert alive(cluster.busy["pid"]) and cluster.in_state("running") == ["b/0"]
    assert REFUSAL not in cluster.down()
    cluster.await_no_processes()


@pytest.mark.contract
def test_a_plain_ray_up_replaces_it_and_keeps_a_top_level_min_workers(cluster):
    cluster.config.update(min_workers=1, idle_timeout_minutes=0.02)
    cluster.save()
    cluster.up()
    cluster.cause_of_end(cluster.busy["RAY_SLOTS_NODE_ID"])  # The new head, or its own raylet.
    new = cluster.await_slot("b/0", state="running")["node_id"]
    seen = cluster.drive("time.sleep(5); result(keep_busy('t', 'b'))")
    assert seen["RAY_SLOTS_NODE_ID"] == new and not alive(cluster.busy["pid"])

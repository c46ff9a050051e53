"""A cluster that an earlier release started.

That release is this one under another number. `tests/protocol` pins what 0.1.0 itself understands.
"""

import shutil
from pathlib import Path

import pytest

import ray_slots
from testbed.cluster import LEAN_HEAD
from testbed.system import alive, until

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


@pytest.mark.contract("launcher-arguments")
def test_a_plain_ray_up_replaces_it(cluster):
    cluster.up()
    until(lambda: not alive(cluster.busy["pid"]), what=cluster.story)
    assert cluster.drive("result(keep_busy('t', 'b'))")["RAY_SLOTS_SLOT"] == "b/0"

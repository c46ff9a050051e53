"""GPU slots beside slots that have none, behind wrappers and the system's `ssh`."""

import os
import subprocess
from pathlib import Path

import pytest

from testbed.cluster import LEAN_HEAD
from testbed.system import alive, find, program, until

pytestmark = pytest.mark.cluster
HEAD = f"env A=1 {LEAN_HEAD[0]}"


@pytest.fixture(scope="module")
def cluster(shared_bed):
    bed = shared_bed
    gpus = bed.gpus(3, name="NVIDIA GeForce RTX 4090")
    gpus.show(1, compute={bed.named_process("someone-else"): 9000})
    no_driver = bed.gpus(0)
    no_driver.set(0, unloaded=1)
    scratch = bed.folder / "a scratch disk with a name too long for the paths of sockets"
    hosts = {
        "localhost": {
            "slots": [{"gpus": "0-2", "types": "t", "cpus": 1}],
            "env": {**gpus.env, "RAY_TMPDIR": str(bed.folder / "by-variable")},
        },
        "cpus": bed.sshd().host(
            {"count": 2, "cpus": 2, "types": "prep", "object_store_memory": "80MiB"},
            ssh={"client": "openssh"},
            env=no_driver.env,
            temp_dir=str(scratch),
        ),
    }
    wrapper = f"env WRAPPED=yes {program('numactl')} --physcpubind=all"
    top = {
        "idle_timeout_minutes": 0.05,
        "head_start_ray_commands": ["nohup ray stop", HEAD],
        "worker_start_ray_commands": [f"{wrapper} ray stop", f"{wrapper} ray start"],
    }
    cluster = bed.cluster(hosts, top, check_gpus=True, warm_slots_per_host=1)
    cluster.scratch = scratch
    cluster.up()
    return cluster


def test_cpu_work_takes_no_gpu_and_spills_to_temp_dir_which_outlives_a_cleaning(cluster):
    cluster.await_workers()
    cluster.await_slot("cpus/cpu-0", warm=True)
    seen, resources = cluster.drive("""
        holder = Holder.options(name="x", lifetime="detached", num_cpus=1).remote()
        def fill(): sys.kept = [ray.put(bytes(30 * 2**20)) for _ in range(5)]
        ray.get(holder.run.remote(fill))
        result([ray.get(holder.run.remote()), ray.cluster_resources()])
    """)
    assert (seen["RAY_SLOTS_SLOT"], seen["WRAPPED"]) == ("cpus/cpu-0", "yes")
    assert seen["CUDA_VISIBLE_DEVICES"] == "" and "GPU" not in resources
    assert list(cluster.scratch.glob("*/session_2*/ray_spilled_objects*/*"))

    (unused := cluster.scratch / "unused").touch()
    (state,) = cluster.folder.glob("host-*/state")
    # A node's own folder is in a /tmp that others share, so there only the lock is looked at.
    rules = f'e "{cluster.scratch}" - - - 0\ne {state.parent} - - - 0\n'
    rules += f"x {state.parent}/h*\nx {state.parent}/sshd*\n"
    subprocess.run(
        [program("systemd-tmpfiles"), "--clean", "-"], input=rules, text=True, check=True
    )
    assert not unused.exists() and find(state, "record.json")
    assert subprocess.run(["flock", "-n", seen["RAY_SLOTS_NODE_DIR"], "true"]).returncode == 1
    assert (
        cluster.drive("""
        holder = ray.get_actor("x")
        result(ray.get(holder.run.remote(lambda: [len(ray.get(each)) for each in sys.kept])))
        ray.kill(holder)
    """)
        == [30 * 2**20] * 5
    )
    cluster.await_slot("cpus/cpu-0", state="cached")
    assert not alive(seen["pid"]) and not find(cluster.scratch, "ray_spilled_objects*/*")


@pytest.mark.contract("launch-policy")
def test_a_reservation_that_cannot_be_met_in_full_starts_the_slots_that_there_are(cluster):
    seen = cluster.drive("""
        from ray.autoscaler.sdk import request_resources
        request_resources(bundles=[{"t": 1}] * 3)
        while ray.cluster_resources().get("t", 0) < 2: time.sleep(0.2)
        result(ray.get(where.options(num_gpus=1, accelerator_type="GeForce-RTX-4090").remote()))
    """)
    session = Path(seen["RAY_SLOTS_NODE_DIR"], "session_latest")
    assert os.path.realpath(session).startswith(f"{cluster.folder}/by-variable/")
    until(lambda: cluster.in_state("running") == ["localhost/0", "localhost/2"], what=cluster.story)
    cluster.drive("from ray.autoscaler.sdk import request_resources as r; result(r(bundles=[]))")

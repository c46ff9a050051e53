"""NVML, through the real binding and a stand-in driver."""

import json
import os
import subprocess
import threading

import pytest
import yaml
from ray.autoscaler.node_launch_exception import NodeLaunchException

from testbed.direct import TYPE
from testbed.system import alive, until

TWO = {"gpus": "0-1", "types": "t"}


def test_two_names_for_one_gpu_cannot_double_book_it(bed):
    gpus = bed.gpus(1)
    first = bed.provider({"gpus": 0, "types": "t"}, gpus=gpus, cluster="first")
    by_uuid = {"gpus": gpus.uuids[0].upper(), "types": "t"}
    second = bed.provider(by_uuid, gpus=gpus, state_dir=str(bed.folder / "elsewhere"))
    node = first.start("t")
    with pytest.raises(NodeLaunchException, match="has a node of cluster first"):
        second.create_node({}, {TYPE: "t"}, 1)
    first.terminate_node(node)
    second.await_state(f"localhost/{gpus.uuids[0][:12]}", "free")
    assert (
        second.shell(second.start("t"), "echo $CUDA_VISIBLE_DEVICES $CUDA_DEVICE_ORDER")
        == "0 PCI_BUS_ID"
    )


def test_all_means_each_gpu_or_its_mig_instances(bed):
    gpus = bed.gpus(2)
    instances = gpus.split(1, 2)
    provider = bed.provider({"gpus": "all", "types": "t"}, gpus=gpus)
    seen = [provider.shell(node, "echo $CUDA_VISIBLE_DEVICES") for node in provider.start("t", 3)]
    assert seen == ["0", *instances]


@pytest.mark.parametrize(
    ("gpu", "fault", "message"),
    [
        (5, {}, "GPU 5 is not on this host"),
        (0, {"instances": 1}, "split by MIG"),
        (0, {"unloaded": 1}, "check_gpus: false"),
    ],
)
def test_a_gpu_that_cannot_serve_is_named(bed, gpu, fault, message):
    gpus = bed.gpus(1)
    gpus.set(0, **fault)
    with pytest.raises(NodeLaunchException, match=message):
        bed.provider({"gpus": gpu, "types": "t"}, gpus=gpus).create_node({}, {TYPE: "t"}, 1)


def test_someone_elses_gpu_is_skipped_shown_spared_and_comes_back(bed):
    gpus = bed.gpus(2)
    provider = bed.provider(TWO, gpus=gpus)
    provider.await_state("localhost/0", "free")
    with subprocess.Popen(["sleep", "600"]) as foreign:
        bed.callback(foreign.kill)
        gpus.set(0, compute_pid=foreign.pid)  # Too late for the cache: the claim must see it.
        assert provider.slot_of(provider.start("t")) == "localhost/1"
        assert f"process {foreign.pid} (sleep, user" in provider.status("localhost/0").reason
        provider.cleanup_cluster_resources()
        assert alive(foreign.pid)
        foreign.kill()
    gpus.set(0, compute_pid=0)
    provider.await_state("localhost/0", "free")


def test_a_display_and_unsupported_calls_leave_a_gpu_usable(bed):
    gpus = bed.gpus(2)
    gpus.set(0, graphics_pid=1, used_mib=4000)
    gpus.set(1, unsupported=1, ecc=9, used_mib=70000)
    assert len(bed.provider(TWO, gpus=gpus).start("t", 2)) == 2


def test_a_slot_is_free_only_once_its_memory_is_back(bed, stays):
    gpus = bed.gpus(2)
    provider = bed.provider(TWO, gpus=gpus)
    node = provider.start("t")
    gpus.set(0, used_mib=30000)
    provider.terminate_node(node)
    stays(lambda: provider.status("localhost/0").state == "stopping")
    gpus.set(0, used_mib=0)
    provider.await_state("localhost/0", "cached")


@pytest.mark.parametrize("fault", ["lost", "ecc", "hang", "crash"])
def test_a_fault_quarantines_that_slot_alone_until_it_clears(bed, fault):
    gpus = bed.gpus(2)
    provider = bed.provider(TWO, gpus=gpus)
    node = provider.start("t")
    gpus.set(0, **{fault: 1})
    until(lambda: provider.status("localhost/0").fault)
    provider.terminate_node(node)
    assert "GPU 0" in provider.await_state("localhost/0", "quarantined").reason
    assert provider.slot_of(provider.start("t")) == "localhost/1"
    gpus.set(0, **{fault: 0})
    provider.await_state("localhost/0", "cached")


def test_only_a_critical_xid_quarantines_and_an_operator_releases_it(bed):
    gpus = bed.gpus(2)
    provider = bed.provider(TWO, gpus=gpus)
    nodes = provider.start("t", 2)
    until(lambda: gpus.is_watched(0) and gpus.is_watched(1))
    for gpu, xid in ((0, 13), (1, 31), (1, 79)):
        gpus.raise_xid(gpu, xid)
    assert until(lambda: provider.status("localhost/1").fault).why == "GPU 1 reported XID 79"
    gpus.set(1, ecc=2)
    provider.terminate_nodes(nodes)
    provider.await_state("localhost/0", "cached")
    provider.await_state("localhost/1", "quarantined")
    provider.call("localhost", "uncordon", slots=["localhost/1"], why="", who="")
    provider.await_state("localhost/1", "cached")
    gpus.set(1, ecc=3)
    provider.await_state("localhost/1", "quarantined")


def test_a_node_is_bound_to_the_cpus_near_its_gpu(bed):
    cpu = max(cpu for cpu in os.sched_getaffinity(0) if cpu < 64)
    gpus = bed.gpus(2)
    gpus.set(0, cpu_mask=1 << cpu)
    provider = bed.provider(TWO, gpus=gpus)
    shown = provider.shell(provider.start("t"), "grep Cpus_allowed_list /proc/self/status")
    assert shown.split()[1] == str(cpu)


def test_threads_descriptors_and_watchers_stay_flat_over_200_launches(bed):
    provider = bed.provider({"gpus": "0-7", "types": "t"}, gpus=bed.gpus(8))

    def cycle():
        provider.terminate_nodes(provider.start("t", 8))
        for gpu in range(8):
            provider.await_state(f"localhost/{gpu}", "cached")
        until(
            lambda: len(bed.processes()) == 2, what=bed.processes
        )  # The host program, its reader.

    def use():
        pids = [os.getpid(), *bed.processes()]
        files = sum(
            len(os.listdir(f"/proc/{pid}/{kind}")) for pid in pids for kind in ("fd", "task")
        )
        return files + threading.active_count()

    cycle()
    before = use()
    for _ in range(25):
        cycle()
    until(lambda: use() <= before, 10, lambda: (before, use()))


def test_init_follows_nvlink_and_its_file_passes_check_and_doctor(bed):
    gpus = bed.gpus(6)
    for gpu, peer in ((0, 3), (3, 0), (1, 4), (4, 1)):
        gpus.set(gpu, nvlink=peer)
    cluster = bed.cluster({})
    cluster.env.update(gpus.env)
    text = cluster.run("ray-slots", "init", "--types", "encoder=1,wide=2x2,decoder=1")
    cluster.path.write_text(text)
    assert "6 x NVIDIA H100" in text
    slots = json.loads(cluster.cli("check", "--json"))["slots"]
    assert [slot["gpus"] for slot in slots] == [[0, 3], [1, 4], [2], [5]]
    assert json.loads(cluster.cli("doctor", "--json"))["ok"]
    gpus.set(2, utilisation=40, used_mib=100)
    assert (
        cluster.slots()["localhost/2"].items()
        >= {"utilisation": 40, "memory_used": 100 << 20}.items()
    )
    assert "needs 9 GPUs" in cluster.run("ray-slots", "init", "--types", "a=9", code=1)
    gpus.set(0, unloaded=1)
    logical = cluster.run("ray-slots", "init", stderr=subprocess.DEVNULL)
    assert yaml.safe_load(logical)["provider"]["check_gpus"] is False

"""NVML, through the real binding and a stand-in driver."""

import json
import os
import subprocess
import threading

import pytest
import yaml
from ray.autoscaler.node_launch_exception import NodeLaunchException

from ray_slots.host.devices import nvml
from ray_slots.policy import health
from ray_slots.protocol import calls
from testbed.direct import TYPE
from testbed.system import alive, kill, until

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
    gpus = bed.gpus(3)
    instances = gpus.split(1, 2)
    gpus.set(2, mig_mode=1)
    provider = bed.provider({"gpus": "all", "types": "t"}, gpus=gpus)
    seen = [provider.shell(node, "echo $CUDA_VISIBLE_DEVICES") for node in provider.start("t", 3)]
    assert seen == ["0", *instances] and provider.status("localhost/2") is None


@pytest.mark.parametrize("where", ["environment", "start-up file"])
def test_all_and_init_keep_to_the_hosts_own_cuda_visible_devices(bed, monkeypatch, where):
    gpus, cluster = bed.gpus(4), bed.cluster({})
    cluster.env.update(gpus.env)
    if where == "environment":
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1,3")
        cluster.env["CUDA_VISIBLE_DEVICES"] = "1,3"
    else:
        (bed.home / ".profile").write_text("export CUDA_VISIBLE_DEVICES=1,3\n")
    provider = bed.provider({"gpus": "all", "types": "t"}, gpus=gpus)
    seen = [provider.shell(node, "echo $CUDA_VISIBLE_DEVICES") for node in provider.start("t", 2)]
    assert seen == ["1", "3"]
    assert "{gpus: [1, 3], types: worker}" in cluster.run("ray-slots", "init")


@pytest.mark.parametrize(
    ("gpu", "fault", "message"),
    [
        (5, {}, "GPU 5 is not on this host"),
        (0, {"instances": 1}, "split by MIG"),
        (0, {"mig_mode": 1}, "in MIG mode and has no instance"),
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
        gpus.show(0, compute={foreign.pid: 0})  # Too late for the cache: the claim must see it.
        assert provider.slot_of(provider.start("t")) == "localhost/1"
        assert f"process {foreign.pid} (sleep, user" in provider.status("localhost/0").reason
        provider.cleanup_cluster_resources()
        assert alive(foreign.pid)
        foreign.kill()
    gpus.show(0)
    provider.await_state("localhost/0", "free")


def test_a_desktop_leaves_a_gpu_free_and_real_work_of_any_kind_does_not(bed):
    gpus, pid = bed.gpus(6), bed.named_process
    server = {pid("nvidia-cuda-mps-server"): 30}
    gpus.show(0, graphics={pid("Xorg"): 900}, compute={pid("gnome-remote-desktop-daemon"): 300})
    gpus.show(1, compute=server)
    gpus.show(2, compute={pid("my-exporter"): 300})
    gpus.show(3, compute=server, mps={pid("trainer"): 300})
    gpus.show(4, graphics={pid("blender"): 20000})
    gpus.show(5, hidden_mib=5000)
    provider = bed.provider({"gpus": "0-5", "types": "t"}, gpus=gpus, ignore_processes="my-*")
    found = [provider.status(f"localhost/{index}") for index in range(6)]
    assert [each.state for each in found] == ["free"] * 3 + ["busy"] * 3
    assert "trainer" in found[3].reason and "blender" in found[4].reason
    assert bed.provider({"gpus": 5, "types": "t"}, gpus=gpus, idle_gpu_memory="6GiB").start("t")


@pytest.mark.parametrize("old_driver", [False, True])
def test_what_a_driver_cannot_say_leaves_a_gpu_usable(bed, old_driver):
    gpus = bed.gpus(2, old_driver=old_driver)
    gpus.set(1, unsupported=1, ecc=9, used_mib=70000)
    assert len(bed.provider(TWO, gpus=gpus).start("t", 2)) == 2


@pytest.mark.long
def test_a_gpu_that_is_slow_to_wake_is_no_faulty_one(bed):
    (gpus := bed.gpus(1)).set(0, waking_s=int(nvml.CALL_DEADLINE_S) + 1)
    provider = bed.provider({"gpus": 0, "types": "t"}, gpus=gpus)
    provider.await_state("localhost/0", "free")
    assert provider.is_running(provider.start("t"))


def test_hosts_get_nvidias_binding_whatever_else_is_called_pynvml(bed):
    (bed.folder / "pynvml.py").write_text("raise SystemExit('version 11')")
    cluster = bed.cluster({"localhost": {"slots": [TWO]}}, check_gpus=True, env=bed.gpus(2).env)
    cluster.env["PYTHONPATH"] = str(bed.folder)
    assert cluster.in_state("free") == ["localhost/0", "localhost/1"]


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
@pytest.mark.long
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


@pytest.mark.parametrize(
    ("trouble", "logged"), [("hang", "GPU 0 did not answer"), ("unloaded", "GPU 0 cannot be read")]
)
@pytest.mark.long
def test_a_driver_that_stalls_or_cannot_be_loaded_confirms_no_fault(bed, trouble, logged):
    gpus = bed.gpus(1)
    provider = bed.provider({"gpus": 0, "types": "t"}, gpus=gpus)
    node = provider.start("t")
    gpus.set(0, **{trouble: 1})
    if trouble == "unloaded":  # As after an upgrade of its packages, to each new reader.
        kill(pid for pid, line in bed.processes().items() if "ray-slots: nvml-reader" in line)
    until(lambda: logged in provider.call("localhost", calls.HostLog(None)).text)
    assert not health.is_confirmed(until(lambda: provider.status("localhost/0").fault))
    gpus.set(0, **{trouble: 0})
    until(lambda: not provider.status("localhost/0").fault)
    assert provider.is_running(node)


def test_only_a_critical_xid_quarantines_and_an_operator_releases_it(bed):
    gpus = bed.gpus(2)
    provider = bed.provider(TWO, gpus=gpus)
    nodes = provider.start("t", 2)
    until(lambda: gpus.watchers(0) and gpus.watchers(1))
    for gpu, xid in ((0, 13), (1, 31), (1, 79)):
        gpus.raise_xid(gpu, xid)
    assert until(lambda: provider.status("localhost/1").fault).why == "GPU 1 reported XID 79"
    gpus.set(1, ecc=2)
    provider.terminate_nodes(nodes)
    provider.await_state("localhost/0", "cached")
    provider.await_state("localhost/1", "quarantined")
    provider.uncordon("localhost/1")
    provider.await_state("localhost/1", "cached")
    gpus.set(1, ecc=3)
    provider.await_state("localhost/1", "quarantined")


def test_an_xid_blames_its_own_mig_instance_unless_it_is_ignored(bed):
    gpus = bed.gpus(1)
    first, second = (f"localhost/{uuid[:12]}" for uuid in gpus.split(0, 2))
    provider = bed.provider({"gpus": "all", "types": "t"}, gpus=gpus, ignore_xids=74)
    provider.start("t", 2)
    until(lambda: gpus.watchers(0) == 2)
    gpus.raise_xid(0, 74)
    gpus.raise_xid(0, 48, instance=1)
    assert until(lambda: provider.status(second).fault).why == "GPU 0 reported XID 48"
    gpus.raise_xid(0, 79)
    assert until(lambda: provider.status(first).fault).why == "GPU 0 reported XID 79"


def test_the_drivers_recovery_action_decides_where_it_has_one(bed):
    gpus = bed.gpus(2)
    for index in range(2):
        gpus.set(index, recovery=0)
    provider = bed.provider(TWO, gpus=gpus)
    nodes = provider.start("t", 2)
    until(lambda: gpus.watchers(0) and gpus.watchers(1))
    gpus.raise_xid(0, 48)
    gpus.set(1, recovery=1)
    gpus.raise_xid(1, 154)
    assert "GPU 1 needs a reset" in until(lambda: provider.status("localhost/1").fault).why
    until(lambda: "XID 48" in provider.call("localhost", calls.HostLog(None)).text)
    provider.terminate_nodes(nodes)
    provider.await_state("localhost/0", "cached")
    provider.await_state("localhost/1", "quarantined")
    gpus.set(1, recovery=0)
    provider.await_state("localhost/1", "cached")


def test_a_cards_ecc_count_is_not_held_against_its_mig_instances(bed):
    gpus = bed.gpus(1)
    slots = [f"localhost/{uuid[:12]}" for uuid in gpus.split(0, 2)]
    gpus.set(0, ecc=1)
    provider = bed.provider({"gpus": "all", "types": "t"}, gpus=gpus)
    provider.start("t", 2)
    until(lambda: gpus.watchers(0) == 2)
    gpus.raise_xid(0, 13)  # Each watcher then reads its GPU, and after that hears the next.
    gpus.raise_xid(0, 31)
    until(lambda: provider.call("localhost", calls.HostLog(None)).text.count("XID 31") == 2)
    assert [provider.status(slot).fault for slot in slots] == [None, None]


@pytest.mark.parametrize("holder", ["cluster rival", "trainer"])
def test_a_drain_waits_for_whoever_has_the_gpu_and_names_them(bed, holder):
    gpus = bed.gpus(1)
    slots = [{"gpus": 0, "types": "t"}]
    cluster = bed.cluster({"localhost": {"slots": slots}}, check_gpus=True, env=gpus.env)
    rival = bed.provider(*slots, gpus=gpus, cluster="rival")
    if holder == "trainer":
        gpus.show(0, compute={bed.named_process(holder): 100})
    else:
        rival.start("t")
    assert holder in cluster.cli("drain", "localhost/0", "--wait", "--deadline", 0, code=1)
    slot = cluster.slots()["localhost/0"]
    assert slot["state"] == "cordoned" and holder in slot["reason"]
    with cluster.start("ray-slots", "drain", cluster.path, "localhost/0", "--wait") as drain:
        assert holder in next(line for line in drain.stdout if "Waiting, as" in line)
        gpus.show(0)
        rival.terminate_nodes(rival.non_terminated_nodes({}))
        assert drain.wait(120) == 0


@pytest.mark.long
def test_a_cordoned_idle_gpu_is_let_go_so_that_it_can_be_reset(bed, stays):
    gpus = bed.gpus(2)
    provider = bed.provider(TWO, gpus=gpus)
    provider.start("t")
    assert gpus.is_open(1)
    provider.cordon("localhost/1")
    until(lambda: not gpus.is_open(1))
    stays(lambda: not gpus.is_open(1), 5)
    assert provider.status("localhost/0").state == "running"
    provider.uncordon("localhost/1")
    assert provider.slot_of(provider.start("t")) == "localhost/1"


@pytest.mark.parametrize("cpus", [1, 2])
def test_a_node_is_bound_to_the_cpus_near_its_gpu_if_they_cover_its_share(bed, cpus):
    cpu = max(cpu for cpu in os.sched_getaffinity(0) if cpu < 64)
    gpus = bed.gpus(2)
    gpus.set(0, cpu_mask=1 << cpu)
    provider = bed.provider({**TWO, "cpus": cpus}, gpus=gpus)
    shown = provider.shell(
        provider.start("t"), "python -c 'import os; print(*os.sched_getaffinity(0))'"
    )
    assert set(map(int, shown.split())) == ({cpu} if cpus == 1 else os.sched_getaffinity(0))


def test_threads_descriptors_and_watchers_stay_flat_over_many_launches(bed):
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
    for _ in range(3):
        cycle()
    until(lambda: use() <= before, what=lambda: (before, use()))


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
    assert "Driver Not Loaded" in cluster.run("ray-slots", "init", code=1)
    gpus.set(0, unloaded=0, count=0)
    logical = cluster.run("ray-slots", "init", stderr=subprocess.DEVNULL)
    assert yaml.safe_load(logical)["provider"]["check_gpus"] is False

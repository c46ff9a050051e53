"""Crashes, broken links and broken disks, on real processes."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from ray.autoscaler.node_launch_exception import NodeLaunchException

import ray_slots
from ray_slots.errors import SlotsError
from ray_slots.model.nodes import HeadRun, Launch, Recipe, make_node_id
from ray_slots.protocol import calls
from testbed.direct import ESCAPE, TYPE, Direct, guard_and_supervisor, signal_supervisor
from testbed.namespaces import make_lan
from testbed.system import alive, kill, need_root, program, until
from testbed.workstation import UID, USER, Workstation

ONE = {"gpus": 0, "types": "t"}
SLOT = "localhost/0"


def record_of(bed):
    return bed.folder / "state/clusters/test/localhost/slots/0/record.json"


@pytest.mark.parametrize("victim", [0, 1], ids=["guard", "supervisor"])
def test_with_either_killed_the_other_cleans_up_unattended(bed, victim):
    provider = bed.provider(ONE, tidy=False)
    node = provider.start("t")
    escaped = int(provider.shell(node, ESCAPE))
    provider.close()
    kill([guard_and_supervisor(node)[victim]])
    until(lambda: not bed.processes())
    assert not alive(escaped)
    bed.provider(ONE).await_state(SLOT, "cached")


def test_with_both_killed_the_host_program_cleans_up(bed):
    provider = bed.provider(ONE)
    node = provider.start("t")
    orphan = int(provider.shell(node, ESCAPE.replace("env -i", "")))
    pair = guard_and_supervisor(node)
    kill(pair, signal.SIGSTOP)
    kill(pair)
    provider.await_state(SLOT, "cached")
    assert not alive(orphan) and provider.is_terminated(node)


@pytest.mark.parametrize("damage", ["truncated", "deleted"])
def test_with_both_killed_and_the_record_lost_too_nothing_is_left_behind(bed, damage):
    provider = bed.provider(ONE, tidy=False)
    node = provider.start("t")
    orphan = int(provider.shell(node, ESCAPE.replace("env -i", "")))
    provider.close()
    kill(pair := guard_and_supervisor(node), signal.SIGSTOP)
    kill(pair)
    until(lambda: not any(map(alive, pair)))
    record_of(bed).unlink() if damage == "deleted" else os.truncate(record_of(bed), 9)
    bed.provider(ONE).await_state("localhost/0", "free")
    assert not alive(orphan)


@pytest.mark.long
def test_a_stalled_supervisor_is_overruled(bed):
    provider = bed.provider(ONE)
    node = provider.start("t")
    escaped = int(provider.shell(node, ESCAPE))
    signal_supervisor(bed.folder, node)
    provider.terminate_node(node)
    provider.await_state(SLOT, "cached")
    assert not alive(escaped)


@pytest.mark.parametrize(
    ("reason", "failures"), [("AUTOSCALER_DRAIN_IDLE", 0), ("UNEXPECTED_TERMINATION", 1)]
)
def test_a_failed_start_leaves_nothing_and_counts_unless_ray_gave_the_node_back(
    bed, reason, failures
):
    provider = bed.provider(ONE)
    provider.status(SLOT)
    slot, logs = provider.cache.slot(SLOT), "$RAY_SLOTS_NODE_DIR/session_latest/logs"
    start = f"mkdir -p {logs}; echo with death info: reason: {reason} > {logs}/raylet.out; exit 1"
    recipe = Recipe(HeadRun("e", "127.0.0.1", 1), (f"{ESCAPE} > ~/escaped", start))
    node_id = make_node_id(slot, "t", os.urandom(5).hex())
    launch = Launch(node_id, slot, "t", "127.0.0.1", recipe=recipe)
    provider.call("localhost", calls.Claim(launch))
    until(lambda: not json.loads(record_of(bed).read_text())["node"])
    record = json.loads(record_of(bed).read_text())
    assert record["failures"] == failures == record["failure"].count("exit 1` exited with 1")
    assert not alive(int((bed.home / "escaped").read_text()))


def test_nodes_outlive_the_host_program(bed):
    provider = bed.provider(ONE)
    node = provider.start("t")
    kill(pid for pid, line in bed.processes().items() if "ray-slots: host" in line)
    provider.set_node_tags(node, {"after": "yes"})
    assert provider.non_terminated_nodes({"after": "yes"}) == [node]


@pytest.mark.parametrize("outage", ["cut", "frozen"])
@pytest.mark.long
def test_an_absent_host_keeps_its_nodes_and_hears_of_terminations_later(bed, outage):
    relay, far = bed.relayed(bed.sshd(), {"gpus": "0-2", "types": "t"})
    provider = bed.provider(hosts={"far": far, "near": bed.sshd().host(ONE)})
    kept, doomed = provider.start("t", 2)
    escaped = int(provider.shell(doomed, ESCAPE))
    relay.cut(and_refuse=True) if outage == "cut" else relay.freeze()
    provider.await_state("far/0", "unreachable")
    provider.terminate_node(doomed)
    assert provider.slot_of(provider.start("t")) == "near/0"
    assert provider.is_running(kept) and alive(escaped)
    relay.cut()
    provider.await_state("far/1", "cached")
    assert provider.is_running(kept) and not alive(escaped)


def test_a_lost_reply_never_starts_a_second_node(bed):
    server = bed.sshd()
    relay, far = bed.relayed(server, {"gpus": "0-1", "types": "t"})
    provider = bed.provider(hosts={"far": far})
    provider.await_state("far/0", "free")
    relay.freeze(requests_too=False)
    with ThreadPoolExecutor() as pool:
        creating = pool.submit(provider.start, "t")
        until(lambda: bed.processes(RAY_SLOTS_SCOPE=""))
        relay.cut()
        node = creating.result()
    assert provider.non_terminated_nodes({}) == [node]
    assert provider.history("far/0") + provider.history("far/1") == ["starting", "running"]


@pytest.mark.long
def test_stale_records_after_a_reboot_free_the_slot_and_signal_nobody(bed):
    need_root()
    # Each boot is a PID namespace, so the second one reuses the first one's PIDs.
    script = f"""
import subprocess, sys
from testbed.direct import Direct
strangers = [subprocess.Popen(["sleep", "600"]) for _ in range(int(sys.argv[1]))]
provider = Direct({bed.block(ONE)!r}, "test")
provider.await_state("{SLOT}", "free", "cached")
provider.start("t")
sys.exit(any(each.poll() is not None for each in strangers))
"""
    boot = [program("unshare"), "--pid", "--fork", "--mount-proc", sys.executable, "-c", script]
    root = Path(__file__).parents[2]
    subprocess.run([*boot, "0"], cwd=root, check=True, timeout=100)
    stale = json.loads(record_of(bed).read_text())
    assert stale["state"] == "running"
    record_of(bed).write_text(json.dumps({**stale, "boot": "earlier", "cool_until": 1e12}))
    subprocess.run([*boot, "60"], cwd=root, check=True, timeout=100)
    bed.provider(ONE).await_state(SLOT, "cached")


@pytest.mark.parametrize("damage", ["truncated", "empty", "deleted"])
def test_a_damaged_record_is_rebuilt_from_what_runs(bed, damage):
    provider = bed.provider(ONE, tidy=False)
    node = provider.start("t")
    provider.set_node_tags(node, {"kept": "yes"})
    provider.close()
    record = record_of(bed)
    record.unlink() if damage == "deleted" else os.truncate(record, 40 * (damage == "truncated"))
    assert bed.provider(ONE).non_terminated_nodes({"kept": "yes"}) == [node]


def test_a_writer_killed_in_the_middle_of_an_update_leaves_the_record_and_no_lock(bed):
    provider = bed.provider(ONE)
    node = provider.start("t")
    record = record_of(bed)
    script = f"""
import os
from ray_slots.system import store
os.replace = lambda *_: os.kill(os.getpid(), 9)
with store.locked({str(record.parent)!r}):
    store.write_private({str(record)!r}, b'{{"format": 1, "sta')
"""
    before = record.read_text()
    assert subprocess.run([sys.executable, "-c", script]).returncode == -signal.SIGKILL
    assert record.read_text() == before and list(record.parent.glob("*.tmp"))
    provider.terminate_node(node)
    provider.await_state(SLOT, "cached")


@pytest.mark.parametrize("trouble", ["full", "read-only"])
@pytest.mark.long
def test_on_a_broken_disk_nodes_still_end_and_none_starts(bed, trouble):
    need_root()
    disk = bed.folder / "state"
    disk.mkdir()
    subprocess.run(
        [program("mount"), "-t", "tmpfs", "-o", "size=8m,mode=700", "x", disk], check=True
    )
    bed.callback(subprocess.run, ["umount", "--lazy", disk])
    provider = bed.provider(ONE)
    node = provider.start("t")
    escaped = int(provider.shell(node, ESCAPE))
    if trouble == "full":
        with contextlib.suppress(OSError), (disk / "filler").open("wb", buffering=0) as filler:
            while filler.write(b"x" * 4096):
                pass
    else:
        subprocess.run(["mount", "-o", "remount,ro", disk], check=True)
    provider.terminate_node(node)
    assert f"{disk} is {trouble}" in provider.await_state(SLOT, "quarantined").reason
    assert not alive(escaped)
    with pytest.raises(NodeLaunchException, match="set `state_dir`"):
        provider.create_node({}, {TYPE: "t"}, 1)
    until(lambda: not bed.processes(RAY_SLOTS_SCOPE=""))
    subprocess.run(["mount", "-o", "remount,rw,size=16m", disk], check=True)
    provider.await_state(SLOT, "cached")
    assert provider.is_running(provider.start("t"))


@pytest.mark.long
def test_with_temp_dir_full_no_node_starts_and_the_slot_says_why(bed):
    need_root()
    (disk := bed.folder / "scratch").mkdir()
    subprocess.run([program("mount"), "-t", "tmpfs", "-o", "size=64k", "x", disk], check=True)
    bed.callback(subprocess.run, ["umount", "--lazy", disk])
    provider = bed.provider(ONE, temp_dir=str(disk / "yet/to/be"))
    with pytest.raises(NodeLaunchException, match=r"scratch/yet/to/be is full .* set `temp_dir`"):
        provider.create_node({}, {TYPE: "t"}, 1)
    subprocess.run(["mount", "-o", "remount,size=64m", disk], check=True)
    provider.await_state(SLOT, "free")


@pytest.mark.long
def test_folders_that_another_user_has_made_first_cost_nothing(bed):
    need_root()
    make_lan()
    server = bed.sshd(port=22, start=False)
    bed.callback((machine := Workstation(bed.folder, server.home)).close)
    server.prefix, server.address, server.user = machine.enter, machine.ip, USER
    subprocess.run(["chown", "-R", str(UID), server.home], check=True)
    bed.folder.chmod(0o755)
    machine.run(f"for top in /tmp /var/tmp; do mkdir $top/ray-slots-{UID} $top/ray-slots-00; done")
    host = {"address": server.start().host()["address"], "slots": [ONE]}
    block = {k: v for k, v in bed.block(hosts={"a": host}).items() if k != "state_dir"}
    bed.callback((first := Direct(block, "test")).close)
    node = first.start("t")
    assert first.shell(node, "echo $RAY_SLOTS_NODE_DIR").startswith("/tmp/ray-slots-01/")
    machine.run(f"rmdir /tmp/ray-slots-{UID} /var/tmp/ray-slots-{UID} /var/tmp/ray-slots-00")
    bed.callback((later := Direct(block, "test")).end_everything)
    assert later.non_terminated_nodes({}) == [node]


@pytest.mark.long
def test_a_cordon_outlasts_the_cleaning_of_var_tmp(bed):
    bed.provider(ONE, tidy=False).cordon(SLOT)
    (marks := bed.folder / "state/gpus").joinpath("unneeded").touch()
    rule = f"e {marks} - - - 0\n"
    subprocess.run([program("systemd-tmpfiles"), "--clean", "-"], input=rule, text=True, check=True)
    assert os.listdir(marks) == ["0.json"]


@pytest.mark.long
def test_two_unix_users_race_for_the_same_gpus(bed):
    need_root()
    gpus = bed.gpus(4)
    bed.folder.chmod(0o755)
    gpus.folder.chmod(0o777)
    theirs = bed.folder / "theirs"
    theirs.mkdir()
    os.chown(theirs, 65534, 65534)
    # The other user cannot run this Python, so its SSH session drops to `nobody` and the system's.
    drop = f"{program('setpriv')} --reuid=65534 --regid=65534 --clear-groups"
    server = bed.sshd(f"ForceCommand {drop} env HOME={theirs} bash -s")
    slots = {"gpus": "0-3", "types": "t"}
    far = server.host(slots, state_dir=str(theirs / "state"))
    providers = [bed.provider(slots, gpus=gpus), bed.provider(hosts={"localhost": far}, gpus=gpus)]
    for provider in providers:
        provider.await_state(SLOT, "free")

    def grab(provider):
        with contextlib.suppress(NodeLaunchException):
            provider.create_node({}, {TYPE: "t"}, 3)

    with ThreadPoolExecutor() as pool:
        list(pool.map(grab, providers))

    def booked():
        return sorted(
            p.slot_of(n) for p in providers for n in p.non_terminated_nodes({}) if p.is_running(n)
        )

    until(lambda: booked() == [f"localhost/{n}" for n in range(4)], what=booked)
    assert {os.stat(f"/proc/{pid}").st_uid for pid in bed.processes(RAY_SLOTS_SCOPE="")} == {
        0,
        65534,
    }
    for attempt in (
        f"ls {bed.folder}/state",
        f"touch {bed.folder}/state/code/x",
        "ls /tmp/ray-slots-0",
    ):
        result = subprocess.run(f"{drop} {attempt}", shell=True, capture_output=True, text=True)
        assert "Permission denied" in result.stderr


@pytest.mark.parametrize(
    "plant", [pytest.param("owned", marks=pytest.mark.long), "writable", "parent"]
)
def test_a_state_dir_that_another_user_could_have_planted_is_refused(bed, plant):
    state = bed.folder / "open/state"
    shutil.copytree(Path(ray_slots.__file__).parent / "model", state / "code")
    if plant == "owned":
        need_root()
        os.chown(state, 65534, 65534)
    else:
        (state if plant == "writable" else state.parent).chmod(0o777)
    provider = bed.provider(ONE, state_dir=str(state), tidy=False)
    with pytest.raises(SlotsError, match=r"other user.*set `state_dir`"):
        provider.non_terminated_nodes({"ray-node-type": "head"})

"""What reports may not change, what is remembered, and what is not left lying about."""

import fcntl
import itertools
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ray_slots.system.files import CHUNK, Files
from testbed.direct import ESCAPE, guard_and_supervisor, signal_supervisor
from testbed.system import alive, find, kill, until

ONE = {"gpus": 0, "types": "t"}
SLOT = "localhost/0"


def files(folder):
    return {path: path.read_bytes() for path in find(folder) if path.is_file()}


def age(*paths):
    for path in paths:
        os.utime(path, (time.time() - 86400,) * 2)


def test_reports_leave_even_a_dead_node_to_those_who_may_act(bed):
    provider, cluster = bed.provider(ONE, tidy=False), bed.cluster({"localhost": {"slots": [ONE]}})
    node = provider.start("t")
    orphan = int(provider.shell(node, ESCAPE.replace("env -i", "")))
    provider.close()
    kill(pair := guard_and_supervisor(node), signal.SIGSTOP)
    kill(pair)
    until(lambda: not any(map(alive, pair)))
    before = files(bed.folder / "state/clusters")
    assert "its guard and its supervisor were killed" in cluster.slots()[SLOT]["reason"]
    for command, *rest in (["events"], ["logs", SLOT], ["doctor"], ["check"]):
        cluster.cli(command, *rest)
    assert alive(orphan) and files(bed.folder / "state/clusters") == before
    cluster.down()
    assert not alive(orphan) and "were killed" in cluster.cause_of_end(node)


def test_a_node_stays_listed_while_its_record_is_locked_or_cannot_be_rebuilt(bed):
    provider = bed.provider(ONE)
    node = provider.start("t")
    (record,) = find(bed.folder, "record.json")
    lock = os.open(record.parent, os.O_RDONLY)
    fcntl.flock(lock, fcntl.LOCK_EX)
    try:
        assert bed.provider(ONE, tidy=False).non_terminated_nodes({}) == [node]
    finally:
        os.close(lock)
    supervisor = signal_supervisor(bed.folder, node)
    record.write_text("{")
    kill(pid for pid, line in bed.processes().items() if "ray-slots: host" in line)
    until(lambda: "not answering" in provider.status(SLOT).reason)
    assert provider.is_running(node)
    kill(supervisor, signal.SIGCONT)
    until(lambda: "not answering" not in provider.status(SLOT).reason)
    assert provider.is_running(node)


@pytest.mark.long
def test_a_slow_supervisor_keeps_a_drains_deadline(bed):
    provider, cluster = bed.provider(ONE), bed.cluster({"localhost": {"slots": [ONE]}})
    node = provider.start("t")
    supervisor = signal_supervisor(bed.folder, node)
    cluster.cli("drain", SLOT, "--deadline", 12)
    assert provider.await_state(SLOT, "draining", "stopping").state == "draining"
    kill(supervisor, signal.SIGCONT)
    assert "the deadline of its drain came" in cluster.cause_of_end(node)


def test_a_faults_onset_outlives_the_program_that_saw_it(bed):
    gpus = bed.gpus(1)
    gpus.set(0, ecc=1)
    first = bed.provider(ONE, gpus=gpus, tidy=False)
    onset = first.await_state(SLOT, "quarantined").fault.since
    first.close()
    assert bed.provider(ONE, gpus=gpus).status(SLOT).fault.since == onset


def test_what_goes_wrong_on_a_host_is_in_its_log(bed):
    hosts = {"localhost": {"slots": [{"gpus": "0-1", "types": "t"}]}}
    provider, cluster = bed.provider(hosts=hosts), bed.cluster(hosts)
    node = provider.start("t")
    kill(guard_and_supervisor(node)[1:])
    assert "its supervisor was killed by signal 9" in cluster.cause_of_end(node)
    until(lambda: f"ending {node}" in cluster.cli("logs", "localhost"))


def test_code_that_nothing_uses_and_half_written_files_are_removed(bed):
    first = bed.provider(ONE)
    node, code = first.start("t"), bed.folder / "state/code"
    (own,) = code.iterdir()
    for name in ("unused", "unused.123", "locked", "recent"):
        (code / name).mkdir()
    (half := find(bed.folder, "record.json")[0].with_suffix(".1.2.tmp")).touch()
    age(half, *(path for path in code.iterdir() if path.name != "recent"))
    fcntl.flock(lock := os.open(code / "locked", os.O_RDONLY), fcntl.LOCK_SH)
    bed.callback(os.close, lock)
    assert bed.provider(ONE).is_running(node)
    until(lambda: {path.name for path in code.iterdir()} == {own.name, "locked", "recent"})
    until(lambda: not half.exists())


def test_the_host_program_ends_in_good_order_after_half_a_call(tmp_path):
    program = f"from ray_slots.host.agent.server import main; main({str(tmp_path)!r})"
    ended = subprocess.run([sys.executable, "-c", program], input=b'{"id": 1', capture_output=True)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_the_last_piece_of_an_abandoned_copy_does_not_pass_for_the_file(tmp_path):
    copier, path, entry = Files(), str(tmp_path / "weights"), ["f", CHUNK + 1, 0, 0o600]
    copier.store([[path, 0, b"x", entry]], "tag")
    copier.abandon()
    with pytest.raises(FileNotFoundError):
        copier.store([[path, CHUNK, b"x", entry]], "tag")
    assert not os.listdir(tmp_path)


def test_a_copy_that_is_cut_off_leaves_no_part_behind(bed):
    server = bed.sshd()
    relay, far = bed.relayed(server, ONE)
    provider = bed.provider(hosts={"far": far})
    runner = provider.runner(provider.start("t"))
    with open(source := bed.folder / "weights", "wb") as file:
        file.truncate(64 * 2**20)
    (target := server.home / "in").mkdir()
    (old := target / ".ray-slots-0123456789ab").touch()  # From a program that was killed.
    age(old)
    with ThreadPoolExecutor() as pool:
        copying = pool.submit(runner.run_rsync_up, str(source), "~/in/weights")
        until(lambda: set(target.glob(".ray-slots-*")) - {old})
        relay.cut()
        copying.result()
    until(lambda: os.listdir(target) == ["weights"])


def test_a_copy_begins_again_if_its_link_breaks_between_two_pieces(bed, monkeypatch):
    server = bed.sshd()
    relay, far = bed.relayed(server, ONE)
    provider = bed.provider(hosts={"far": far})
    runner = provider.runner(provider.start("t"))
    (source := bed.folder / "weights").write_bytes(data := os.urandom(5 * CHUNK))
    (target := server.home / "in").mkdir()
    fetch, turns = Files.fetch, itertools.count()

    def fetch_on_a_new_link(files, pieces):
        if next(turns) == 1:
            relay.cut()
            until(lambda: not os.listdir(target))
            provider.fleet.connections["far"].link()
        return fetch(files, pieces)

    monkeypatch.setattr(Files, "fetch", fetch_on_a_new_link)
    runner.run_rsync_up(str(source), "~/in/weights")
    assert os.listdir(target) == ["weights"] and (target / "weights").read_bytes() == data

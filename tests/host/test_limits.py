"""What a host's system files say, from copies of their layouts."""

import os

import pytest

from ray_slots.host.agent import logind
from ray_slots.host.devices import limits

GIB = 2**30
V2 = "30 1 0:26 {root} {folder}/v2 rw shared:4 - cgroup2 cgroup2 rw"
V1 = """\
31 1 0:27 {root} {folder}/cpu rw - cgroup cgroup rw,cpu,cpuacct
32 1 0:28 {root} {folder}/memory rw - cgroup cgroup rw,memory"""
QUOTA = {"cpu/cpu.cfs_quota_us": 400000, "cpu/cpu.cfs_period_us": 100000}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


@pytest.mark.parametrize(
    ("mounts", "root", "groups", "files", "cpus", "gib"),
    [
        (V2, "/", "0::/", {"v2/cpu.max": "250000 100000", "v2/memory.max": GIB}, 2, 1),
        (V2, "/", "0::/a/b", {"v2/a/cpu.max": "5000 100000", "v2/a/b/cpu.max": "max 1"}, 1, None),
        (V2, "/", "0::/a/b", {"v2/a/memory.high": GIB, "v2/a/b/memory.max": "max"}, 64, 1),
        (V2, "/", "0::/a", {"v2/other/memory.max": GIB}, 64, None),
        (V1, "/docker/x", "3:cpu,cpuacct:/docker/x\n2:memory:/docker/x", QUOTA, 4, None),
        (V1, "/", "2:memory:/job/step", {"memory/job/memory.limit_in_bytes": GIB}, 64, 1),
        (V1, "/", "3:cpu,cpuacct:/", {**QUOTA, "cpu/cpu.cfs_quota_us": -1}, 64, None),
    ],
)
def test_the_tightest_control_group_limits_a_host(
    tmp_path, monkeypatch, mounts, root, groups, files, cpus, gib
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    whole = limits.memory(str(tmp_path))
    mountinfo = mounts.format(root=root, folder=tmp_path)
    write(tmp_path, {**files, "cgroup": groups, "mountinfo": mountinfo})
    assert limits.cpus(str(tmp_path)) == cpus
    assert limits.memory(str(tmp_path)) == (gib * GIB if gib else whole)


MAIN, DROP_IN = "etc/systemd/logind.conf", "usr/lib/systemd/logind.conf.d/9.conf"


@pytest.mark.parametrize(
    ("files", "killed"),
    [
        ({}, ""),
        ({MAIN: "#KillUserProcesses=yes"}, ""),
        ({MAIN: "KillUserProcesses = yes"}, "ml ops"),
        ({MAIN: "KillUserProcesses=yes\nKillExcludeUsers=root ml"}, "ops"),
        ({MAIN: "KillOnlyUsers=ops"}, "ops"),
        ({MAIN: "KillUserProcesses=no", DROP_IN: "KillUserProcesses=1"}, "ml ops"),
        ({DROP_IN: "KillUserProcesses=1", DROP_IN.replace("usr/lib", "etc"): ""}, ""),
    ],
)
def test_whom_systemd_kills_at_logout(tmp_path, files, killed):
    write(tmp_path, files)
    users = [user for user in ("root", "ml", "ops") if logind.kills_at_logout(user, str(tmp_path))]
    assert users == killed.split()


@pytest.mark.parametrize(
    "files",
    [
        {
            "memory.max": 1000,
            "memory.current": 990,
            "memory.stat": "active_file 4\ninactive_file 6",
        },
        {
            "memory.limit_in_bytes": 1000,
            "memory.usage_in_bytes": 990,
            "memory.stat": "active_file 0\ntotal_active_file 4\ntotal_inactive_file 6",
        },
    ],
)
def test_a_control_group_can_be_short_of_memory_on_a_machine_that_is_not(tmp_path, files):
    write(tmp_path, files)
    assert limits.memory_use([str(tmp_path)]) == (980, 1000)

"""From `ray up` to `ray down` on two hosts over SSH: as it comes, plain, and on the oldest Ray."""

import json
import os

import pytest

from testbed import snoop
from testbed.cluster import WITHOUT_DASHBOARD
from testbed.system import alive, environment, find, until

pytestmark = pytest.mark.cluster
TASK = """
    parent = ray.remote(lambda: {**here(), "parent": open(f"/proc/{os.getppid()}/cmdline").read()})
    env = {"env_vars": {"MINE": "$HOME${NOT_SET}"}}
    result(ray.get(parent.options(**on("transformer"), runtime_env=env).remote()))
"""


WITHOUT_TOKEN = "RAY_AUTH_TOKEN=wrong RAY_NUM_REDIS_GET_RETRIES=1 ray status"


def started(cluster):
    events = json.loads(cluster.cli("events", "--json"))["events"]
    return [e["slot"] for e in events if e["target"] == "starting" and e["slot"] != "a/head"]


def app(folder):
    folder.mkdir()
    for name, text in {"model.txt": "v1", "junk.pyc": "", "x.log": "", ".skip": "*.log"}.items():
        (folder / name).write_text(text)
    return str(folder)


@pytest.mark.contract("quick-teardown", "warm-nodes", "preload")
@pytest.mark.parametrize(
    "way", [pytest.param("usual", marks=pytest.mark.capability), "no speed-ups", "oldest Ray"]
)
def test_a_task_starts_just_its_slot_which_stops_when_idle_and_is_reused(bed, secret, way):
    is_plain, bed.hosts_have_code = way == "no speed-ups", way != "usual"
    if way == "oldest Ray":
        bed.use(environment("conda/3.10"))
    a, b = bed.sshd(), bed.sshd()
    hosts = {
        "a": a.host({"gpus": 0, "types": "encoder"}),
        "b": b.host({"gpus": "0-1", "types": "transformer"}),
    }
    top = {
        "idle_timeout_minutes": 0.03,
        "file_mounts": {"~/app": app(bed.folder / "app")},
        "rsync_exclude": ["*.pyc"],
        "rsync_filter": [".skip"],
        "initialization_commands": ["echo init >> ~/ran"],
        "setup_commands": ["echo setup $(cat ~/app/model.txt) >> ~/ran"],
        "head_setup_commands": ["echo head >> ~/ran"],
        "worker_setup_commands": ["echo worker $CUDA_VISIBLE_DEVICES >> ~/ran"],
        "head_start_ray_commands": WITHOUT_DASHBOARD,
    }
    off = ["all"] if is_plain else []
    preload = {"transformer": "wave"} if way != "usual" else {}
    more = {"speedups_off": off, "preload": preload, "env": {"HF_TOKEN": str(secret)}}
    cluster = bed.cluster(hosts, top, warm_slots_per_host=1, **more)
    impostor = bed.named_process("raylet")
    said = cluster.cli("doctor") + cluster.up()
    secret.others.append(token := (cluster.home / ".ray/auth_token").read_text().strip())
    assert cluster.run("ray", "--version").split()[-1].startswith("2.52.") == (way == "oldest Ray")

    # Warming runs no setup command, so until one real launch has run them nothing is warm.
    assert started(cluster) == [] and not (b.home / "ran").exists()
    first = cluster.drive(TASK)
    assert (first["RAY_SLOTS_SLOT"], first["CUDA_VISIBLE_DEVICES"]) == ("b/0", "0")
    assert (first["_RAY_SLOTS_SPEEDUPS"] == "") == is_plain
    assert (first["HF_TOKEN"], first["RAY_AUTH_MODE"]) == (secret, "token")
    assert "Authentication" in cluster.ray("exec", WITHOUT_TOKEN, code=1)
    cluster.await_slot("b/0", state="cached", warm=not is_plain)
    assert not alive(first["pid"])
    warm = cluster.records()["b/0"]["warm"]
    until(lambda: {each["state"] for each in cluster.status()["preloads"]} <= {"ready"})
    seen = cluster.drive(TASK)
    second = seen["RAY_SLOTS_NODE_ID"]
    assert seen["MINE"] == first["MINE"] == str(b.home)
    assert ("adopter" in seen["parent"]) != is_plain, cluster.cli("logs", "b/0")
    assert second != first["RAY_SLOTS_NODE_ID"] and (is_plain or second == warm["id"])
    assert started(cluster) == ["b/0", "b/0"]
    cluster.assert_every_worker_was_launched()
    assert f"terminate_node: {first['RAY_SLOTS_NODE_ID']}" in cluster.cli("logs", "head")

    assert (a.home / "ran").read_text() == "init\nsetup v1\nhead\n"
    assert (b.home / "ran").read_text() == "init\nsetup v1\nworker 0\n"
    assert sorted(os.listdir(b.home / "app")) == [".skip", "model.txt"]
    assert "$ echo worker" in cluster.cli("logs", "b/0")
    said += cluster.story() + cluster.cli("logs", "b/0") + cluster.cli("logs", "head")
    assert secret not in said and token not in said
    assert snoop.open_files_with(secret, bed.folder) == [cluster.path]
    assert snoop.open_files_with(token, bed.folder) == []
    assert f"remaining after {5 if is_plain else 0} second" in cluster.down()
    cluster.await_no_processes()
    assert alive(impostor) and not find(bed.folder, "sudo-was-called")

"""Stages that take turns on one slot, with default settings."""

import collections
import json
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

from testbed import door, llama, models
from testbed.cluster import Cluster
from testbed.gpus import Gpus
from testbed.namespaces import FOLDER
from testbed.system import Process, accepts, find, until

CLIENT = door.Client(8000)
MODELS = {"a": "google/flan-t5-base", "b": "google/flan-t5-small"}
QUESTION = "translate English to German: The house is small."


def up(name, stages, types="worker", gpus=1, env=(), **more):
    folder = FOLDER / name
    env = {**Gpus(folder / "gpus", gpus).env, **dict(env)}
    hosts = {"localhost": {"slots": [{"gpus": f"0-{gpus - 1}", "types": types}]}}
    cluster = Cluster(folder, hosts, stages=stages, env=env, **more)
    for key in ("check_gpus", "reuse_cooldown_s", "terminate_grace_s"):
        del cluster.config["provider"][key]
    cluster.save()
    cluster.up()
    _await_warm(cluster, gpus)
    return cluster


def _await_warm(cluster, count):
    def is_quiet():
        records = [each for name, each in cluster.records().items() if not name.endswith("head")]
        settled = [each["node"] or (each["warm"] and each["warm"]["parked"]) for each in records]
        states = [path.read_text() for path in find(cluster.folder, "preloads/*/status.json")]
        return sum(map(bool, settled)) == count and all('"ready"' in each for each in states)

    until(is_quiet)
    time.sleep(2)


def seconds_of(work, *given):
    time.sleep(1)
    began = time.monotonic()
    work(*given)
    return time.monotonic() - began


def _stage(name, slot_type="worker", **scale):
    return door.stage(FOLDER, slot_type=slot_type, route=name, scale={"cooldown_s": 3600, **scale})


def sharing(count):
    stages = {"a": _stage("a"), "b": _stage("b"), "other": _stage("other", "other")}
    cluster, samples = up("sharing", stages, "worker, other"), collections.defaultdict(list)
    for _ in range(count):
        samples["swap: first start, s"].append(seconds_of(CLIENT.echo, "/a"))
        samples["swap: stages of one type, s"].append(seconds_of(CLIENT.echo, "/b"))
        samples["swap: types of one slot, s"].append(seconds_of(CLIENT.echo, "/other"))
        cluster.cli("instance reclaim", "other")
        cluster.await_workers()
        _await_warm(cluster, 1)
    with door.Load(lambda: bool(CLIENT.echo("/a/work/0.3")), 4).running() as load:
        for _ in range(2):
            until(lambda: cluster.instances("a"))
            samples["wait beside steady traffic, s"].append(seconds_of(CLIENT.echo, "/b"))
    assert not load.failures, load.failures
    cluster.down()
    return samples


def burst(_):
    cluster = up("burst", {"a": _stage("a", min=1)}, gpus=3)

    def forty():
        with ThreadPoolExecutor(40) as pool:
            list(pool.map(CLIENT.echo, ["/a/work/1"] * 40))

    seconds = seconds_of(forty)
    cluster.down()
    return {"burst of 40 one-second requests, s": [seconds]}


def _first_token(client, model):
    asked = {"model": model, "messages": [{"role": "user", "content": "Hello"}], "stream": True}
    body, kind = json.dumps({**asked, "max_tokens": 1}), {"Content-Type": "application/json"}
    with client.open("/v1/chat/completions", "POST", body, kind) as reply:
        assert any(b'"content":"' in line for line in reply), reply.status


def llamas(count):
    (files := FOLDER / "gguf").mkdir()
    for name in "ab":
        (files / f"{name}.gguf").symlink_to(llama.model_file())
    cluster = up("llamas", {name: llama.stage(files / f"{name}.gguf", name) for name in "ab"})
    command = [llama.server(), "--models-dir", files, "--models-max", "1", "-c", "512", "--offline"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    samples = collections.defaultdict(list)
    with Process([*command, "--port", "8080"], **quiet) as router:
        until(lambda: accepts(8080))
        for number in range(2 * count + 2):
            for name, client in {"stages": CLIENT, "router mode": door.Client(8080)}.items():
                seconds = seconds_of(_first_token, client, "ab"[number % 2])
                samples[f"llama-server swap: {name}, s"] += [seconds] if number > 1 else []
        router.terminate()
    cluster.down()
    return samples


def _ask(client, path):
    status, text = client.text(path, "POST", QUESTION)
    assert status == 200, text


def torches(count):
    env = {**models.variables(""), "PYTHONPATH": str(models.EXAMPLE)}
    stages = {
        name: {
            "slot_type": "worker",
            "route": name,
            "command": f"FLAN_MODEL={model} python -m answer",
        }
        for name, model in MODELS.items()
    }
    cluster = up("torches", stages, env=env, preload=dict.fromkeys(MODELS, "flan"))
    samples, servers = collections.defaultdict(list), []

    def by_hand(name):
        if servers:
            with servers.pop() as last:
                last.terminate()
        given = {**os.environ, **env, "FLAN_MODEL": MODELS[name], "RAY_SLOTS_PORT": "8080"}
        command = [sys.executable, "-m", "answer"]
        servers.append(Process(command, env=given, stderr=subprocess.DEVNULL))
        while not accepts(8080):
            time.sleep(0.02)
        _ask(door.Client(8080), "/")

    for number, name in enumerate("ab" * (count + 1)):
        both = {
            "preloaded stages": seconds_of(_ask, CLIENT, f"/{name}"),
            "by hand": seconds_of(by_hand, name),
        }
        for way, seconds in both.items() if number > 1 else ():
            samples[f"PyTorch swap: {way}, s"].append(seconds)
    with servers.pop() as last:
        last.terminate()
    cluster.down()
    return samples

"""`doctor` and `init`, against real hosts."""

import json
import socket
import subprocess
import sys

import pytest
import yaml

from testbed.system import find

ONE = {"gpus": 0, "types": "t"}


def faults(cluster, code=0):
    report = json.loads(cluster.cli("doctor", "--json", code=code))
    return {(c["host"], c["check"]): c["text"] for c in report["checks"] if c["level"] != "ok"}


def test_doctor_names_each_failure_with_its_fix(bed):
    head, good, bare, away = bed.sshd(), bed.sshd(), bed.sshd(), bed.sshd(start=False)
    (bed.folder / "empty").mkdir()
    subprocess.run(
        [sys.executable, "-m", "venv", "--without-pip", bed.folder / "empty"], check=True
    )
    (bed.folder / "old/ray-2.53.0.dist-info").mkdir(parents=True)
    (bed.folder / "old/ray-2.53.0.dist-info/METADATA").write_text("Name: ray\nVersion: 2.53.0\n")
    for port in (31000, 31020, 31040):
        bed.callback(socket.create_server(("", port)).close)
    hosts = {
        "head": head.host(),
        "old": good.host(ONE, env={"PYTHONPATH": str(bed.folder / "old")}),
        "crowded": good.host(ONE, ports="31000-31059"),
        "good": good.host({**ONE, "memory": "900TiB"}),
        "bare": bare.host(ONE, activate=f"PATH={bed.folder}/empty/bin:/usr/bin:/bin"),
        "away": away.host(ONE),
        "openssh": good.host({"count": 1, "types": "u"}, ssh={"client": "openssh"}),
        "blind": good.host(ONE, check_gpus=True, env=bed.gpus(0).env),
    }
    report = json.loads(bed.cluster(hosts).cli("doctor", "--json", code=1))
    found = {(c["host"], c["check"]): c for c in report["checks"]}
    assert {key for key, check in found.items() if check["level"] != "ok"} == {
        ("good", "memory"),
        ("bare", "software"),
        ("away", "ssh"),
        ("blind", "gpus"),
        ("old", "software"),
        ("crowded", "ports"),
    }
    assert found["old", "software"]["text"].startswith("Ray is 2.53.0 but ")
    assert "empty/bin/python -m pip install 'ray[default]==" in found["bare", "software"]["text"]
    assert {found[host, "ssh from head"]["text"] for host in ("good", "openssh")} == {"connected"}
    assert not find(head.folder, "private/*")


def test_init_over_ssh_finds_ray_and_names_the_key_that_the_head_lacks(bed):
    servers = [bed.sshd(), bed.sshd()]
    (servers[1].home / ".bashrc").write_text("")
    (bed.home / ".ssh").mkdir(0o700)
    key = bed.home / ".ssh/id_ed25519"
    key.write_bytes(bed.key.read_bytes())
    cluster = bed.cluster({})
    addresses = [f"{server.user}@127.0.0.1:{server.port}" for server in servers]
    text = cluster.run("ray-slots", "init", *addresses, stderr=subprocess.DEVNULL)
    config = yaml.safe_load(text)
    worker = config["provider"]["hosts"]["127.0.0.1-2"]
    assert worker["ssh"] == {"key": "~/.ssh/id_ed25519"} and "will copy" in text
    assert [each["types"] for each in worker["slots"]] == ["worker", "worker-wide"]
    assert worker["activate"] == f"source {bed.prefix}/bin/activate"
    cluster.path.write_text(text)
    assert json.loads(cluster.cli("doctor", "--json"))["ok"]


def test_doctor_looks_where_the_start_commands_go_and_does_none_of_their_work(bed):
    server = bed.sshd()
    (server.home / ".bashrc").write_text("")
    (server.home / "bin/ray").write_text(f"#!/bin/sh\ntouch {bed.folder}/ray-was-run\n")
    (server.home / "bin/ray").chmod(0o755)
    (server.home / "enter").write_text(f"PATH=~/bin:$PATH ray stop; . {sys.prefix}/bin/activate")
    cluster = bed.cluster({"a": server.host(ONE)})
    assert "ray[default] is missing" in faults(cluster, code=1)["a", "software"]
    for way in ("source ~/enter && touch ~/ran && ", f"env A=1 {sys.prefix}/bin/"):
        cluster.config["head_start_ray_commands"] = [f"{way}ray start --autoscaling-config=x"]
        cluster.save()
        assert faults(cluster) == {}
    assert not (server.home / "ran").exists() and not (bed.folder / "ray-was-run").exists()
    cluster.config["head_start_ray_commands"] = ["./start.sh"]
    cluster.save()
    assert "unless a script" in faults(cluster)["a", "software"]


def test_doctor_knows_a_hosts_own_cuda_visible_devices(bed):
    gpus, server = bed.gpus(2), bed.sshd()
    server.home.joinpath(".profile").write_text("export CUDA_VISIBLE_DEVICES=-1")
    hosts = {"localhost": {"slots": [ONE]}, "none": server.host({"gpus": "all", "types": "t"})}
    cluster = bed.cluster(hosts, check_gpus=True, env=gpus.env)
    cluster.env["CUDA_VISIBLE_DEVICES"] = "1"
    found = faults(cluster, code=1)
    assert "leaves out GPU 0" in found["localhost", "gpus"]
    assert "leaves no GPU" in found["none", "gpus"]


def test_doctor_refuses_a_ray_without_authentication(bed):
    (fake := bed.folder / "site/ray-2.51.1.dist-info").mkdir(parents=True)
    (fake / "METADATA").write_text("Name: ray\nVersion: 2.51.1\n")
    hosts = {"localhost": {"slots": [{"gpus": 0, "types": "t"}]}}
    cluster = bed.cluster(hosts, env={"PYTHONPATH": str(fake.parent)})
    checks = json.loads(cluster.cli("doctor", "--json", code=1))["checks"]
    (text,) = (each["text"] for each in checks if each["level"] == "failure")
    assert "Ray 2.51.1 has no authentication" in text and "ray[default]>=2.52" in text


@pytest.mark.long
def test_doctor_tries_googles_credentials_on_the_head(bed):
    cloud = bed.compute()
    hosts = {"localhost": {}, "one": cloud.host("one", bed.sshd(start=False))}
    cluster = bed.cluster(hosts, **cloud.provider())
    assert list(faults(cluster)) == [("(here)", "google")]  # Its token will expire.
    cloud.faults["get"] = [None, "scope"]  # The launcher asks first.
    assert "`cloud-platform` scope" in faults(cluster, code=1)["one", "google from head"]
    assert cloud.violations == []


def test_doctor_lists_the_speedups_and_tries_none_on_an_unknown_ray(bed):
    def listed(**provider):
        cluster = bed.cluster({"localhost": {"slots": [ONE]}}, **provider)
        checks = json.loads(cluster.cli("doctor", "--json"))["checks"]
        return next(each["text"] for each in checks if each["check"] == "speed-ups")

    on, off = listed(speedups_off="Warm_Nodes").split("; off: ")
    assert "early-tick" in on
    assert off.startswith("warm-nodes (`speedups_off` says so), retyping (it needs warm-nodes)")
    (bed.folder / "new/ray-9.0.0.dist-info").mkdir(parents=True)
    (bed.folder / "new/ray-9.0.0.dist-info/METADATA").write_text("Name: ray\nVersion: 9.0.0\n")
    text = listed(env={"PYTHONPATH": str(bed.folder / "new")})
    assert text.startswith("on: none; off: ") and "early-tick (`ray up` will first try it" in text


def test_status_says_when_much_of_a_fleet_has_failed_at_once(bed):
    gpus = bed.gpus(10)
    for index in range(3):
        gpus.set(index, ecc=1)
    hosts = {"localhost": {"slots": [{"gpus": "0-9", "types": "t"}]}}
    cluster = bed.cluster(hosts, check_gpus=True, env=gpus.env)
    assert "3 of 10 slots turned unhealthy at once" in cluster.cli("status")

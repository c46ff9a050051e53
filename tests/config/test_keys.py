import copy
import getpass
import json
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from ray_slots.cli.main import main
from ray_slots.config.reading import cluster, file, values
from ray_slots.errors import ConfigError
from ray_slots.model.hardware import Tolerance
from testbed.cluster import cluster_file
from testbed.files import bootstrapped, written

ROOT = Path(__file__).parents[2]
GIB = 2**30


@pytest.mark.parametrize(
    "path", [*ROOT.glob("autoscaler_configs/*.yaml"), *ROOT.glob("examples/**/*.yaml")], ids=str
)
def test_shipped_files_pass_rays_bootstrap_twice(path):
    once = bootstrapped(yaml.safe_load(path.read_text()))
    assert bootstrapped(once)["available_node_types"] == once["available_node_types"]
    assert list(once["available_node_types"]) == ["head", *file.load(str(path)).fleet.types]


@pytest.mark.parametrize(
    ("typed", "expected"),
    [(0, "0"), ("0", "0"), ("0,1", "01"), ("0-3", "0123"), ([0, 1], "01"), (" 0, 2 - 3 ", "023")],
)
def test_gpus_as_people_type_them(typed, expected):
    assert values.gpus(typed) == tuple(expected)


def test_other_values_as_people_type_them():
    assert values.gpus(" ALL") is None
    assert [values.size(s) for s in ("16GiB", " 1.5 gb", "2Gi")] == [16 * GIB, 15 * 10**8, 2 * GIB]
    assert values.address("ml@host:2222") == ("ml", "host", 2222)
    assert values.address("[::1]:22") == (None, "::1", 22)
    assert values.env({"A": 1, "B": True, "C": " $x "}) == {"A": "1", "B": "true", "C": " $x "}


def test_a_file_with_anchors_crlf_a_bom_odd_case_and_empty_keys(tmp_path):
    text = yaml.safe_dump({**written(), "provider": None}).replace("provider: null\n", "")
    text += """provider:
  type: external
  module: ray_slots.StaticSlotNodeProvider
  env:
  cache_stopped_nodes:
  Head: B
  hosts:
    a: &host {slots: [{GPUs: 0, types: " Encoder "}, {gpus: 1, types: "encoder, decoder"}]}
    b: {<<: *host, address: "ml@b.example.com:2222"}
"""
    path = tmp_path / "c.yaml"
    path.write_bytes(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode())
    fleet = file.load(str(path)).fleet
    assert (fleet.head, fleet.types, fleet.hosts["b"].login.port) == (
        "b",
        ["encoder", "decoder"],
        2222,
    )
    types = bootstrapped(yaml.safe_load(path.read_text()))["available_node_types"]
    assert types["encoder"]["max_workers"] == 4


STAGE = {"command": "serve", "base_port": 9000}
MISTAKES = [
    (written(cache_stoped_nodes=True), "provider.cache_stoped_nodes: unknown key; did you mean"),
    (written(top={"idle_timeout_minute": 1}), "did you mean `idle_timeout_minutes`"),
    (written({"gpus": "0-1", "types": "t"}, {"gpus": 1, "types": "u"}), "GPU 1 is listed twice"),
    (written({"gpus": "0-999999999", "types": "t"}), "past the highest GPU index"),
    (written({"gpus": "3-1", "types": "t"}), "write 1-3"),
    (written({"gpus": 0}), "slots[0].types: missing"),
    (written({"gpus": 0, "types": "a;b"}), "not safe as a name"),
    (written({"gpus": 0, "types": "GPU"}), "already means something"),
    (written({"gpus": 0, "types": "t", "decoder": None}), "a comma starts a new key"),
    (written({"gpus": 0, "types": "t", "memory": "16G"}), "ambiguous; write 16GiB or 16GB"),
    (written({"gpus": 0, "types": "t", "memory": 16}), "add a unit"),
    (written({"gpus": "0-2", "types": "t", "gpus_per_slot": 2}), "do not divide"),
    (
        written({"gpus": "0-1", "types": "t", "gpus_per_slot": 2}, {"gpus": 2, "types": "t"}),
        "equal GPU counts",
    ),
    (written({"gpus": "all", "types": "t"}, check_gpus=False), "cannot be counted"),
    (written(top={"cluster_name": "a b"}), "cluster_name: 'a b' is not safe"),
    (written(top={"available_node_types": {"u": {}}}), "no slot has the type `u`"),
    (written(top={"available_node_types": {"t": {"min_workers": 2}}}), "t.min_workers: 2 is above"),
    (written(top={"setup_commands": ["sudo ray stop"]}), "setup_commands[0]: `sudo ray stop`"),
    (written(top={"head_start_ray_commands": ["ray start --head"]}), "could not scale"),
    (written(top={"file_mounts": []}), "file_mounts: a list will not do"),
    (written({"gpus": None, "types": "t"}), "gpus: is empty"),
    (written({"gpu": 0, "types": "t"}), "did you mean `gpus`"),
    (written({"gpus": 0, "count": 2, "types": "t"}), "count: is for slots without a GPU"),
    (written({"gpus_per_slot": 2, "types": "t"}), "gpus: missing"),
    (written({"count": 0, "types": "t"}), "count: 0 will not do"),
    (written({"gpus": 0, "types": "t"}, {"count": 1, "types": "t"}), "equal GPU counts"),
    (written(temp_dir="scratch"), "must start with / or ~/"),
    (written(idle_gpu_memory=3), "add a unit"),
    (written(ignore_xids="79, x"), "'x' is not an XID"),
    (written(host={"ssh": {"client": "putty"}}), "write `paramiko` or `openssh`"),
    (written(top={"auth": {"ssh_user": "$NO_SUCH_VARIABLE"}}), "is not set on this machine"),
    (written(head="z"), "there is no host `z`"),
    (written(ports="20000-20010"), "too narrow"),
    (written(reuse_cooldown_s=-1), "provider.reuse_cooldown_s: -1 will not do"),
    (written(env={"CUDA_DEVICE_ORDER": "FASTEST_FIRST"}), "set for each node"),
    (written({"gpus": 0, "types": "t", "env": {"CUDA_VISIBLE_DEVICES": 0}}), "from its slot"),
    (written(host={"address": "-oProxyCommand=x"}), "not an address"),
    (written(host={"address": "h:22", "ssh": {"port": 23}}), "keep one of the two"),
    (written(host={"gce": {"project": "p", "zone": "z", "instance": "i"}}), "must state `cpus`"),
    (written(stages={"u": STAGE}), "provider.stages.u: no slot has the type"),
    (written(stages={"t": {**STAGE, "scale": {"min": 2}}}), "only 1 slots"),
    (
        written(
            {"gpus": 0, "types": "t"},
            {"gpus": 1, "types": "u"},
            stages={"t": {**STAGE, "base_port": 9001}, "u": STAGE},
        ),
        "port 9001 of slot a/1 is also a/0's",
    ),
]


@pytest.mark.parametrize(("config", "message"), MISTAKES, ids=[each[1] for each in MISTAKES])
def test_a_mistake_is_named_once_through_rays_own_bootstrap(config, message):
    with pytest.raises(ConfigError) as raised:
        bootstrapped(config)
    assert [message in each for each in raised.value.mistakes] == [True], raised.value.mistakes


def test_no_value_anywhere_causes_a_traceback():
    whole = written(
        {"gpus": 0, "types": "t", "cpus": 1, "memory": "1GiB", "env": {"A": "b"}},
        {"count": 1, "types": "u", "cpus": 1, "memory": "1GiB"},
        top={
            "min_workers": 0,
            "auth": {"ssh_user": "u"},
            "available_node_types": {"t": {"resources": {"x": 1}}},
        },
        temp_dir="/scratch",
        ignore_processes=["x"],
        idle_gpu_memory="1GiB",
        ignore_xids=[1],
        host={
            "ssh": {"port": 1, "client": "openssh"},
            "gce": {"project": "p", "zone": "z", "instance": "i"},
        },
        stages={"t": {**STAGE, "scale": {"min": 1}}},
        gce={"stop_after_idle_s": 1},
        gcp_credentials={"type": "credentials_token", "credentials": "x"},
    )

    def places(value):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        for key, item in list(items):
            yield value, key
            yield from places(item) if isinstance(item, (dict, list)) else ()

    refused = 0
    for holder, key in places(whole):
        good = holder[key]
        for holder[key] in (None, True, -1, 1.5, "", "x y", [], [[1]], {}, {1: {}}):
            try:
                cluster.complete(copy.deepcopy(whole))
            except ConfigError:
                refused += 1
        holder[key] = good
    assert refused > 250


def test_check_reports_everything_together_and_exits_2(tmp_path):
    config = written({"gpus": "x", "typs": "t"}, top={"setup_commands": None}, hed="a")
    path = tmp_path / "c.yaml"
    path.write_text(yaml.safe_dump(config) + "max_workers: 010\n")
    result = CliRunner().invoke(main, ["check", str(path), "--json"])
    text = "\n".join(json.loads(result.output)["mistakes"])
    assert result.exit_code == 2
    for part in ("given twice", "base 8", "setup_commands: []", "`head`", "`types`", "not a GPU"):
        assert part in text


def test_check_marks_what_only_a_host_can_tell(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text(yaml.safe_dump(written({"gpus": "all", "types": "t", "cpus": 3})))
    result = CliRunner().invoke(main, ["check", str(path)])
    assert result.output.splitlines()[1].split() == ["a/*", "t", "(host)", "3", "(host)"]


def test_a_host_adds_to_what_the_provider_ignores():
    host = {"ignore_processes": "b*, c", "ignore_xids": 79, "idle_gpu_memory": 0}
    config = written(host=host, ignore_processes=["a"], ignore_xids="48", idle_gpu_memory="3GiB")
    tolerance = cluster.complete(config).fleet.hosts["a"].settings.tolerance
    assert tolerance == Tolerance(("a", "b*", "c"), 0, (48, 79))


@pytest.mark.parametrize("user", ["$USER", "${USER}"])
def test_variables_in_a_login_are_filled_in_as_rays_shell_does(monkeypatch, user):
    monkeypatch.setenv("USER", "ml")
    auth = {"ssh_user": user, "ssh_private_key": f"/keys/{user}"}
    config = written(top={"auth": auth}, host={"ssh": {"jump": f"{user}@gate.example.com"}})
    login = cluster.complete(bootstrapped(config)).fleet.hosts["a"].login
    assert (login.user, login.key, login.jump) == ("ml", "/keys/ml", "ml@gate.example.com")
    monkeypatch.delenv("USER")
    assert cluster.complete(config).fleet.hosts["a"].login.user == getpass.getuser()


def test_check_lists_slots_without_a_gpu(tmp_path):
    entries = (
        {"count": 2, "cpus": 8, "types": "prep"},
        {"gpus": "all", "types": "t"},
        {"types": "u"},
    )
    path = tmp_path / "c.yaml"
    path.write_text(yaml.safe_dump(written(*entries)))
    report = json.loads(CliRunner().invoke(main, ["check", str(path), "--json"]).output)
    assert [(slot["name"], slot["gpus"], slot["rank"]) for slot in report["slots"]] == [
        ("a/cpu-0", [], 0),
        ("a/cpu-1", [], 1),
        ("a/*", "all", None),
        ("a/cpu-2", [], None),
    ]
    assert report["node_types"]["prep"]["resources"] == {"prep": 1, "CPU": 8}


def test_ten_thousand_slots_load():
    hosts = {f"h{n}": {"slots": [{"gpus": "0-7", "types": "t"}]} for n in range(1280)}
    config = cluster.complete(cluster_file({"hosts": hosts})).config
    assert config["available_node_types"]["t"]["max_workers"] == 10240


def test_help_has_an_example_and_imports_nothing_heavy():
    for name, command in [*main.commands.items(), *main.commands["instance"].commands.items()]:
        assert "ray-slots " in command.epilog and name in command.epilog
    code = "from ray_slots.cli.main import main; import sys; main(['-h'], standalone_mode=False)"
    code += "; sys.exit(bool({'ray', 'pydantic', 'paramiko'} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True).returncode == 0


@pytest.mark.parametrize(
    ("typed", "expected"),
    [
        ("Preload-Agents, early_tick", ("preload-agents", "early-tick")),
        (True, ("all",)),
        (False, ()),
        ([], ()),
    ],
)
def test_speedups_as_people_type_them(typed, expected):
    assert cluster.complete(written(speedups_off=typed)).fleet.speedups_off == expected


def test_an_unknown_speedup_is_refused_with_the_known_ones():
    with pytest.raises(ConfigError, match=r"provider\.speedups_off: 'spare' is not .* preload"):
        cluster.complete(written(speedups_off="spare"))

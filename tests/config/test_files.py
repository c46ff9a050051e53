"""Files as they are typed and saved: `check` and `ray up` must agree on each."""

import subprocess
import sys

import pytest
from click.testing import CliRunner
from ray.autoscaler import sdk

from ray_slots.cli.main import main
from ray_slots.config.reading import file
from ray_slots.errors import ConfigError
from ray_slots.fleet.fleet import Fleet

FILE = """\
cluster_name: test
max_workers: 4
setup_commands: []
head_setup_commands: []
worker_setup_commands: []
provider:
  type: external
  module: ray_slots.StaticSlotNodeProvider
  hosts:
    a.example.com:
      slots:
        - {gpus: 0-1, types: t}
"""
SECOND_TYPE = "        - {gpus: 2, types: u}\n"
RAY_CRASHES = "Ray crashes"
# What is added to the file, and what is then wrong with it.
ENDINGS = {
    "min_workers: 2": None,
    "min_workers:": None,
    f"{SECOND_TYPE}min_workers: 0": None,
    "min_workers: 1\navailable_node_types: {t: {min_workers: 1}}": None,
    "head_node: {}\nworker_nodes: {}": None,
    "worker_nodes: {}\nmin_workers: 1": None,
    "head_node:\navailable_node_types: {t: {}}": None,
    "auth: {ssh_user: $USER}": None,
    "auth:\nfile_mounts:": None,
    "docker: {}": None,
    "initialization_commands: ['echo $?\tx']": None,
    f"{SECOND_TYPE}min_workers: 1": "min_workers: there are several types (t, u)",
    "min_workers: 3": "min_workers: 3 is above the 2",
    "min_workers: '1'": "without quotes",
    "min_workers: 1\navailable_node_types: {t: {min_workers: 2}}": "keep one of the two",
    "worker_nodes: {InstanceType: m5}": "worker_nodes: describes VMs",
    "max_workers: 5": "`max_workers` is given twice",
    "idle_timeout_minutes: 010": "base 8",
    "head_node:": RAY_CRASHES,
    "head_node: {}\nhead_node_type: h": RAY_CRASHES,
    "docker: {image: '', container_name: ''}": None,
    "docker: {image: i, container_name: c, run_options: }": None,
    "docker: {image: i, container_name: c, run_options: [--name=x]}": "--name cannot be used",
    "docker: []": RAY_CRASHES,
    "docker: {}\nfile_mounts:": RAY_CRASHES,
    "available_node_types:": RAY_CRASHES,
    "metadata: {made: 2026-01-01}": RAY_CRASHES,
    "idle_timeout_minutes:\t5": "write spaces for tabs",
    "idle_timeout_minutes: 5\t# minutes": "write spaces for tabs",
    "auth:\n\tssh_user: ml": "write spaces for tabs",
    "rsync_exclude: [a?.log]": "not valid YAML",
}


class Accepted(Exception):
    """`ray up` has come as far as contacting hosts."""


@pytest.fixture
def ray_up(monkeypatch, tmp_path):
    def configure(*_):
        raise Accepted

    monkeypatch.setattr(Fleet, "configure", configure)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))  # Ray's cache of configs.
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")

    def run(path):
        with pytest.raises(Exception) as raised:
            sdk.create_or_update_cluster(str(path))
        return raised.value

    return run


@pytest.mark.parametrize(("ending", "mistake"), ENDINGS.items())
@pytest.mark.contract
def test_check_and_ray_up_agree(tmp_path, ray_up, ending, mistake):
    path = tmp_path / "c.yaml"
    path.write_text(FILE)
    assert isinstance(ray_up(path), Accepted)  # Which leaves this file in Ray's cache.
    path.write_text(f"{FILE}{ending}\n")
    checked, outcome = CliRunner().invoke(main, ["check", str(path)]), ray_up(path)
    assert (checked.exit_code, isinstance(outcome, Accepted)) == (2 * bool(mistake), not mistake)
    assert (mistake or "is valid") in checked.output
    if mistake and mistake not in (RAY_CRASHES, "write spaces for tabs", "not valid YAML"):
        assert outcome.message in checked.output


def test_a_top_level_min_workers_goes_to_the_only_type(tmp_path):
    (path := tmp_path / "c.yaml").write_text(f"{FILE}min_workers: 2\n")
    assert file.load(str(path)).config["available_node_types"]["t"]["min_workers"] == 2


def _tenfold(levels):
    lines = (f"k{n}: &k{n} [{', '.join([f'*k{n - 1}'] * 10)}]" for n in range(1, levels))
    return "k0: &k0 x\n" + "\n".join(lines)


TOO_MUCH = {
    "anchors": (lambda: _tenfold(12), "500,000 values"),
    "aliased text": (lambda: f"a: &a {'x' * 10**6}\nb: [{'*a, ' * 5000}]", "16 MiB of text"),
    "large file": (lambda: "a:\n" + "- x\n" * 7_500_000, "over the limit of 8 MiB"),
    "long list": (lambda: "a:\n" + "- x\n" * 600_000, "500,000 values"),
    "nesting": (lambda: "a: " + "[" * 900, "100 levels"),
    "nested anchors": (
        lambda: "k0: &k0 x\n" + "".join(f"k{n + 1}: &k{n + 1} [*k{n}]\n" for n in range(900)),
        "100 levels",
    ),
    "circle": (lambda: "a: &a [*a]", "500,000 values"),
    "long number": (lambda: "a: 1" + ":1" * 10**5, "number is too long"),
}


@pytest.mark.parametrize("kind", TOO_MUCH)
def test_a_file_beyond_the_limits_is_refused_in_little_memory(tmp_path, kind):
    make, message = TOO_MUCH[kind]
    (path := tmp_path / "c.yaml").write_text(make())
    code = "import resource; resource.setrlimit(resource.RLIMIT_AS, (2**29, 2**29))\n"
    code += "from ray_slots.cli.main import main; main()"
    result = subprocess.run([sys.executable, "-c", code, "check", path], capture_output=True)
    assert (result.returncode, message.encode() in result.stderr) == (2, True), result.stderr


def test_an_unconverted_file_names_the_import(tmp_path):
    (path := tmp_path / "old.yaml").write_text("provider: {type: local, head_ip: 192.0.2.1}")
    with pytest.raises(ConfigError) as raised:
        file.load(str(path))
    assert [f"ray-slots import-local {path}" in each for each in raised.value.mistakes] == [True]

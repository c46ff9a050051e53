"""A cluster that an earlier release started.

`0.1.0.tar.xz` is that release: `git archive eff5020 provider | xz`.
"""

import json
import shutil
import subprocess
from pathlib import Path

import pytest

from ray_slots.config.commands import shell
from ray_slots.config.reading import cluster as cluster_config
from ray_slots.launcher.live_change import unknown_to_first_release
from testbed.cluster import LEAN_HEAD
from testbed.files import written
from testbed.system import alive, program, until

pytestmark = pytest.mark.cluster


@pytest.fixture
def released(bed):
    """What to put on PYTHONPATH."""
    archive = Path(__file__).with_name("0.1.0.tar.xz")
    shutil.unpack_archive(archive, bed.folder)
    return str(bed.folder / "provider")


@pytest.mark.parametrize(
    ("config", "count"),
    [
        (written(top={"worker_start_ray_commands": ["ray stop; ray start"]}), 0),
        (written(top={"worker_start_ray_commands": ["uv run ray stop", "ray start"]}), 1),
        (written({"count": 2, "types": "t"}, temp_dir="/scratch", ignore_xids=[48]), 3),
    ],
)
def test_what_the_first_releases_autoscaler_would_get_wrong_is_named(config, count):
    loaded = cluster_config.complete(config)
    assert len(list(unknown_to_first_release(loaded.fleet, {}, loaded.config))) == count


def test_a_wrapped_command_does_not_run_in_a_shell_that_cannot_scope_it(tmp_path):
    (stub := tmp_path / "ray").write_text("#!/bin/sh\necho ran")
    stub.chmod(0o755)
    command = ["bash", "-c", shell.scoped(f"env {stub} stop")]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == "" and "older ray-slots" in result.stderr


@pytest.mark.contract("launcher-arguments")
def test_its_nodes_and_records_are_taken_over(bed, released):
    hosts = {"a": bed.sshd().host(), "b": bed.sshd().host({"gpus": "0-2", "types": "t"})}
    cluster = bed.cluster(hosts, {"head_start_ray_commands": LEAN_HEAD}, warm_slots_per_host=1)
    cluster.env["PYTHONPATH"] = released
    cluster.up()
    cluster.cli("cordon", "b/2", "--reason", "an old reason")
    kept, drained = cluster.drive("result([keep_busy('t', name) for name in 'ab'])")
    until(lambda: len(cluster.in_state("running")) == 2)
    before, history = cluster.status(), json.loads(cluster.cli("events", "--json"))
    assert cluster.pids("ray_slots.host.guard") and not cluster.pids("ray_slots.host.node.guard")

    del cluster.env["PYTHONPATH"]
    assert before.items() <= cluster.status().items()
    assert json.loads(cluster.cli("events", "--json")) == history
    cluster.up("--no-restart")
    assert cluster.status()["head"] == before["head"]
    cluster.cli("drain", drained["RAY_SLOTS_SLOT"], "--deadline", 0)
    until(lambda: not alive(drained["pid"]))
    assert alive(kept["pid"])

    cluster.up()
    cluster.cause_of_end(kept["RAY_SLOTS_NODE_ID"])  # The new head ends it, or its raylet does.
    assert cluster.drive("result(keep_busy('t', 'c'))")["RAY_SLOTS_SLOT"] == kept["RAY_SLOTS_SLOT"]
    until(lambda: not cluster.pids("ray_slots.host.guard"), what=cluster.processes)
    assert "an old reason" in cluster.slots()["b/2"]["reason"]
    cluster.down()
    cluster.await_no_processes()


def test_it_can_be_ended_from_its_own_head(bed, released):
    hosts = {"localhost": {"slots": [{"gpus": 0, "types": "t"}]}}
    cluster = bed.cluster(hosts, {"head_start_ray_commands": LEAN_HEAD}, warm_slots_per_host=0)
    cluster.env["PYTHONPATH"] = released
    cluster.up()
    del cluster.env["PYTHONPATH"]
    program("tmux")
    cluster.ray("exec", "true", "--stop", "--tmux")
    until(lambda: not cluster.processes(), what=cluster.processes)

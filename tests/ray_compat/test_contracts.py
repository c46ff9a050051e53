"""Contracts that need no cluster. The others are marked on the tests of what they make possible."""

import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest

from ray_slots.ray_compat import adaptations, ray_node, variables
from ray_slots.ray_compat.package import package_folder
from testbed.system import environment, find

TESTS = Path(__file__).parents[1]


def test_every_adaptation_applies_and_has_a_contract_test():
    sources = "".join(path.read_text() for path in find(TESTS, "test_*.py"))
    marked = re.findall(
        r'"([\w-]+)"', "".join(re.findall(r"@pytest.mark.contract\((.*)\)", sources))
    )
    assert set(marked) == {each.name for each in adaptations.ALL}
    assert adaptations.obstacles() == {}


@pytest.mark.long
def test_what_the_oldest_ray_does_without():
    code = "from ray_slots.ray_compat import adaptations; print(*adaptations.obstacles())"
    python = environment("conda/3.10") / "bin/python"
    assert subprocess.check_output([python, "-c", code], text=True).split() == [
        "gcs-storage",
        "agent-port",
        "preload-ray",
        "preload-agents",
        "lazy-arrow",
    ]


def test_one_whose_marks_have_gone_does_not_apply():
    changed = replace(adaptations.START_HOOK, marks={"_private/services.py": ["no such text"]})
    assert changed.obstacle() == "ray/_private/services.py has no `no such text`"
    assert not replace(changed, marks={"gone.py": ["x"]}).applies()


def test_without_the_start_hook_ray_start_says_which_ray_to_install(monkeypatch):
    monkeypatch.setitem(adaptations.START_HOOK.marks, "gone.py", ["x"])
    with pytest.raises(SystemExit, match=r"ray/gone\.py has no .* install Ray 2\.61"):
        ray_node.intercept_process_starts(print)


def test_only_a_newer_ray_than_those_tested_needs_a_trial():
    assert [*map(adaptations.needs_trial, ["2.61.3", "2.62.0", "3.0.0.dev0"])] == [
        False,
        True,
        True,
    ]


@pytest.mark.contract("quick-ticks")
def test_ray_reads_the_heads_variables():
    code = """
import ray
from ray.autoscaler._private import constants
from ray.autoscaler.v2.instance_manager.config import InstanceReconcileConfig
print(constants.AUTOSCALER_UPDATE_INTERVAL_S)
print(InstanceReconcileConfig().terminated_instance_gc_retention_s)
"""
    env = variables.head_defaults(["quick-ticks"], token_auth=False)
    output = subprocess.check_output([sys.executable, "-c", code], env=env, text=True)
    assert output.split() == ["1", "300"]
    gcs = Path(package_folder(), "core/src/ray/gcs/gcs_server").read_bytes()
    settings = [name for name in env if re.match("RAY_[a-z]", name)]
    assert len(settings) == 2 and all(name.encode() in gcs for name in settings)


@pytest.mark.contract
def test_the_stub_keeps_ray_from_asking_the_clouds(tmp_path, monkeypatch):
    from ray._common.usage import usage_lib

    asked, path = [], tmp_path / "ray_bootstrap_config.yaml"
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: asked.append(1))
    usage_lib.get_cluster_config_to_report(str(path))
    assert asked == [1]
    ray_node.keep_off_cloud_metadata()
    usage_lib.get_cluster_config_to_report(str(path))
    assert asked == [1]

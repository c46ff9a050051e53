"""A real Ray under a version number that ray-slots does not know."""

import json

import pytest

from ray_slots.system.programs import Program
from testbed.cluster import LEAN_HEAD
from testbed.system import environment

pytestmark = pytest.mark.cluster
IS_FORK = 'lambda: "adopter" in open(f"/proc/{os.getppid()}/cmdline").read()'


def renamed(bed):
    """The variables under which Ray has another version."""
    (info := bed.folder / "new/ray-9.0.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Name: ray\nVersion: 9.0.0\n")
    return {"PYTHONPATH": str(info.parent)}


def test_a_ray_that_is_as_it_was_passes_the_trial_of_every_speedup(bed):
    cluster = bed.cluster({})
    cluster.env.update(renamed(bed))
    assert cluster.run("python", *Program.SPEEDUP_TRIAL.arguments, "off: ") == "off: {}\n"


def test_on_a_ray_that_fixes_its_job_at_import_just_the_speedups_that_pass_are_on(bed):
    bed.use(environment("conda/3.10"))
    hosts = {"localhost": {"slots": [{"gpus": 0, "types": "t"}]}}
    cluster = bed.cluster(hosts, {"head_start_ray_commands": LEAN_HEAD}, env=renamed(bed))
    assert "Trying the speed-ups" in cluster.up()
    checks = json.loads(cluster.cli("doctor", "--json"))["checks"]
    on, off = next(c["text"] for c in checks if c["check"] == "speed-ups").split("; off: ")
    assert "warm-nodes" in on and off.startswith("preload-ray (in a trial on this Ray"), off
    cluster.await_slot("localhost/0", warm=True)
    assert not cluster.drive(f"result(ray.get(ray.remote({IS_FORK}).options(**on('t')).remote()))")
    assert not cluster.processes(RAY_SLOTS_CLUSTER="trial-")

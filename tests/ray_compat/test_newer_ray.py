"""A real Ray under a version number that ray-slots does not know."""

import json

import pytest

from testbed.cluster import LEAN_HEAD
from testbed.system import environment

pytestmark = pytest.mark.cluster
IS_FORK = 'lambda: "adopter" in open(f"/proc/{os.getppid()}/cmdline").read()'


@pytest.mark.parametrize("is_fit", [True, False], ids=["as it was", "it fixes its job at import"])
def test_the_speedups_that_pass_their_trial_are_on(bed, is_fit):
    if not is_fit:
        bed.use(environment("conda/3.10"))
    (renamed := bed.folder / "new/ray-9.0.0.dist-info").mkdir(parents=True)
    (renamed / "METADATA").write_text("Name: ray\nVersion: 9.0.0\n")
    hosts = {"localhost": {"slots": [{"gpus": 0, "types": "t"}]}}
    env = {"PYTHONPATH": str(renamed.parent)}
    cluster = bed.cluster(hosts, {"head_start_ray_commands": LEAN_HEAD}, env=env)
    assert "Trying the speed-ups" in cluster.up()
    checks = json.loads(cluster.cli("doctor", "--json"))["checks"]
    on, off = next(c["text"] for c in checks if c["check"] == "speed-ups").split("; off: ")
    assert "warm-nodes" in on
    assert off == "none" if is_fit else off.startswith("preload-ray (in a trial on this Ray"), off
    cluster.await_slot("localhost/0", warm=True)
    script = f"result(ray.get(ray.remote({IS_FORK}).options(**on('t')).remote()))"
    assert cluster.drive(script) == is_fit
    assert not cluster.processes(RAY_SLOTS_CLUSTER="trial-")

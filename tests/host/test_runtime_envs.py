"""`pip` and `uv` environments on short-lived nodes."""

import zipfile

import pytest

from testbed.cluster import LEAN_HEAD
from testbed.pythons import borrowed
from testbed.system import find

pytestmark = pytest.mark.cluster
USE = """
    def built():
        import tiny
        return [tiny.__file__, os.stat(tiny.__file__).st_ctime_ns, os.environ["RAY_SLOTS_NODE_ID"]]
    actor = Holder.options(runtime_env=WANTED, num_gpus=1)
    actors = [actor.remote() for _ in range(2)]
    result(ray.get([one.run.remote(built) for one in actors]))
"""


def tiny_wheel(folder):
    with zipfile.ZipFile(path := folder / "tiny-1-py3-none-any.whl", "w") as wheel:
        wheel.writestr("tiny.py", "")
        wheel.writestr("tiny-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: tiny\nVersion: 1")
        wheel.writestr("tiny-1.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any")
        wheel.writestr("tiny-1.dist-info/RECORD", "")
    return str(path)


@pytest.mark.contract("shared-environments")
@pytest.mark.parametrize("tool", ["pip", "uv"])
def test_nodes_that_start_together_and_later_ones_use_one_build(bed, tool):
    env = {"PIP_NO_INDEX": "1", "UV_OFFLINE": "1"}
    bed.use(borrowed(bed.prefix, bed.folder / "python").parent)  # Ray copies it, so keep it small.
    top = {"head_start_ray_commands": LEAN_HEAD, "idle_timeout_minutes": 0.02}
    hosts = {"localhost": {"slots": [{"gpus": "0-1", "types": "t"}]}}
    cluster = bed.cluster(hosts, top, env=env)
    cluster.up()
    seen = []
    for _ in range(2):
        seen += cluster.drive(USE.replace("WANTED", repr({tool: [tiny_wheel(bed.folder)]})))
        cluster.await_workers()
    assert len({node for _, _, node in seen}) == 4
    assert len({(path, changed) for path, changed, _ in seen}) == 1
    cluster.down()
    assert not find(bed.folder, "tiny.py")

"""Two hosts with one home, as over NFS."""

import pytest

from testbed.cluster import LEAN_HEAD

pytestmark = pytest.mark.cluster
INSTALL = "mkdir ~/installing && cat ~/app/link >> ~/ran && sleep 5 && rmdir ~/installing"


def test_their_setup_commands_take_turns_and_their_files_arrive_whole(bed):
    (app := bed.folder / "app").mkdir()
    (app / "model").write_text("v1 ")
    (app / "link").symlink_to("model")
    first = bed.sshd()
    second = bed.sshd(f"SetEnv HOME={first.home}")
    hosts = {"localhost": {}}
    for name, server in (("a", first), ("b", second)):
        hosts[name] = server.host({"gpus": 0, "types": name})
    top = {
        "head_start_ray_commands": LEAN_HEAD,
        "file_mounts": {"~/app": str(app)},
        "worker_setup_commands": [INSTALL],
    }
    cluster = bed.cluster(hosts, top, warm_slots_per_host=0)
    cluster.up()
    seen = cluster.drive("result(ray.get([where.options(**on(kind)).remote() for kind in 'ab']))")
    assert [place["HOME"] for place in seen] == [str(first.home)] * 2
    assert (first.home / "ran").read_text() == "v1 v1 "
    assert "exited with" not in cluster.cli("events")

"""Spaces, quotes and accents in every path that a user chooses, and hosts with an 8-bit locale."""

import shlex
import subprocess

import pytest

from testbed import door
from testbed.cluster import LEAN_HEAD, Cluster
from testbed.pythons import borrowed
from testbed.system import free_port, program

pytestmark = pytest.mark.cluster
ODD = 'it\'s "é" $x'
TASK = """
    def look():
        import weights
        return [weights.LOADED_BY != os.getpid(), os.environ["GREETING"]]
    task = ray.remote(look).options(**on("t"), runtime_env={"env_vars": {"GIVEN": "1"}})
    result(ray.get(task.remote()))
"""


def latin_1(folder):
    (locales := folder / "locales").mkdir()
    make = [program("localedef"), "-i", "de_DE", "-f", "ISO-8859-1", locales / "de_DE"]
    subprocess.run(make, check=True)
    return [f"LOCPATH={locales}", "LC_ALL=de_DE"]


@pytest.mark.parametrize("locale", ["UTF-8", "Latin-1"])
def test_tasks_preloads_and_stages_work(bed, locale):
    binaries = borrowed(bed.prefix, bed.folder / "my pythön")
    (app := bed.folder / f"app {ODD}").mkdir()
    (app / "weights.py").write_text("import os\nLOADED_BY = os.getpid()")
    (app / "page").write_text("served")
    variables = latin_1(bed.folder) if locale == "Latin-1" else ["LC_ALL=C.UTF-8"]
    server = bed.sshd(f"ForceCommand env {' '.join(variables)} bash -s")
    target, port = f"{server.home}/mounted {ODD}", free_port()
    host = server.host(
        {"gpus": 0, "types": "t"},
        {"gpus": 1, "types": "web"},
        state_dir=str(server.folder / f"state {ODD}"),
        temp_dir=str(server.folder / f"temp {ODD}"),
        activate=f"export PATH={shlex.quote(str(binaries))}:$PATH PYTHONPATH={shlex.quote(target)}",
    )
    top = {
        "head_start_ray_commands": LEAN_HEAD,
        "file_mounts": {target: str(app)},
        "auth": {"ssh_private_key": str(bed.key.rename(bed.folder / f"key {ODD.strip('$x')}."))},
    }
    command = "exec python -m http.server --bind 127.0.0.1 $RAY_SLOTS_PORT"
    cluster = Cluster(
        bed.folder,
        {"far": host},
        top,
        binaries=bed.prefix / "bin",
        stages={"web": {"command": command, "route": "/web", "workdir": target}},
        http={"listen": port},
        preload={"t": "weights"},
        env={"GREETING": "grüß"},
    )
    cluster.up()
    cluster.await_warm("far/0")
    assert door.Client(port).text("/web/page") == (200, "served"), cluster.story()
    assert cluster.drive(TASK) == [True, "grüß"], cluster.story()
    assert "Traceback" not in cluster.cli("logs", "far") + cluster.cli("logs", "head")
    cluster.down()
    cluster.await_no_processes()

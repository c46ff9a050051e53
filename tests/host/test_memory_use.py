"""What a node's processes count for, as forks of a real preload and as fresh Pythons."""

import contextlib
import subprocess

import pytest

from ray_slots.host.node import memory_use
from ray_slots.system import envvars, procs
from testbed.preloads import Preloads

MIB = 2**20
PRELUDE = """
import mmap, subprocess, tempfile, time, weights
SIZE = 100 * 2**20
def fork(count):
    for _ in range(count):
        if not os.fork():
            sys.stdin.read()
            os._exit(0)
"""
LOADER = "import os, sys; kept = b'x' * 100 * 2**20; os.fork(); print(flush=True); sys.stdin.read()"
# Each makes 100 MiB.
WAYS = {
    "alone": "kept = b'x' * SIZE",
    "as a DataLoader's parent": "kept = b'x' * SIZE; fork(4)",
    "in another program that forks": (
        f"child = subprocess.Popen([sys.executable, '-c', {LOADER!r}], stdout=subprocess.PIPE)\n"
        "child.stdout.readline()"
    ),
    "in a file in /dev/shm": (
        "file = tempfile.TemporaryFile(dir='/dev/shm'); file.write(b'x' * SIZE); fork(2)"
    ),
    "in a file that is mapped too": (
        "file = tempfile.TemporaryFile(dir='/dev/shm'); file.truncate(SIZE)\n"
        "kept = mmap.mmap(file.fileno(), SIZE); kept.write(b'x' * SIZE); fork(2)"
    ),
    "in a shared mapping": "kept = mmap.mmap(-1, SIZE); kept.write(b'x' * SIZE); fork(2)",
}


@pytest.fixture(scope="module")
def rig(shared_bed):
    with contextlib.closing(Preloads(shared_bed.folder, shared_bed.prefix / "bin/python")) as rig:
        rig.write("weights.py", "import os\nDATA = b'w' * int(os.environ.get('MIB', 0)) * 2**20")
        rig.env["MIB"] = "200"
        rig.keep("weights")
        rig.reach("ready")
        yield rig


@pytest.mark.parametrize("is_forked", [True, False])
@pytest.mark.parametrize("way", WAYS)
def test_what_a_node_has_made_counts_once_and_its_preload_not_at_all(rig, way, is_forked):
    script = f"{PRELUDE}{WAYS[way]}\nresult(os.getpid())\nsys.stdin.read()"
    env = {} if is_forked else {"MIB": "0"}
    with rig.start(script, forked=is_forked, env=env, stdin=subprocess.PIPE) as program:
        pid = int(program.stdout.readline())
        assert (pid != program.pid) == is_forked
        use = memory_use.measure(procs.Tree().marked(envvars.SCOPE, rig.scope, rig.scope))
        program.communicate()
    assert 100 * MIB < use.total < 140 * MIB
    *_, second, largest = sorted([0, *use.by_process.values()])
    assert largest > 100 * MIB > 4 * second

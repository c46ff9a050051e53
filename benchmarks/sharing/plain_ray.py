"""Ordinary Ray programs, on the file that `init` writes and on one plain `ray start`."""

import collections
import contextlib
import sys
import tempfile
import time
from pathlib import Path

from testbed import differential
from testbed.cluster import next_result
from testbed.gpus import Gpus
from testbed.system import until

_PROGRAMS = Path(__file__).with_name("ray_programs.py")
_NAMES = ("tune", "train", "data", "stages")
_COLLEAGUE = """
    began = time.time()
    result(ray.get(ray.remote(num_gpus=1)(lambda: time.time()).remote()) - began)
"""


def _seconds(python, name):
    with python(_PROGRAMS, name) as driver:
        seconds = next_result(driver.communicate(timeout=900)[0].splitlines())
    print(f"{name}: {seconds:.1f} s", file=sys.stderr)
    return seconds


def _await_warm(cluster):
    until(lambda: all(slot["warm"] for slot in cluster.slots().values()), what=cluster.story)


@contextlib.contextmanager
def _cluster(folder, gpus, name):
    cluster = differential.from_init(folder / name, gpus, top={"cluster_name": name})
    try:
        cluster.up()
        _await_warm(cluster)
        yield cluster
    finally:
        cluster.destroy()


def programs(count):
    """Each of ours starts with no node."""
    samples = collections.defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="plain-") as name:
        folder = Path(name)
        with contextlib.closing(differential.PlainRay(folder / "p")) as plain:
            for program in _NAMES * count:
                samples[f"{program}: plain Ray, s"].append(_seconds(plain.python, program))
        with _cluster(folder, Gpus(folder / "gpus", 4), "slots") as cluster:
            for program in _NAMES * count:
                python = differential.python_of(cluster)
                samples[f"{program}: ray-slots, s"].append(_seconds(python, program))
                differential.empty(cluster)
                _await_warm(cluster)
    return samples


def beside_a_sweep(count):
    """The colleague's one task comes while every GPU has a trial of 15 s."""
    waits = []
    with tempfile.TemporaryDirectory(prefix="sweep-") as name, contextlib.ExitStack() as stack:
        gpus = Gpus(Path(name, "gpus"), 4)
        own, other = (stack.enter_context(_cluster(Path(name), gpus, each)) for each in "ab")
        for _ in range(count):
            with differential.python_of(own)(_PROGRAMS, "long_sweep") as sweep:
                until(lambda: len(own.in_state("running")) >= 4, what=own.story)
                time.sleep(20)
                waits.append(other.drive(_COLLEAGUE))
                sweep.kill()
            other.cli("drain", "localhost", "--deadline", 0)  # `empty` would wait for its node.
            for cluster in (own, other):
                differential.empty(cluster)
    return {"colleague: beside a Tune sweep, s": waits}

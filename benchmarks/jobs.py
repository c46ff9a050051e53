"""`ray-slots run`, beside `ray job submit` on plain Ray and Slurm's `srun`."""

import collections
import contextlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.sharing.slurm import Slurm
from ray_slots.cli import desk
from ray_slots.model.jobs import JobCommand
from ray_slots.protocol.jobs import SubmitJob
from testbed import differential
from testbed.cluster import BIN
from testbed.gpus import Gpus
from testbed.sshd import make_home, ray_variables
from testbed.system import until

_RUN = "ray-slots", "run"
_PLAIN_DASHBOARD = 8266
_GPUS, _IN_A_ROW, _LONG_QUEUE = 4, 9, 1000


def _note_times(path, seconds=0):
    return f"a=$(date +%s.%N); sleep {seconds}; echo $a $(date +%s.%N) >> {path}"


def _spans(path, count):
    until(lambda: path.exists() and path.read_text().count("\n") >= count, 90)
    return [tuple(map(float, line.split())) for line in path.read_text().splitlines()]


class _Tool:
    def __init__(self, name, env, folder, samples):
        self._name, self._env, self._folder, self._samples = name, env, folder, samples

    def call(self, *command):
        done = subprocess.run(command, env=self._env, cwd=self._folder, capture_output=True)
        assert done.returncode == 0, done
        return done.stdout

    def _path(self):
        return self._folder / os.urandom(4).hex()

    def _script(self, text):
        """Each tool quotes a command in its own way, and all can run a file."""
        path = self._path().with_suffix(".sh")
        path.write_text(f"#!/bin/sh\n{text}\n")
        path.chmod(0o700)
        return path

    def first_line(self, prefix, what):
        path, began = self._path(), time.time()
        self.call(*prefix, self._script(_note_times(path)))
        self._samples[f"{self._name}: {what}, s"].append(_spans(path, 1)[0][0] - began)

    def in_a_row(self, prefix):
        """Each job takes all the GPUs. The first lasts until the others have been submitted."""
        path, go = self._path(), self._path()
        self.call(*prefix, self._script(f"until [ -e {go} ]; do sleep 0.1; done"))
        time.sleep(5)
        for _ in range(_IN_A_ROW):
            self.call(*prefix, self._script(_note_times(path, 0.3)))
        time.sleep(2)
        go.touch()
        pairs = itertools.pairwise(_spans(path, _IN_A_ROW))
        gaps = [start - end for (_, end), (start, _) in pairs]
        self._samples[f"{self._name}: from a job's end to the next one's start, s"] += gaps


@contextlib.contextmanager
def _own_cluster(folder, samples):
    subprocess.run(["mount", "-t", "tmpfs", "state", "/var/tmp"], check=True)  # The default's.
    home = make_home(folder / "home")
    env = {"HOME": str(home), "PATH": f"{BIN}:/usr/bin:/bin", **ray_variables()}
    env.update(Gpus(folder / "gpus", _GPUS).env)
    tool = _Tool("ray-slots", env, folder, samples)
    tool.first_line([*_RUN, "--"], "the first run on a machine")
    (own,) = (home / ".ray-slots").glob("*.yaml")
    try:
        time.sleep(15)
        yield tool, own, env
    finally:
        tool.call("ray", "down", "-y", own)


def _ours(folder, count, samples):
    with _own_cluster(folder, samples) as (tool, own, _):
        for number in range(count):
            tool.first_line([*_RUN, "--"], "first line")
            (new := folder / f"{number}.yaml").write_text(f"{own.read_text()}# {number}")
            tool.first_line([*_RUN, new, "--"], "first line, over a link")
        for _ in range(min(count, 3)):
            tool.call("ray-slots", "drain", "localhost", "--deadline", "0", "--wait")
            tool.call("ray-slots", "uncordon", "localhost")
            time.sleep(8)
            tool.first_line([*_RUN, "--"], "first line, with no node up")
        tool.in_a_row([*_RUN, "--detach", "--gpus", str(_GPUS), "--"])


def long_queue(_):
    samples = collections.defaultdict(list)
    with (
        tempfile.TemporaryDirectory(prefix="jobs-") as name,
        _own_cluster(Path(name), collections.defaultdict(list)) as (tool, own, env),
    ):
        Path(name, "named.yaml").write_text(f"{own.read_text()}# Not seen before.")
        _long_queue(tool, own, env, samples)
    return samples


def _long_queue(tool, own, env, samples):
    """They are submitted as `run` submits them, without a Python's start for each."""
    go = own.parent / "go"
    wait = f"until [ -e {go} ]; do sleep 0.1; done"
    tool.call("ray-slots", "run", "--detach", "--gpus", str(_GPUS), "--", "sh", "-c", wait)
    time.sleep(2)
    os.environ["HOME"], before = env["HOME"], len(list(Path("/proc").glob("[0-9]*")))
    ask, command = desk.shortcut(str(own)), JobCommand(("true",), "/", env)
    began = time.monotonic()
    for number in range(_LONG_QUEUE):
        ask(SubmitJob(f"token-{number}", command, resources={"GPU": 1}))
    samples["1,000 jobs: to submit them, s"].append(time.monotonic() - began)
    samples["1,000 jobs: more processes"].append(len(list(Path("/proc").glob("[0-9]*"))) - before)
    for name, file in 3 * [("`queue`", []), ("`queue` over a link", ["named.yaml"])]:
        began = time.monotonic()
        assert tool.call("ray-slots", "queue", *file).count(b"\n") == _LONG_QUEUE + 2
        samples[f"1,000 jobs: {name}, s"].append(time.monotonic() - began)
    go.touch()
    began = time.monotonic()
    until(lambda: tool.call("ray-slots", "queue").count(b"\n") == 1, 900)
    samples["1,000 jobs: to run them, s"].append(time.monotonic() - began)
    jobs = json.loads(tool.call("ray-slots", "queue", "--all", "--json"))["jobs"][-_LONG_QUEUE:]
    failed = [job for job in jobs if job["state"] != "succeeded"]
    assert not failed, (len(failed), failed[:3], samples)
    by_start = sorted(range(_LONG_QUEUE), key=lambda place: jobs[place]["started_at"])
    furthest = max(abs(place - begun) for begun, place in enumerate(by_start))
    samples["1,000 jobs: furthest that one began from its place"].append(furthest)


def _plain_ray(folder, count, samples):
    port = _PLAIN_DASHBOARD
    flags = "--include-dashboard=true", f"--dashboard-port={port}"
    with contextlib.closing(differential.PlainRay(folder / "plain", *flags)) as ray:
        tool = _Tool("ray job submit", ray.env, folder, samples)
        submit = [BIN / "ray", "job", "submit", f"--address=http://127.0.0.1:{port}", "--no-wait"]
        tool.call(*submit, "--", "true")
        for _ in range(count):
            time.sleep(2)
            tool.first_line([*submit, "--entrypoint-num-gpus=1", "--"], "first line")
        tool.in_a_row([*submit, f"--entrypoint-num-gpus={_GPUS}", "--"])


def _slurm(folder, count, samples):
    with Slurm(_GPUS) as slurm:
        tool = _Tool("Slurm", slurm.env, folder, samples)
        for _ in range(count):
            tool.first_line(["srun", "--gres=gpu:1"], "first line")
        tool.in_a_row(["sbatch", f"--gres=gpu:{_GPUS}", "--output=/dev/null"])


def measure(count):
    samples = collections.defaultdict(list)
    with tempfile.TemporaryDirectory(prefix="jobs-") as name:
        for peer in (_ours, _plain_ray, _slurm):
            peer(Path(name), count, samples)
            print(
                {key: round(statistics.median(each), 2) for key, each in samples.items()},
                file=sys.stderr,
            )
    return samples

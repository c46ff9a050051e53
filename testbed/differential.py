"""`make differential`: seeded programs on one plain Ray, and on the file that `init` writes."""

import argparse
import contextlib
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import yaml

from testbed.cluster import LEAN_HEAD, Cluster
from testbed.gpus import Gpus
from testbed.system import PATIENCE_S, Unavailable, kill, private_network

_PROGRAM = Path(__file__).with_name("random_program.py")
_PLAIN_PORT = 6479


class Run(NamedTuple):
    steps: list
    trouble: str  # Empty if it has finished.


def from_init(folder, gpus, **more):
    """A cluster with just what `init` writes, but for where things go."""
    cluster = Cluster(folder, {}, **more)
    cluster.env.update(gpus.env)
    written = yaml.safe_load(cluster.run("ray-slots", "init", stderr=subprocess.DEVNULL))
    written["provider"].update(state_dir=cluster.config["provider"]["state_dir"], env=gpus.env)
    cluster.config = {**written, "cluster_name": cluster.config["cluster_name"]}
    cluster.save()
    return cluster


class PlainRay:
    """One `ray start` for the whole machine."""

    def __init__(self, folder, *flags, **more):
        self._shell = Cluster(folder, {}, **more)
        # Without this file, a head asks the clouds' metadata addresses where it is.
        (self._shell.home / "ray_bootstrap_config.yaml").write_text("provider: {type: external}")
        self._shell.env.update(RAY_AUTH_MODE="disabled", CUDA_VISIBLE_DEVICES="0,1,2,3")
        fixed = ["--head", "--num-gpus=4", "--include-dashboard=false", f"--port={_PLAIN_PORT}"]
        with tempfile.TemporaryFile() as log:  # Its daemons would keep a pipe open.
            command = [self._shell.binaries / "ray", "start", *fixed, *flags]
            subprocess.run(command, env=self._shell.env, stdout=log, stderr=log, check=True)

    @property
    def env(self):
        return self._shell.env

    def python(self, *arguments):
        return self._shell.start("python", *arguments)

    def close(self):
        kill(self._shell.processes())


def python_of(cluster):
    """As `PlainRay.python`: a driver from the user's own shell."""
    env = {**cluster.env, "RAY_AUTH_MODE": "token"}
    env["RAY_ADDRESS"] = cluster.status()["head"]["address"]
    return lambda *arguments: cluster.start("python", *arguments, env=env)


def run(python, seed, patience_s=PATIENCE_S):
    with python(_PROGRAM, seed) as driver:
        try:
            output = driver.communicate(timeout=patience_s)[0]
            trouble = output[-1500:] if driver.returncode else ""
        except subprocess.TimeoutExpired:
            driver.kill()
            output, trouble = driver.communicate()[0], f"it has not ended in {patience_s} s"
    lines = (line for line in output.splitlines() if line.startswith("STEP "))
    return Run([json.loads(line.removeprefix("STEP ")) for line in lines], trouble)


def empty(cluster):
    cluster.cli("drain", "localhost", "--deadline", 0, "--wait")
    cluster.cli("uncordon", "localhost")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=200)
    options = parser.parse_args()
    compared, different = 0, []
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(Unavailable):
            stack.enter_context(private_network())
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="diff-")))
        plain = stack.enter_context(contextlib.closing(PlainRay(folder / "p")))
        cluster = from_init(folder / "slots", Gpus(folder / "gpus", 4))
        cluster.config["head_start_ray_commands"] = LEAN_HEAD
        cluster.save()
        stack.callback(cluster.destroy)
        cluster.up()
        for seed in range(options.first, options.first + options.count):
            if (expected := run(plain.python, seed, patience_s=30)).trouble:
                print(f"seed {seed} does not finish on plain Ray: {expected}", flush=True)
                continue
            if seed % 4:  # The others meet the nodes that the last program has left.
                empty(cluster)
            compared += 1
            if (found := run(python_of(cluster), seed, patience_s=90)) != expected:
                different.append(seed)
                print(f"seed {seed}:\n  plain Ray: {expected}\n  here: {found}", flush=True)
                print(cluster.cli("logs", "head")[-1500:], flush=True)
    print(f"{compared} programs finished on plain Ray. These seeds differed here: {different}")
    sys.exit(bool(different))


if __name__ == "__main__":
    main()

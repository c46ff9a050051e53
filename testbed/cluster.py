"""A cluster file, driven through the real `ray` and `ray-slots` commands."""

import contextlib
import json
import os
import re
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import yaml
from click.testing import CliRunner

from ray_slots.cli.main import main
from ray_slots.system import procs
from ray_slots.system.envvars import NODE_DIR, SCOPE
from testbed.door import Client
from testbed.sshd import make_home, ray_variables
from testbed.system import EXIT_S, PATIENCE_S, Process, find, heavy_turn, kill, processes, until

BIN = Path(sys.executable).parent
_PRELUDE = """
import json, os, sys, time, ray
ray.init(address="auto", logging_level=40, namespace="test")
def result(value):  # In one piece, as Ray prints the workers' output from another thread.
    sys.__stdout__.write(f"\\nRESULT {json.dumps(value)}\\n")
    sys.__stdout__.flush()
def here(): return {"pid": os.getpid(), **{k: v for k, v in os.environ.items() if k != "PS1"}}
def on(kind, gpus=1): return {"num_gpus": gpus, "resources": {kind: 1}}
where = ray.remote(here)
@ray.remote
class Holder:
    def run(self, work=here): return work()
def spin(): time.sleep(3600)
def keep_busy(kind, name):
    seen = ray.get((actor := hold(kind, name)).run.remote())
    actor.run.remote(spin)
    return seen
def hold(kind, name): return Holder.options(name=name, lifetime="detached", **on(kind)).remote()
"""


WITHOUT_DASHBOARD = ["ray start --head --include-dashboard=false --autoscaling-config=x"]
HEAD_WITH_LOGS = [f"RAY_START_HOOK=lean_head.main {WITHOUT_DASHBOARD[0]}"]
LEAN_HEAD = [f"{HEAD_WITH_LOGS[0]} --include-log-monitor=false"]


def cluster_file(provider, **top):
    return {
        "cluster_name": "test",
        "max_workers": 64,
        "idle_timeout_minutes": 5,
        "setup_commands": [],
        "head_setup_commands": [],
        "worker_setup_commands": [],
        **top,
        "provider": {"type": "external", "module": "ray_slots.StaticSlotNodeProvider", **provider},
    }


class Cluster:
    def __init__(self, folder, hosts, top=(), binaries=BIN, **provider):
        self.folder = Path(folder)
        self.home = self.folder / "launcher"
        if not self.home.exists():
            make_home(self.home, binaries / "python")
        defaults = {"check_gpus": False, "reuse_cooldown_s": 0, "terminate_grace_s": 3}
        defaults["state_dir"] = str(self.folder / "state")
        self.config = cluster_file({**defaults, **provider, "hosts": hosts}, **dict(top))
        self.path = self.folder / f"{self.config['cluster_name']}.yaml"
        self.binaries = binaries
        self._metrics_port = None
        self.python = "python"  # As the head's shell finds it.
        self.prefix = []  # What runs its commands on another machine, or as another user.
        self.env = {
            "HOME": str(self.home),
            "TMPDIR": str(self.home),
            "PATH": f"{self.home}/bin:{binaries}:/usr/bin:/bin",
            "SHELL": "/bin/bash",
            "LANG": "C.UTF-8",
            **ray_variables(),
        }
        self._usual = dict(self.env), []
        self.save()

    def save(self):
        self.path.write_text(yaml.safe_dump(self.config, sort_keys=False))

    def start(self, program, *arguments, **options):
        usual = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT, "env": self.env}
        usual["cwd"] = self.folder
        command = [*self.prefix, str(self.binaries / program), *map(str, arguments)]
        return Process(command, stdout=subprocess.PIPE, text=True, **(usual | options))

    def run(self, program, *arguments, code=0, **options):
        with self.start(program, *arguments, **options) as process:
            try:
                output = process.communicate(timeout=PATIENCE_S)[0]
            finally:
                process.kill()
        assert process.returncode == code, f"exit {process.returncode}:\n{output[-5000:]}"
        return output

    def ray(self, verb, *arguments, code=0):
        return self.run("ray", verb, self.path, *arguments, code=code)

    def up(self, *arguments, code=0):
        starts_ray = not code and "--no-restart" not in arguments
        with heavy_turn() if starts_ray else contextlib.nullcontext():
            return self.ray("up", "-y", *arguments, code=code)

    def down(self, *arguments, code=0):
        return self.ray("down", "-y", *arguments, code=code)

    def cli(self, command, *arguments, code=0):
        """In this process where that makes no difference: a new one costs four times as much."""
        words = [*command.split(), str(self.path), *map(str, arguments)]
        is_usual = (self.env, self.prefix) == self._usual and os.environ["HOME"] == str(self.home)
        if command == "doctor" or not is_usual:
            return self.run("ray-slots", *words, code=code)
        result = CliRunner().invoke(main, words, catch_exceptions=False, prog_name="ray-slots")
        assert result.exit_code == code, f"exit {result.exit_code}:\n{result.output[-5000:]}"
        return result.output

    def status(self):
        return json.loads(self.cli("status", "--json"))

    def slots(self):
        return {slot["name"]: slot for slot in self.status()["slots"]}

    def in_state(self, *states):
        return sorted(name for name, slot in self.slots().items() if slot["state"] in states)

    def await_slot(self, name, **wanted):
        """Its entry in `status`, which is asked only once the host's record looks right."""

        def shown():
            record = self.records().get(name, {"state": "free", "node": None, "warm": None})
            stored = {
                "state": record["state"],
                "node_id": record["node"] and record["node"]["id"],
                "warm": bool(record["warm"] and record["warm"]["parked"]),
            }
            slot = self.slots()[name] if wanted.items() <= stored.items() else {}
            return wanted.items() <= slot.items() and slot

        return until(shown, what=self.story)

    def cause_of_end(self, node_id):
        """What `events` says, once it says anything."""

        def causes():
            events = json.loads(self.cli("events", "--json"))["events"]
            return [
                e["cause"] for e in events if (e["node_id"], e["target"]) == (node_id, "stopping")
            ]

        return until(causes, what=self.story)[0]

    def assert_every_worker_was_launched(self):
        """By Ray's own account, each came from a launch of its autoscaler, and none was adopted."""
        events = json.loads(self.cli("events", "--json"))["events"]
        started = (e for e in events if e["target"] == "starting" and "/head" not in e["slot"])
        workers = {each["node_id"] for each in started}

        def allocated(how):
            log = Path(self._heads_shell()[0], "session_latest/logs/monitor.log").read_text()
            return workers.intersection(re.findall(rf"allocated {how} :?([\w.-]+)", log))

        adopted = "unmanaged (?:worker )?cloud instance"
        until(lambda: allocated(f"(?:unassigned cloud instance|{adopted})") == workers)
        assert workers and allocated("unassigned cloud instance") == workers

    def story(self):
        return self.cli("status") + self.cli("events")[-3000:]

    def _on_head(self, path):
        return find(self.folder, f"clusters/*/*/{path}")[0].read_text()

    def instances(self, kind):
        """The ready ones, as the stage controller last wrote them down."""
        listed = json.loads(self._on_head("private/stages.json") or "{}").get("instances", ())
        return [each for each in listed if each["type"] == kind and each["is_ready"]]

    def stage_log(self):
        return self._on_head("slots/head/log")

    def decisions(self, beginning):
        lines = (line.partition(": stages: ")[2] for line in self.stage_log().splitlines())
        return [line for line in lines if line.startswith(beginning)]

    def metrics(self):
        self._metrics_port = self._metrics_port or self.status()["head"]["metrics_port"]
        token = (self.home / ".ray/auth_token").read_text().strip()
        return Client(self._metrics_port, token).text("/metrics")[1]

    def script(self, script):
        path = self.folder / f"driver-{os.urandom(4).hex()}.py"
        path.write_text(_PRELUDE + textwrap.dedent(script))
        return path

    def driver(self, script, **options):
        """Start a driver on the head. Its `result(...)` lines are read with `next_result`."""
        if "docker" in self.config:  # Which cannot see this folder.
            return self.start("ray", "submit", self.path, self.script(script), **options)
        text = f"{self.python} {self.script(script)}"
        if not (shell := self._heads_shell()):
            return self.start("ray", "exec", self.path, text, **options)
        folder, env = shell
        command = ["bash", "--norc", "-c", f". ~/.bashrc; . {folder}/env.sh; cd; exec {text}"]
        usual = {"stdin": subprocess.DEVNULL, "stderr": subprocess.STDOUT, "env": env}
        return Process(command, stdout=subprocess.PIPE, text=True, **(usual | options))

    def _heads_shell(self):
        """Its folder and variables, if it is in our namespaces. That saves a driver `ray exec`."""

        def spaces(pid):
            return [os.readlink(f"/proc/{pid}/ns/{each}") for each in ("net", "mnt", "pid")]

        name = f"{self.config['cluster_name']}\0"
        for pid in self.pids("raylet/raylet", RAY_SLOTS_TYPE="head", RAY_SLOTS_CLUSTER=name):
            if not self.prefix and spaces(pid) == spaces("thread-self"):
                folder, scope = (procs.variable(pid, each) for each in (NODE_DIR, SCOPE))
                pairs = Path(folder, "environ").read_text().split("\0")
                return folder, {**dict(each.split("=", 1) for each in pairs), SCOPE: scope}
        return None

    def own_driver(self, script, **options):
        """From the user's own shell, which has none of a node's variables."""
        address = self.status()["head"]["address"]
        env = {**self.env, "RAY_AUTH_MODE": "token", "RAY_ADDRESS": address}
        return self.start("python", self.script(script), env=env, **options)

    def drive(self, script):
        """Run a driver on the head, and return its first result."""
        with self.driver(script) as process:
            try:
                self.output = process.communicate(timeout=PATIENCE_S)[0]
            except subprocess.TimeoutExpired:
                process.kill()
                raise AssertionError(process.communicate()[0][-3000:] + self.story()) from None
        assert process.returncode == 0, self.output[-5000:]
        return next_result(self.output.splitlines())

    def drive_until_printed(self, script, words, linger_s=0):
        """The same, but the driver stays until a worker's `words` have reached it."""
        done = self.folder / f"printed-{os.urandom(4).hex()}"
        wait = f"while not os.path.exists({str(done)!r}): sys.stdout.flush(); time.sleep(0.1)"
        with self.driver(f"{textwrap.dedent(script)}\n{wait}") as driver:
            self.output = ""
            while not ("RESULT" in self.output and words in self.output):
                self.output += (line := driver.stdout.readline())
                assert line, self.output[-5000:]
            time.sleep(linger_s)
            done.touch()
            self.output += driver.stdout.read()
        assert driver.returncode == 0, self.output[-5000:]
        return next_result(self.output.splitlines())

    def processes(self, **variables):
        """Everything on any of its hosts: all of their homes are in its folder."""
        return processes(HOME=f"{self.folder}/", **variables)

    def pids(self, words, **variables):
        return [pid for pid, line in self.processes(**variables).items() if words in line]

    def records(self):
        """By slot, as the hosts have stored them. Reading these costs no command."""
        paths = find(self.folder, f"clusters/{self.config['cluster_name']}/*/slots/*/record.json")
        return {f"{p.parts[-4]}/{p.parts[-2]}": json.loads(p.read_text()) for p in paths}

    def await_workers(self, *slots):
        """Until just these slots have a node."""

        def used():
            return {n for n, r in self.records().items() if r["node"] and not n.endswith("/head")}

        until(lambda: used() == set(slots), what=self.story)

    def await_warm(self, slot):
        """The record of its warm node."""

        def parked():
            warm = self.records().get(slot, {}).get("warm")
            return warm and warm["parked"] and warm

        return until(parked, what=self.story)

    def await_no_processes(self):
        # A host program notices within moments that its caller has gone.
        until(lambda: not self.processes(), EXIT_S, self.processes)

    def destroy(self):
        try:
            if self.processes(RAY_SLOTS_SCOPE=""):
                self.down()
        finally:
            kill(self.processes())


def next_result(lines):
    seen = []
    for line in lines:
        if line.startswith("RESULT "):
            return json.loads(line[7:])
        seen.append(line)
    raise AssertionError("the driver gave no result:\n" + "\n".join(seen)[-4000:])

"""Real keepers, preloads and stand-ins, with a socket for a head and no Ray node."""

import json
import os
import socket
import subprocess
import sys
import textwrap
from unittest import mock

from ray_slots.config.commands import services
from ray_slots.host.preload import provide
from ray_slots.host.preload.spec import PreloadSpec
from ray_slots.host.state import preloads
from ray_slots.model.nodes import Launch, Node, Preloading, Slot
from ray_slots.model.preloads import Preload
from ray_slots.model.spec import HostSettings
from ray_slots.protocol import records, starts
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.protocol.paths import host_dir
from ray_slots.system import envvars, procs, programs, store
from testbed.system import PATIENCE_S, Process, until

_SCRIPT = "import json, os, sys\ndef result(value): print(json.dumps(value), flush=True)\n"


class Preloads:
    def __init__(self, folder, python, with_ray=False):
        self.folder = folder / os.urandom(4).hex()
        self.library, self.work = self.folder / "library", self.folder / "work"
        self.home, self.python = self.folder / "home", str(python)
        for each in (self.library, self.work, self.home):
            each.mkdir(parents=True)
        self.head = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.scope = f"test/{self.folder.name}"
        settings = HostSettings("test", "here", str(self.folder))
        launch = Launch("t-1", Slot("here/0", "here", (), ()), "t", "")
        node = Node("t-1", "t", directory=str(self.folder / "node"))
        self._spec = NodeSpec(settings, launch, node, self.scope)
        self._directory, self._known = host_dir(settings), {}
        store.make_dirs(os.path.dirname(self._spec.log_path))
        store.write_private(self._spec.path("spec.json"), records.dumps(self._spec))
        self.env = {
            "HOME": str(self.home),
            "LANG": "C.UTF-8",
            "TESTBED_RARE_GC": "1",
            "PATH": f"{os.path.dirname(python)}:/usr/bin:/bin",
            "PYTHONPATH": f"{self.library}:{programs.CODE_DIR}",
            "CUDA_VISIBLE_DEVICES": "0",
            envvars.SPEEDUPS: "preload,preload-ray" if with_ray else "preload",
        }

    def close(self):
        preloads.end_all(self._directory)
        self.head.close()

    def write(self, name, text, folder=None):
        path = (folder or self.library) / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text))
        return path

    def keep(self, *modules, name="t", version="1", allowance=2**40, patience_s=600, command=""):
        """`command` is that of a stage whose `workdir` is `work`."""
        service = services.invocation(command, str(self.work))
        preload = self._known[name] = Preload(name, version, modules, name, service)
        head = self.head.getsockname()
        provide.keep(
            PreloadSpec(
                preload, self._directory, self.python, self.env, allowance, *head, patience_s
            )
        )
        wanted = Preloading(tuple(self._known.values()))
        with mock.patch.object(sys, "executable", self.python):
            provide.write_stand_ins(self._spec.path(procs.STAND_INS), self._spec, wanted)

    def reload(self, name="t"):
        preloads.reload(self._directory, [name], os.urandom(4).hex())

    def why_fresh(self):
        """Of the last start. Empty if it was a fork."""
        return starts.latest(self._spec.node.directory)[-1].why_fresh

    def status(self, name="t"):
        return preloads.PreloadFolder(self._directory, name).status()

    def reach(self, phase, name="t", reason=""):
        def reached():
            status = self.status(name)
            return status and status.phase.value == phase and reason in status.reason and status

        return until(reached, what=lambda: (self.status(name), self.log()))

    def log(self):
        return store.text(f"{self._directory}/log")

    def slot_log(self):
        return store.text(self._spec.log_path)

    def write_program(self, script):
        self.write("program.py", _SCRIPT + textwrap.dedent(script), self.work)

    def start(self, script, *arguments, name="t", forked=True, env=(), command=None, **options):
        """`python program.py`, as a node's service would run it."""
        if script is not None:
            self.write_program(script)
        own = {envvars.SCOPE: self.scope, "RAY_SLOTS_NODE_DIR": self._spec.node.directory}
        given = {**self.env, **own, "RAY_SLOTS_TYPE": name, **dict(env)}
        if forked:
            given["PATH"] = f"{self._spec.path(procs.STAND_INS)}:{given['PATH']}"
        options = {"cwd": self.work, "stdin": subprocess.DEVNULL, **options}
        words = [*(command or ["python", "program.py"]), *arguments]
        return Process(words, env=given, stdout=subprocess.PIPE, text=True, **options)

    def run(self, *given, **more):
        with self.start(*given, **more) as process:
            output = process.communicate(timeout=PATIENCE_S)[0]
        assert process.returncode == 0, (output, self.log())
        return json.loads(output.splitlines()[-1])

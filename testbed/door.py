"""Clients of the front door, and the stage whose service is `http_service.py`."""

import collections
import contextlib
import http.client
import json
import os
import subprocess
import sys
import threading
from dataclasses import replace
from pathlib import Path

from ray_slots.model.door import Backend, DoorTable
from ray_slots.model.spec import Http
from ray_slots.stages import relay as relays
from ray_slots.stages.door.link import DoorLink
from ray_slots.system import store
from ray_slots.system.programs import Program
from testbed.system import PATIENCE_S, Process, accepts, alive, free_port, kill, processes, until

SERVICE = Path(__file__).with_name("http_service.py")
MODEL_SERVICE = Path(__file__).with_name("model_service.py")


def stage(folder, version="1", **more):
    command = f"python {SERVICE} {version}"
    return {"command": command, "workdir": str(folder), "ready_path": "/health", **more}


def model_stage(folder, name, **options):
    flags = " ".join(f"--{key.replace('_', '-')} {value}" for key, value in options.items())
    command = f"exec python {MODEL_SERVICE} {flags}"
    return {"command": command, "workdir": str(folder), "slot_type": "worker", "route": name}


class Door:
    """The real door and real services, with a test in the place of the controller."""

    def __init__(self, folder, token="", prefix=()):
        self.folder, self.port = folder / f"door-{os.urandom(4).hex()}", free_port()
        (self.folder / "private").mkdir(parents=True)
        for name in ("private/plan.json", "notes"):
            (self.folder / name).touch()
        self.client, self.report = Client(self.port, token), None
        self._table = DoorTable(0, Http(port=self.port, token_file=token and "file"), token)
        self.services = []
        relays._loop.cache_clear()  # Its thread may be in the network of an earlier test.
        name = f"door/{self.folder.name}"
        command = [*prefix, sys.executable, *Program.DOOR.arguments, name, self.folder]
        subprocess.run(command, env={**os.environ, "DOOR_OF": self.folder.name}, check=True)
        self._link = DoorLink(self.folder.name, str(self.folder), self._hear)

    def _hear(self, report):
        self.report = report

    def service(self, *command, relayed=False, **env):
        """A `Backend` for it. `{port}` in its command is filled in."""
        port, slot = free_port(), f"here/{len(self.services)}"
        words = [each.format(port=port) for each in map(str, command or [SERVICE])]
        env = {**os.environ, "RAY_SLOTS_SLOT": slot, "RAY_SLOTS_PORT": str(port), **env}
        self.services.append(Process([sys.executable, *words], cwd=self.folder, env=env))
        until(lambda: accepts(port))
        if not relayed:
            return Backend(slot, slot, f"127.0.0.1:{port}")
        (relay := relays.Relay()).listen("127.0.0.2", port, "127.0.0.1")
        return Backend(slot, slot, f"127.0.0.2:{port}", relay.secret)

    def serve(self, *stages):
        self._table = replace(self._table, serial=self._table.serial + 1, stages=stages)
        self._link.send(self._table)
        until(lambda: self.report and self.report.serial == self._table.serial)

    def kill(self):
        """The link starts another."""
        (pid,) = processes(DOOR_OF=self.folder.name)
        kill([pid])
        until(lambda: not alive(pid))

    def counts(self, name):
        return self.report.lanes[name]

    def text(self, name):
        return store.text(str(self.folder / name))

    def close(self):
        self.serve()
        for each in self.services:
            with each:
                each.kill()


class Client:
    def __init__(self, port, token=None, ip="127.0.0.1"):
        self.address = ip, port
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}

    def open(self, path, method="GET", body=None, headers=()):
        """The reply, with its body still to be read."""
        connection = http.client.HTTPConnection(*self.address, timeout=PATIENCE_S)
        connection.request(
            method, path, body, {"Connection": "close", **self._headers, **dict(headers)}
        )
        return connection.getresponse()

    def text(self, *given, **more):
        with self.open(*given, **more) as reply:
            return reply.status, reply.read().decode()

    def echo(self, *given, **more):
        status, text = self.text(*given, **more)
        assert status == 200, text
        return json.loads(text)


class Load:
    """Clients that each send one request after another, and retry nothing."""

    def __init__(self, request, clients):
        self.answered, self.failures = collections.Counter(), []
        self.clients = clients  # Lower this to ease the load.
        self._request = request
        self._lock = threading.Lock()

    def _send(self, number):
        while number < self.clients and len(self.failures) < 100:
            try:
                answer = self._request()
            except (AssertionError, OSError, http.client.HTTPException) as error:
                self.failures.append(repr(error))
            else:
                with self._lock:
                    self.answered[answer] += 1

    @contextlib.contextmanager
    def running(self):
        threads = [threading.Thread(target=self._send, args=[n]) for n in range(self.clients)]
        for thread in threads:
            thread.start()
        try:
            yield self
        finally:
            self.clients = 0
            for thread in threads:
                thread.join()

"""A stage's service and sidecar, as processes of the node that they run on."""

from __future__ import annotations

import collections
import contextlib
import http.client
import ipaddress
import os
import re
import shlex
import socket
import subprocess
import threading
import time

from ray_slots.model.instances import Wish
from ray_slots.model.spec import Stage
from ray_slots.protocol import node_shell, paths, starts
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.stages.relay import Relay
from ray_slots.system import bash, envvars, log, ports, procs, store
from ray_slots.system.runtime import REAL, Task

_PORT_CLOSE_S = 10
_LOOK_S = 0.005
_ANSWER_S = 5
_THREADS = "OMP_NUM_THREADS"
_CARRIED = f"{envvars.PREFIX}OWN_"  # Before a stage's variables, on their way past the node's.


def _is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def _status(ip: str, port: int, method: str, path: str, timeout_s: float) -> int | None:
    """None if there is no answer."""
    connection = http.client.HTTPConnection(ip, port, timeout=timeout_s)
    try:
        connection.request(method, path)
        return connection.getresponse().status
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()


def _thread_count(spec: NodeSpec) -> dict[str, str]:
    """Ray gives the holder a count of 1, unless the user has set one."""
    recipe = spec.launch.recipe
    cpus = (recipe and recipe.offer.cpus) or spec.launch.slot.cpus
    return {_THREADS: str(max(1, cpus))} if os.environ.get(_THREADS, "1") == "1" else {}


def _own_setup(stage: Stage) -> str:
    """Shell text. The values may be secrets, so they are not in it."""
    lines = [f'export {name}="${_CARRIED}{name}"; unset {_CARRIED}{name}' for name in stage.env]
    if stage.activate:
        failure = 'echo "the stage\'s activate failed"; exit 1'
        lines.append(f"eval {shlex.quote(stage.activate)} || {{ {failure}; }}")
    return "".join(f"{line}\n" for line in lines)


class StartFailed(Exception):
    pass


class PortTaken(StartFailed):
    pass


class Service:
    def __init__(self, spec: NodeSpec, wish: Wish, spare_port: int) -> None:
        stage, rank = wish.stage, spec.launch.slot.rank
        self.port = stage.base_port + rank if stage.base_port else spare_port
        self.ready_port = stage.ready_base_port + rank if stage.ready_base_port else self.port
        self.env = {
            **envvars.of_route(stage.route),
            **{name: value for name, value in os.environ.items() if name != envvars.NO_MODULES},
            **_thread_count(spec),
            **stage.env,
            envvars.STAGE: wish.name,
            envvars.TYPE: stage.slot_type,
            envvars.INSTANCE: wish.id,
            envvars.PORT: str(self.port),
            envvars.READY_PORT: str(self.ready_port),
            envvars.GPU_SHARE: f"{wish.share:.6g}",
        }
        self.address = ""
        self.local_address = ""  # For its own host.
        self.secret = ""  # What its relay wants, if it has one.
        self.exposed_at = ""  # Where other machines can reach a routed one, without the door.
        self._relay: Relay | None = None
        self._ready_ip: str | None = None
        self._has_run = False
        self._spec = spec
        self._stage = stage
        self._id, self._name = wish.id, wish.name
        path = re.escape(stage.ready_path.encode())
        self._probe_line = re.compile(rb"GET\W+%s(?![\w/]).*\b(200|503)\b" % path) if path else None
        self._tail: collections.deque[bytes] = collections.deque(maxlen=30)
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        self._copiers: list[Task] = []

    @property
    def why_fresh(self) -> str:
        """Why it is no fork of a preload. Empty if it is one."""
        recipe, noted = self._spec.launch.recipe, starts.latest(self._spec.node.directory)
        if own := [start.why_fresh for start in noted if start.instance == self._id]:
            return own[-1]
        names = {preload.name for preload in recipe.preloading.modules} if recipe else set()
        if names & {self._name, self._stage.slot_type}:
            if self._stage.activate:
                return "its own `activate` has given it another Python"
            return "its command runs neither `python` nor one of its scripts by that name alone"
        return "it had no `preload` when its node started"

    def taken_port(self) -> int | None:
        return ports.taken((self.port, self.ready_port))

    def has_callers(self) -> bool:
        return ports.has_callers(self.port)

    def output(self) -> str:
        return b"".join(self._tail).decode(errors="replace")

    def log(self, text: str) -> None:
        self._write(f"--- {time.ctime()}: {text}\n".encode())

    def _write(self, line: bytes) -> None:
        store.append(self._spec.log_path, line)
        path = paths.stage_log(self._spec.settings, self._name)
        store.trim(path, log.LOG_BYTES)
        store.append(path, f"{self._spec.launch.slot.name}: ".encode() + line)

    def start(self, timeout_s: float, cancelled: threading.Event) -> None:
        """Return once it is ready, or roll back and raise."""
        self._tail.clear()
        if port := self.taken_port():
            raise PortTaken(f"service port {port} is in use")
        self._ready_ip, self._has_run = None, True
        if self._stage.sidecar:
            self._spawn("sidecar", self._stage.sidecar)
        self._spawn("service", self._stage.command)
        failure = self._await_ready(timeout_s, cancelled)
        if failure := failure or self._choose_address():
            self.stop(patient=False)
            self.log(failure)
            raise StartFailed(failure)

    def _await_ready(self, timeout_s: float, cancelled: threading.Event) -> str | None:
        """Why it is not, if it is not."""
        deadline = (began := time.monotonic()) + timeout_s
        while not (failure := self.exited()) and (lack := self.unready()):
            pause_s = min(max(_LOOK_S, (time.monotonic() - began) / 100), 1)
            if cancelled.wait(pause_s) or time.monotonic() > deadline:
                return f"{lack} within start_timeout_s ({timeout_s:g} s)"
        return failure

    def sleep(self) -> str | None:
        """Why it has not, if it has not."""
        return self._post(self._stage.sleep_path)

    def wake(self, cancelled: threading.Event) -> bool:
        """If it does not, it is stopped."""
        timeout_s = self._spec.settings.timing.start_timeout_s
        failure = self._post(self._stage.wake_path) or self._await_ready(timeout_s, cancelled)
        self.log(
            f"it is started anew, as it has not woken: {failure}" if failure else "it is awake"
        )
        if failure:
            self.stop(patient=False)
            self.await_closed_ports()
        return not failure

    def _post(self, path: str) -> str | None:
        ip, timeout_s = self._listening_ip(self.port), self._spec.settings.timing.start_timeout_s
        status = _status(ip, self.port, "POST", path, timeout_s) if ip else None
        if status is None:
            return f"{path} did not answer"
        return None if 200 <= status < 300 else f"{path} answered {status}"

    def _spawn(self, role: str, text: str) -> None:
        workdir = shlex.quote(os.path.expanduser(self._stage.workdir or "~"))
        self.log(f"starting the {role} of instance {self._id}")
        text = _own_setup(self._stage) + text
        carried = {_CARRIED + name: value for name, value in self._stage.env.items()}
        stand_ins = self._spec.path(procs.STAND_INS)
        if role == "service" and os.path.isdir(stand_ins):  # Its Python may then be a fork.
            text = f"PATH={shlex.quote(stand_ins)}:$PATH\n{text}"
        # The node's shell has the node's type, which may be another of the slot's.
        text = bash.exports({envvars.TYPE: self._stage.slot_type}) + text
        # The empty line says that the shell is ready, so the sidecar really does start first.
        process = self._processes[role] = subprocess.Popen(
            node_shell.command(self._spec, f"cd {workdir} || exit\necho\n{text}"),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env={**self.env, **carried, envvars.OWNED_PROCESS: f"{self._id}/{role}"},
            start_new_session=True,
        )
        spoke = threading.Event()

        def copy_output() -> None:
            assert process.stdout
            with process.stdout as output:
                while line := output.readline(8192):
                    spoke.set()
                    if line != b"\n" and not (self._probe_line and self._probe_line.search(line)):
                        self._tail.append(line)
                        self._write(line)
            spoke.set()

        self._copiers.append(REAL.spawn(f"copying the {role}'s output", copy_output))
        spoke.wait(30)

    def unready(self) -> str | None:
        """What it has not done, if it is not ready."""
        path = self._stage.ready_path
        ip = self._ready_ip = self._ready_ip or self._listening_ip(self.ready_port)
        if not ip:
            return f"port {self.ready_port} did not open"
        if self._stage.is_served and not (
            self.ready_port == self.port or self._listening_ip(self.port)
        ):
            return f"port {self.port} did not open"
        if not path:
            return None
        status = _status(ip, self.ready_port, "GET", path, _ANSWER_S)
        if status is None:
            return f"{path} did not answer"
        return None if status == 200 else f"{path} answered {status}, and not 200,"

    def _listening_ip(self, port: int) -> str | None:
        for ip in dict.fromkeys([self._spec.node.ip, "127.0.0.1", "::1"]):
            with (
                contextlib.suppress(OSError),  # It is not at this address.
                socket.create_connection((ip, port), 1),
            ):
                return ip
        return None

    def _choose_address(self) -> str | None:
        """Why no address would serve the cluster, if none would."""
        own = self._spec.node.ip
        # Where readiness has a port of its own, this one may not be open yet.
        # If it is, look again: it may have opened between one address and the next.
        ip = (self._listening_ip(self.port) and self._listening_ip(self.port)) or own
        wide = [listener for listener in ports.listeners(self.port) if not _is_loopback(listener)]
        self.local_address = ports.join_address(ip, self.port)
        self.exposed_at = min(wide, default="")
        self.secret = ""
        if ip == own or _is_loopback(own):
            self.address = ports.join_address(ip, self.port)
            return None
        if not self._stage.is_served:
            return (
                f"the service listens on {ip} alone, where other hosts cannot reach it; give it a"
                " `route`, have it listen on $RAY_SLOTS_NODE_IP, or make that its `ready_base_port`"
            )
        self._relay = self._relay or Relay()
        try:
            self._relay.listen(own, self.port, ip)
        except OSError as error:
            return f"its relay cannot listen ({error.strerror})"
        self.address, self.secret = ports.join_address(own, self.port), self._relay.secret
        return None

    def exited(self) -> str | None:
        for role, process in self._processes.copy().items():
            if (code := process.poll()) is not None:
                return f"the {role} exited with {code}"
        return None

    def stop(self, patient: bool = True) -> None:
        """The service first. The sidecar then has its own grace period to finish its transfers."""
        if self._relay:
            self._relay.stop_listening()
        grace_s = self._spec.settings.timing.grace_s
        self._end("service", grace_s)
        self._end("sidecar", self._stage.sidecar_grace_s if patient else grace_s)
        while self._copiers:
            self._copiers.pop().join(1)

    def kill(self) -> None:
        """The service alone, and at once."""
        self._end("service", grace_s=0)

    def await_closed_ports(self) -> bool:
        deadline = time.monotonic() + _PORT_CLOSE_S
        while self._has_run and (port := self.taken_port()):
            if time.monotonic() > deadline:
                self.log(f"port {port} is still open")
                return False
            time.sleep(0.01)
        return True

    def _end(self, role: str, grace_s: float) -> None:
        if process := self._processes.pop(role, None):
            procs.end(
                procs.tracker(envvars.OWNED_PROCESS, f"{self._id}/{role}", self._spec.scope),
                grace_s,
            )
            process.poll()

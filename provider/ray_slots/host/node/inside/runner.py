"""Runs one node's commands in a container, and ends all that they started when the node ends."""

from __future__ import annotations

import contextlib
import os
import select
import signal
import socket
from dataclasses import replace

from ray_slots.host.node import folder
from ray_slots.host.node.inside import survey
from ray_slots.host.node.work import OwnWork
from ray_slots.model.nodes import Node, Recipe
from ray_slots.protocol import contained, control, records
from ray_slots.protocol.codec import encode
from ray_slots.protocol.control import Done
from ray_slots.protocol.messages import Handlers
from ray_slots.protocol.paths import host_dir
from ray_slots.system import envvars, log, procs, programs, store
from ray_slots.system.errors import HostError, describe
from ray_slots.system.runtime import REAL


def run(request: contained.Begin, lifeline: socket.socket) -> None:
    spec = request.spec
    log.begin(host_dir(spec.settings), f"runner of {spec.launch.slot.name}")
    programs.set_name(f"runner {spec.launch.slot.name}")
    procs.become_subreaper()
    os.environ[envvars.SCOPE] = spec.scope
    os.environ[envvars.IMAGES_PATH] = os.environ.get("PATH", "")
    os.environ[envvars.SUPERVISOR_SOCKET] = spec.path(contained.SUPERVISOR_SOCKET)
    try:
        runner = _Runner(request)
    except survey.LacksGpus as error:
        return control.send(lifeline, encode(contained.Begun(str(error))))
    except (HostError, OSError) as error:
        return control.send(lifeline, {"error": describe(error)})
    control.send(lifeline, {})
    runner.serve(lifeline)


class _Runner:
    def __init__(self, request: contained.Begin) -> None:
        self._spec = spec = survey.fitted(request.spec, request.host_shm)
        self._temp_dir = request.temp_dir
        self._has_ray = False
        self._had_gpus = bool(spec.gpus) and not survey.is_denied_gpus()
        store.write_private(spec.path("spec.json"), records.dumps(spec))
        folder.write_shell(spec, on_host=False)
        self._work = OwnWork(spec)
        self._work.pin()
        self._listener = control.listen_at(spec.path(contained.RUNNER_SOCKET))

    def serve(self, lifeline: socket.socket) -> None:
        wakeups, wake = os.pipe()
        os.set_blocking(wake, False)
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        REAL.spawn("taking requests", control.serve, self._listener, self._answer)
        poller = select.poll()
        poller.register(wakeups, select.POLLIN)
        poller.register(lifeline, select.POLLRDHUP)  # Reading it would drop the GPU locks.
        while lifeline.fileno() not in dict(poller.poll()):
            os.read(wakeups, 4096)
            self._work.children.reap()
            with contextlib.suppress(OSError):  # The supervisor has gone, or has yet to read.
                lifeline.send(b"\0", socket.MSG_DONTWAIT)
        grace_s = self._spec.settings.timing.grace_s
        is_warm = self._spec.warm and not self._has_ray
        self._work.end(min(1, grace_s) if is_warm else grace_s, log.note)

    def _answer(self, call: control.Call) -> None:
        def execute(command: list[str], terminal: str) -> control.Exit:
            caller = socket.socket(fileno=call.fds[3]) if call.fds[3:] else None
            with caller or contextlib.nullcontext():
                return control.Exit(self._work.run(command, call.fds[:3], caller, terminal))

        def open_terminal() -> control.Terminal:
            call.attach_fds(ends := os.openpty())
            return control.Terminal(os.ttyname(ends[1]))

        handlers = Handlers()
        handlers.add(contained.Execute, execute)
        handlers.add(control.OpenTerminal, open_terminal)
        handlers.add(contained.Check, self._check)
        handlers.add(contained.EndRay, self._end_ray)
        handlers.add(control.Retype, self._retype)
        handlers.add(control.Started, self._started)
        handlers.add(control.AutoscalerFailed, self._autoscaler_failed)
        handlers.add(control.TempFolder, self._temp_folder)
        call.answer(handlers)

    def _check(self) -> contained.WorkStatus:
        return replace(self._work.check(), has_lost_gpus=self._had_gpus and survey.is_denied_gpus())

    def _retype(self, node: Node, recipe: Recipe) -> Done:
        self._spec = folder.retype(self._spec, node, recipe, on_host=False)
        return Done()

    def _end_ray(self, grace_s: float) -> Done:
        self._work.stop_ray(grace_s)
        return Done()

    def _started(
        self, role: str, pid: int, command: list[str], env: dict[str, str] | None = None
    ) -> Done:
        self._has_ray = True
        self._work.add(role, pid, command, env)
        return Done()

    def _autoscaler_failed(self, error_text: str) -> Done:
        self._work.autoscaler_failed(error_text)
        return Done()

    def _temp_folder(self, place: str) -> control.TempPath:
        return control.TempPath(self._work.temp_folder(self._temp_dir or place))

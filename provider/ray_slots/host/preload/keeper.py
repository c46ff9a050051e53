"""Keeps one preload loaded: within the host's allowance, and again after it has ended.

It belongs to no node. It ends at `ray down`, when it is replaced, or when the head has gone.
"""

from __future__ import annotations

import fcntl
import json
import marshal
import math
import os
import re
import signal
import socket
import subprocess
import sys
import time
from dataclasses import replace
from string import Template
from typing import Any

from ray_slots.host.preload import proc_environ, stand_in
from ray_slots.host.preload.spec import PreloadSpec, Progress
from ray_slots.host.state import preloads
from ray_slots.host.state.head_watch import HeadWatch
from ray_slots.model.preloads import Invocation, Phase, PreloadStatus
from ray_slots.policy import preloading
from ray_slots.protocol import control, node_shell, paths
from ray_slots.protocol.codec import decode, encode
from ray_slots.system import envvars, log, procs, programs, store
from ray_slots.system.programs import Program

_LOAD_S = 3600.0
RELOAD_DELAY_S = 5.0  # A start that somebody is waiting for has the CPUs first.
_STEADY_S = 60.0  # A process that has been ready for this long has not ended "in a row".
_LOOK_S = {Phase.LOADING: 0.25, Phase.DROPPED: 0.5, Phase.FAILED: 1.0, Phase.READY: 2.0}
_SEE_LOG = "`ray-slots logs FILE HOST` has its traceback"


class _Keeper:
    def __init__(self, spec: PreloadSpec, appointment: int) -> None:
        self._spec = spec
        self._appointment = appointment
        self._folder = preloads.PreloadFolder(spec.host_directory, spec.preload.name)
        preload = spec.preload
        self._status = PreloadStatus(
            preload.name, preload.modules, Phase.LOADING, kind=preload.kind
        )
        self._process: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket | None = None
        self._importing = ""
        self._endings = 0
        self._marker = store.text(self._folder.reload_marker)
        self._service_path = os.path.join(self._folder.path, stand_in.SERVICE)
        self._has_learned = False
        self._since = time.monotonic()  # Of the present phase.
        self._due = self._since + spec.delay_s  # The next load, or the next word from this one.

    def run(self) -> None:
        head = HeadWatch(self._spec.head_ip, self._spec.head_port)
        # An earlier keeper has this until its process has gone, and with that its memory.
        fcntl.flock(os.open(self._folder.path, os.O_RDONLY), fcntl.LOCK_EX)
        self._folder.publish(self._status)
        while self._is_appointed() and not head.has_gone():
            with log.failure("keep the preload", OSError):
                self._step()
            pause_s = _LOOK_S[self._status.phase]
            if not self._channel:
                time.sleep(pause_s)
            elif procs.readable(self._channel.fileno(), pause_s):
                self._hear(self._channel)
        self._unload()

    def _is_appointed(self) -> bool:
        return os.fstat(self._appointment).st_nlink > 0

    def _say(self, **changes: Any) -> None:
        before, self._status = self._status, replace(self._status, **changes)
        if self._status.phase is not before.phase:
            self._since = time.monotonic()
        if self._status != before and self._is_appointed():
            with log.failure("record the preload's state", OSError):
                self._folder.publish(self._status)

    def _step(self) -> None:
        procs.reap_all()
        if self._marker != (marker := store.text(self._folder.reload_marker)):
            self._marker, self._has_learned = marker, False
            self._load_again()
        elif self._status.phase is not Phase.LOADING and self._learn_service():
            self._load_again(RELOAD_DELAY_S)
        phase, is_due = self._status.phase, time.monotonic() >= self._due
        if self._process and phase is Phase.LOADING:
            self._say(size=_resident(self._process.pid))
        if phase is Phase.FAILED:
            if is_due:
                self._say(phase=Phase.LOADING, size=0)
        elif not self._fits():
            self._drop()
        elif not self._process and (is_due or phase is Phase.DROPPED):
            self._load()
        elif self._process and phase is Phase.LOADING and is_due:
            self._ask_where(self._process)

    def _load_again(self, delay_s: float = 0) -> None:
        self._say(phase=Phase.LOADING, reason="")
        self._unload()
        self._endings, self._due = 0, time.monotonic() + delay_s

    def _learn_service(self) -> bool:
        """Once: take on how the stage's service was really started, if it could not be forked."""
        if self._has_learned or not (data := store.tail(self._service_path, 2**24)):
            return False
        try:
            words, folder, env = marshal.loads(data)
        except EOFError:  # It is being written.
            return False
        store.remove(self._service_path)
        env["PATH"] = node_shell.shared_path(env["PATH"], env[envvars.NODE_DIR])
        own = {k: v for k, v in env.items() if not k.startswith(("RAY_", "_RAY_", "TMUX_TMPDIR"))}
        service = Invocation(tuple(words), folder, own, is_expanded=True)
        self._spec = replace(self._spec, preload=replace(self._spec.preload, service=service))
        self._has_learned = True
        return True

    def _fits(self) -> bool:
        known = {status.name: status for status in preloads.statuses(self._spec.host_directory)}
        own = replace(self._status, used_at=known.get(self._status.name, self._status).used_at)
        return own.name in preloading.kept({**known, own.name: own}.values(), self._spec.allowance)

    def _drop(self) -> None:
        if self._status.phase is not Phase.DROPPED:
            allowance = f"`preload_memory` ({self._spec.allowance / 2**30:.1f} GiB)"
            reason = f"others that were used since have filled {allowance}; it returns when used"
            if self._status.size > self._spec.allowance:
                reason = f"it needs more than {allowance}; raise that"
            log.note(f"dropped: {reason}")
            self._unload(0 if self._importing else preloads.TIDY_S)  # A load would go on growing.
            self._say(phase=Phase.DROPPED, reason=reason)

    def _load(self) -> None:
        spec, (ours, theirs) = _with_service(self._spec, self._endings > 0), socket.socketpair()
        folder = spec.preload.service.folder
        output = store.open_log(os.path.join(spec.host_directory, paths.LOG))
        env = {**spec.env, envvars.SCOPE: self._folder.scope}
        command, env = proc_environ.with_padding([spec.python, *Program.PRELOAD.arguments], env)
        with theirs, open(output, "wb") as file:
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=file,
                stderr=file,
                env=env,
                cwd=folder if os.path.isdir(folder) else None,
                start_new_session=True,
            )
        self._process.returncode = 0  # So that `subprocess` leaves the waiting to us.
        self._channel, self._importing = ours, "Python"
        self._due = time.monotonic() + _LOAD_S  # Before its first word, it could not answer.
        self._say(phase=Phase.LOADING, reason="")
        control.send(ours, encode(spec))

    def _ask_where(self, process: subprocess.Popen[bytes]) -> None:
        if time.monotonic() - self._since >= _LOAD_S:
            return self._ended(f"{self._importing} has not loaded in an hour; {_SEE_LOG}")
        reason = f"{self._importing} is still being imported after {self._spec.patience_s:g} s"
        log.note(f"{reason}, at:")
        if identity := procs.identify(process.pid):
            procs.send(identity, signal.SIGUSR1)
        self._due = self._since + _LOAD_S
        self._say(reason=f"{reason}; {_SEE_LOG}")

    def _hear(self, channel: socket.socket) -> None:
        assert self._process
        try:
            progress = decode(Progress, control.receive(channel)[0])
        except OSError:
            where = f" while importing {self._importing}" if self._importing else ""
            return self._ended(f"its process has ended{where}, and is started again")
        if progress.failure:
            self._ended(progress.failure, progress.is_final)
        elif progress.is_used_up:
            self._load_again(RELOAD_DELAY_S)
        elif progress.importing:
            self._importing, self._due = (
                progress.importing,
                time.monotonic() + self._spec.patience_s,
            )
        else:
            self._importing = ""
            store.remove(self._service_path)  # That start had only come too early.
            reason = progress.single_use and f"each load serves one start, as {progress.single_use}"
            self._say(phase=Phase.READY, reason=reason, size=_resident(self._process.pid))

    def _ended(self, reason: str, is_final: bool = False) -> None:
        log.note(reason)
        lasted = self._status.phase is Phase.READY and time.monotonic() - self._since > _STEADY_S
        self._endings = 1 if lasted else self._endings + 1
        self._say(phase=Phase.FAILED, reason=reason, size=0)
        self._unload()
        self._due = math.inf if is_final else time.monotonic() + preloading.pause_s(self._endings)

    def _unload(self, patience_s: float = preloads.TIDY_S) -> None:
        """End the process and whatever its modules started, but no fork that a node has taken."""

        def find() -> set[procs.Process]:
            return procs.Tree().below([os.getpid()], self._folder.scope)

        if self._channel:
            self._channel.close()
        self._process = self._channel = None
        deadline = time.monotonic() + patience_s  # Also for a fork that a node is just taking.
        while find() and time.monotonic() < deadline:
            time.sleep(0.02)
        procs.end(find, grace_s=0)


def _with_service(spec: PreloadSpec, is_retry: bool) -> PreloadSpec:
    """With the words, the folder and the variables that the stage's shell will work out."""
    service, env = spec.preload.service, dict(spec.env)

    def expanded(text: str) -> str:
        return (
            text if service.is_expanded else Template(os.path.expanduser(text)).safe_substitute(env)
        )

    if folder := expanded(service.folder):
        env["PWD"] = folder = os.path.join(os.path.expanduser("~"), folder)
    words = tuple(map(expanded, service.words))
    for name, value in service.env.items():
        env[name] = expanded(value)
    preload = replace(spec.preload, service=Invocation(words, folder))
    return replace(spec, preload=preload, env=env, is_retry=is_retry)


def _resident(pid: int) -> int:
    found = re.search(r"VmRSS:\s*(\d+)", store.text(f"/proc/{pid}/status"))
    return 1024 * int(found[1]) if found else 0


def main() -> None:
    spec = decode(PreloadSpec, json.load(sys.stdin))
    if os.fork():
        os._exit(0)
    programs.set_name(f"preload-keeper {spec.preload.name}")
    log.begin(spec.host_directory, f"preload {spec.preload.name}")
    sys.excepthook = lambda *error: log.crash("keeping the preload", error)
    procs.become_subreaper()
    store.keep_from_cleaners(programs.CODE_DIR)
    # Undo what the node that started us had. Each fork takes on its own node's.
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in stand_in.PASSED_ON:
        signal.signal(number, signal.SIG_DFL)
    os.sched_setaffinity(0, range(os.cpu_count() or 1))
    _Keeper(spec, int(sys.argv[1])).run()

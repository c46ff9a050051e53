"""The host program: JSON lines in, replies and snapshots out.

It keeps nothing that matters. Any number may run at once, and each may die at any moment.
"""

from __future__ import annotations

import contextlib
import os
import sys
import traceback
from collections.abc import Callable, Iterator
from dataclasses import replace

from ray_slots.host.agent import dispatch
from ray_slots.host.agent.machine import Machine
from ray_slots.host.agent.service import Host
from ray_slots.model.hardware import Facts
from ray_slots.model.nodes import Slot, Snapshot
from ray_slots.model.spec import HostSettings
from ray_slots.protocol import calls, copying, wire
from ray_slots.protocol.codec import decode, encode
from ray_slots.protocol.messages import Handlers
from ray_slots.system import log, store
from ray_slots.system.errors import HostError, describe
from ray_slots.system.files import Files
from ray_slots.system.runtime import REAL, Runtime

HEARTBEAT_S = 2.0
_READING_S = 4.0  # A claim reads its own GPUs afresh, and a node's watcher hears an XID at once.
_GATHER_S = 0.2  # So that a burst of changes makes few snapshots.
_ABANDONED_S = 120.0


class Agent:
    """The real one talks on its standard streams. A simulator overrides the last three methods."""

    def __init__(self, state_dir: str, runtime: Runtime) -> None:
        self._state_dir = state_dir
        self._runtime = runtime
        self._writing = runtime.lock()
        self._publishing = runtime.lock()
        self._changed = runtime.event()
        self._published: Snapshot | None = None
        self._snapshots_begun = 0
        self._host: Host | None = None
        self._heard = runtime.now()
        self._files = Files()
        self._handlers = Handlers()
        self._handlers.add(calls.Open, self._open)
        self._handlers.add(calls.Watch, self._watch)
        copying.serve(self._handlers, self._files)

    def receive(self, line: bytes, read: Callable[[int], bytes]) -> None:
        self._heard = self._runtime.now()
        if line.strip() and line.endswith(b"\n"):  # A link can be cut in the middle of a call.
            call = decode(calls.HostCall, wire.unpack(line, read))
            self._background(f"answering `{call.name}`", lambda: self._answer(call))

    def close(self, code: int = 0) -> None:
        self._files.abandon()
        if self._host and self._host.inventory:
            self._host.inventory.close()
        self._exit(code)

    def _background(self, name: str, work: Callable[[], None]) -> None:
        def vital() -> None:
            try:
                work()
            except Exception:
                # Half alive, it would pass off an old snapshot as current. The link starts another.
                self._runtime.on_crash(name)
                traceback.print_exc()
                self.close(1)

        self._runtime.spawn(name, vital)

    def _send(self, answer: calls.Answer) -> None:
        line = wire.pack(encode(answer))
        try:
            with self._writing:
                self._write(line)
        except OSError:
            self.close()

    def _answer(self, call: calls.HostCall) -> None:
        request = None
        try:
            request = self._handlers.read(call.name, call.arguments)
            answer = calls.Answer(call.id, self._handlers.answer(request))
        except HostError as error:
            answer = calls.Answer(call.id, error=str(error), soon=error.soon)
        except OSError as error:
            log.note(f"`{call.name}` failed: {describe(error)}")
            answer = calls.Answer(call.id, error=describe(error))
        except Exception:
            self._runtime.on_crash(f"`{call.name}`")
            failure = f"the host program failed: {traceback.format_exc(limit=-3)}"
            answer = calls.Answer(call.id, error=failure)
        if isinstance(request, calls.Change):
            self._publish()
        self._send(answer)

    def _open(self, settings: HostSettings, ask_shell: bool, read_only: bool) -> Facts:
        settings = replace(settings, state_dir=self._state_dir)
        machine = self._make_machine(settings)
        if not read_only:
            machine.move_in()
        self._host = Host(settings, machine, self._changed.set, read_only)
        dispatch.add(self._handlers, self._host)
        self._background("the heartbeat", self._beat)
        return self._host.facts(ask_shell)

    def _watch(self, slots: tuple[Slot, ...], spot_notice_s: float) -> None:
        host = self._host
        assert host
        host.assign(slots)
        self._publish()
        self._background("publishing", lambda: self._keep_publishing(host))
        self._background("listening for changes", lambda: self._listen(host.machine.changes()))
        if not host.read_only:
            self._background("listening to others", lambda: self._listen(host.machine.knocks()))
        if host.inventory:
            self._background("reading the GPUs", lambda: self._keep_reading(host))
        if host.settings.on_gce and not host.read_only:
            from ray_slots.host.agent import preemption  # Other hosts need no HTTP client.

            self._background("awaiting preemption", lambda: preemption.watch(host, spot_notice_s))

    def _publish(self) -> None:
        assert self._host
        begun = self._snapshots_begun
        with self._publishing:
            if self._snapshots_begun > begun:
                return  # That one saw all that the caller has done.
            self._snapshots_begun += 1
            snapshot = self._host.snapshot()
            if snapshot != self._published:
                self._published = snapshot
                self._send(calls.Answer(snapshot=snapshot))

    def _beat(self) -> None:
        # sshd can take hours to notice a caller that vanished, so the caller sends empty lines.
        while self._runtime.now() - self._heard < _ABANDONED_S:
            self._send(calls.Answer())
            self._runtime.sleep(HEARTBEAT_S)
        self.close()

    def _keep_publishing(self, host: Host) -> None:
        pause = _READING_S + 1 if host.inventory else HEARTBEAT_S  # Each reading wakes us too.
        while True:
            due = min(filter(None, [self._runtime.now() + pause, host.next_change()]))
            self._runtime.sleep(_GATHER_S)
            self._changed.wait(due - self._runtime.now())
            self._changed.clear()
            self._publish()

    def _listen(self, news: Iterator[None]) -> None:
        for _ in news:
            self._changed.set()

    def _keep_reading(self, host: Host) -> None:
        while True:
            self._runtime.sleep(_READING_S)
            host.read_gpus()
            self._changed.set()

    def _make_machine(self, settings: HostSettings) -> Machine:
        return Machine(settings, self._runtime)

    def _write(self, line: bytes) -> None:
        sys.stdout.buffer.write(line)
        sys.stdout.buffer.flush()

    def _exit(self, code: int) -> None:
        os._exit(code)


def main(state_dir: str) -> None:
    with contextlib.suppress(OSError):  # An account may have no home.
        os.chdir(os.path.expanduser("~"))
    store.keep_from_cleaners(state_dir)
    agent = Agent(state_dir, REAL)
    with contextlib.suppress(EOFError):  # The link was cut in the middle of a call.
        for line in sys.stdin.buffer:
            agent.receive(line, sys.stdin.buffer.read)
    agent.close()

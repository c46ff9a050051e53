"""The bytes between a caller and a real host program, late, lost or repeated as the host says."""

import io
import json

from ray_slots.errors import TransientError
from ray_slots.host.agent.server import Agent
from ray_slots.transport.bundle import MARK
from ray_slots.transport.channel import SILENCE_S
from testbed.simulator.clock import Process
from testbed.simulator.machine import SimulatedMachine

_CHANGES = (b'"claim"', b'"stop_nodes"', b'"drain_slots"', b'"set_tags"')


def dialler(hosts, caller):
    """A `Dial` for one process."""

    def dial(spec, hops, from_head):
        host = hosts[spec.name]
        caller.sleep(host.connect_s)
        if host.is_cut_off():
            caller.sleep(SILENCE_S)
            raise TransientError("timed out")
        return Channel(host, caller)

    return dial


class _HostProgram(Agent):
    def __init__(self, channel):
        self.process, self._channel = Process(channel.host.clock), channel
        super().__init__(channel.host.state_dir, self.process)

    def _make_machine(self, settings):
        return SimulatedMachine(settings, self.process, self._channel.host)

    def _write(self, line):
        self._channel.reply(line)

    def _exit(self, code):
        self._channel.end_program()


class _Stream:
    """One direction. It keeps its order, and holds everything back while the host is cut off."""

    def __init__(self, host):
        self._host, self._items = host, []

    def put(self, deliver):
        self._items.append(deliver)
        if len(self._items) == 1:
            self._later()

    def _later(self):
        host = self._host
        delay_s = host.clock.random.uniform(0, host.latency_s)
        host.clock.after(max(delay_s, host.cut_off_until - host.clock.now), self._flush)

    def _flush(self):
        if self._host.is_cut_off():
            return self._later()
        items, self._items = self._items, []
        for deliver in items:
            deliver()

    def drop(self):
        self._items = []


class Channel:
    key_file = ""

    def __init__(self, host, caller):
        self.host, self._caller = host, caller
        self._received = f"{MARK}{json.dumps({'ready': True})}\n".encode()
        self._has_ended, self._arrived = False, caller.condition()
        self._up, self._down = _Stream(host), _Stream(host)
        self._program = _HostProgram(self)
        host.channels.append(self)

    def send(self, data):
        if self._has_ended or self._caller.is_dead:
            raise BrokenPipeError
        self._up.put(lambda: self._deliver(data))
        clock = self.host.clock
        if clock.now < self.host.repeats_until and any(name in data for name in _CHANGES):
            clock.after(clock.random.choice([0, 1, 10, 40]), lambda: self._deliver(data))

    def _deliver(self, data):
        if not self._program.process.is_dead:
            stream = io.BytesIO(data)
            self._program.receive(stream.readline(), stream.read)

    def reply(self, line):
        if self.host.replies_to_lose and not line.startswith(b'{"id": null'):
            self.host.replies_to_lose -= 1
        elif not self._program.process.is_dead:
            self._down.put(lambda: self._arrive(line))

    def _arrive(self, data):
        self._received += data
        self._has_ended = self._has_ended or not data
        self._arrived.notify_all()

    def receive(self, most):
        if not self._arrived.wait_for(lambda: self._received or self._has_ended, SILENCE_S):
            raise TimeoutError
        data, self._received = self._received[:most], self._received[most:]
        return data

    def last_words(self):
        return ""

    def close(self):
        """The host program hears of it only after whatever is still on its way."""
        self._arrive(b"")
        self._up.put(self.end_program)

    def end_program(self):
        if self in self.host.channels:
            self.host.channels.remove(self)
            self._down.put(lambda: self._arrive(b""))
            self._program.process.kill()

    def cut(self):
        """The host program may still be at work on a request whose reply is now lost."""
        self._up.drop()
        self._down.drop()
        self._arrive(b"")
        self.host.clock.after(self.host.clock.random.uniform(0, 8), self.end_program)

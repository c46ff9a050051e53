"""A host's operating system: its locks and its processes."""

import contextlib
from dataclasses import replace

from ray_slots.host.agent.machine import Census, Machine
from ray_slots.host.state import presence
from ray_slots.host.state.gpu_locks import LockOwner
from ray_slots.protocol import paths
from ray_slots.protocol.notices import plain
from ray_slots.system import store
from ray_slots.system.errors import HostError
from ray_slots.system.users import user_name
from testbed.simulator.driver import Card, SimulatedNvml
from testbed.simulator.supervisor import SimulatedSupervisor

_USER = plain(user_name())


class SimulatedHost:
    """What outlasts any one program on it."""

    def __init__(self, name, state_dir, gpus, clock, judge):
        self.name, self.state_dir, self.clock = name, state_dir, clock
        self.judge = judge
        self.rays = {}  # By cluster.
        self.posted = {}  # By host program: the names that it holds.
        self.cards = [Card(index, f"GPU-{name}-{index}") for index in range(gpus)]
        self.supervisors = {}  # By scope, for as long as the node has any process.
        self.channels, self.listeners = [], []
        self.start_s = self.stop_s = self.latency_s = self.connect_s = 0  # The longest.
        self.cut_off_until = self.repeats_until = self.replies_to_lose = self.starts_to_fail = 0

        self.full_until = self.least_start_s = 0

    def is_cut_off(self):
        return self.clock.now < self.cut_off_until

    def holders(self):
        return {lock: node for node in self.supervisors.values() for lock in node.locks}

    def announce(self):
        for event in self.listeners:
            event.set()


def _holder(spec):
    scope, since = spec.scope.partition("/")[0], int(spec.node.claimed_at)
    return LockOwner(scope, _USER, spec.settings.cluster, since)


class SimulatedMachine(Machine):
    def __init__(self, settings, process, host):
        super().__init__(settings, process)
        self._host = host

    def move_in(self):
        store.make_dirs(paths.host_dir(self._settings))

    def changes(self):
        self._host.listeners.append(event := self.runtime.event())
        try:
            while event.wait():
                event.clear()
                yield
        finally:
            self._host.listeners.remove(event)

    def knocks(self):
        return iter(())  # All clusters have one `state_dir` here, and so hear each other's changes.

    def post(self, names):
        self._host.posted[self.runtime] = names
        self._host.announce()

    def usage_stem(self):
        return f"{self._host.state_dir}/usage-"

    def open_nvml(self, patient):
        return SimulatedNvml(self._host.cards, self.runtime, patient)

    def census(self):
        host = self._host
        host.posted = {
            program: each for program, each in host.posted.items() if not program.is_dead
        }
        return Census(
            frozenset(s for s, node in host.supervisors.items() if not node.process.is_dead),
            {lock: _holder(node.spec) for lock, node in host.holders().items()},
            notices=frozenset(name for each in host.posted.values() for name in each),
        )

    def lock_gpus(self, keys, slot_scope):
        """A lock's name stands for its descriptor. No other task runs before it is handed on."""
        names = [self.lock_name(key) for key in keys] or [slot_scope]
        if self._host.holders().keys() & names:
            raise HostError("another node has just taken the GPU", soon=True)
        return contextlib.nullcontext(names)

    def node_directory(self, node_id):
        return f"{self._host.state_dir}/nodes/{node_id}"

    def reserve(self, spec):
        if spec.scope in self._host.supervisors:
            raise HostError("the slot's last supervisor is still ending", soon=True)
        presence.hold(paths.slot_dir(self._settings, spec.launch.slot.name), spec.scope).close()
        directory = self.node_directory(spec.node.id)
        node = replace(
            spec.node, ports={"node_manager": 1, **spec.launch.wanted_ports}, directory=directory
        )
        return contextlib.nullcontext((replace(spec, node=node), []))

    def start(self, spec, reserved, gpus):
        self._host.supervisors[spec.scope] = SimulatedSupervisor(spec, self._host, gpus)
        self._host.announce()

    def ask(self, scope, request, timeout_s=2, fds=()):
        node = self._host.supervisors.get(scope)
        with contextlib.suppress(HostError):
            return node.answer(request, fds) if node and not node.process.is_dead else None
        return None

    def disk_trouble(self):
        return "the disk is full" if self.runtime.now() < self._host.full_until else None

    def ports_taken(self, node):
        return False

    def sweep(self, scope, grace_s):
        if grace_s:
            self.runtime.sleep(self._host.clock.random.uniform(0, self._host.stop_s))
        if node := self._host.supervisors.get(scope):
            self._host.judge.ending(node, "it was swept up")
            node.vanish()
        return True

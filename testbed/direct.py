"""The provider, called directly. Its nodes are real supervisors, without Ray in them."""

import os
import signal
import subprocess

from ray_slots import StaticSlotNodeProvider
from ray_slots.model.containers import ContainerOrder
from ray_slots.model.nodes import Launch, host_of, make_node_id
from ray_slots.protocol import calls
from ray_slots.system import store
from testbed.system import PATIENCE_S, find, parent, processes, until

TYPE = "ray-user-node-type"
# Ignores SIGTERM, leaves its session and its parent, and carries none of the node's environment.
# Its PID is printed only once all of that is so.
ESCAPE = """echo $(env -i setsid sh -c 'trap "" TERM; echo $$; exec sleep 600 >&2' 2>/dev/null &)"""


class Direct(StaticSlotNodeProvider):
    @property
    def fleet(self):
        return self._opened.fleet

    @property
    def cache(self):
        return self.fleet.cache

    def close(self):
        """Let go of the hosts, and leave the nodes running."""
        self._opened.close()

    def start(self, node_type, count=1, **tags):
        ids = list(self.create_node({}, {TYPE: node_type, **tags}, count))
        until(lambda: all(map(self.is_running, ids)), what=self.cache.slots)
        return ids[0] if count == 1 else ids

    def start_in(self, slot, container, edition="first", files=()):
        """A node in a container. Like a head, it is claimed first, and then put there."""
        self.status(slot)
        order, place = (
            ContainerOrder(container, edition, (container,), files),
            self.cache.slot(slot),
        )
        node_id = make_node_id(place, place.types[0], os.urandom(5).hex())
        self.call(place.host, calls.Claim(Launch(node_id, place, place.types[0], "", order=order)))
        until(lambda: self.is_running(node_id))
        self.call(place.host, calls.EnterContainer(slot, node_id, order, may_move=True))
        return node_id

    def runner(self, node_id):
        return self.get_command_runner("", node_id, {}, self.cluster_name, subprocess, False)

    def shell(self, node_id, command):
        return self.runner(node_id).run(command, with_output=True).decode().strip()

    def slot_of(self, node_id):
        return self.cache.node(node_id).slot

    def status(self, slot):
        self.non_terminated_nodes({})
        return self.cache.status(slot)

    def await_state(self, slot, *states):
        until(lambda: self.status(slot).state in states, what=lambda: self.status(slot))
        return self.status(slot)

    def call(self, host, request):
        return self.fleet.connections[host].call(request)

    def cordon(self, slot, why=""):
        self.call(host_of(slot), calls.Cordon((slot,), why, "a test"))

    def uncordon(self, slot):
        self.call(host_of(slot), calls.Uncordon((slot,), "", "a test"))

    def events(self, slot):
        return [each for each in self.call(host_of(slot), calls.History()) if each.slot == slot]

    def history(self, slot):
        return [event.target.value for event in self.events(slot)]

    def end_everything(self):
        try:
            self.cleanup_cluster_resources()
        finally:
            self.close()


def guard_and_supervisor(node_id):
    """Their PIDs. The supervisor is the guard's child."""
    mark = "/" + node_id.rpartition("-")[2]
    pids = [
        pid
        for pid, line in processes(RAY_SLOTS_SCOPE="").items()
        if line.startswith(("ray-slots: guard", "ray-slots: supervisor")) and mark in _environ(pid)
    ]
    return sorted(pids, key=lambda pid: parent(pid) in pids)


def signal_supervisor(folder, node_id, number=signal.SIGSTOP):
    """Its PID, in a list. One that stalled with its record's lock would block the whole slot."""
    (supervisor,) = guard_and_supervisor(node_id)[1:]
    (record,) = (each for each in find(folder, "record.json") if node_id in each.read_text())
    with store.locked(str(record.parent), PATIENCE_S):
        os.kill(supervisor, number)
    return [supervisor]


def _environ(pid):
    try:
        with open(f"/proc/{pid}/environ", errors="replace") as file:
            return file.read()
    except OSError:
        return ""

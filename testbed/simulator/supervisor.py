"""A node without processes. Its record, its health watcher and its requests are the real ones."""

import contextlib
from dataclasses import replace

from ray_slots.host.devices.watcher import HealthWatcher
from ray_slots.host.node.record import NodeRecord
from ray_slots.host.state import presence
from ray_slots.host.state.ledger import Ledger
from ray_slots.protocol import control, records
from ray_slots.ray_compat.ray_node import UP_TO_DATE
from ray_slots.system.errors import HostError
from testbed.simulator.clock import Process
from testbed.simulator.driver import SimulatedNvml


class SimulatedSupervisor:
    def __init__(self, spec, host, locks):
        self.spec, self.host, self.locks = spec, host, locks
        self.id, self.slot = spec.node.id, spec.launch.slot.name
        self.cards = [host.cards[int(ref)] for ref in spec.launch.slot.gpus if host.cards]
        self.all_cards = self.cards.copy()  # Also those that it has handed on.
        self.ray = host.rays.get(spec.settings.cluster)
        self.process = Process(host.clock)
        self.ending = self.drain_by = self.real_since = None
        self.ledger = Ledger(spec.settings, self.slot, runtime=self.process)
        self._record = NodeRecord(self.ledger, spec.node, self.process)
        self._released = self.process.event()
        self._watcher = HealthWatcher(spec.settings, spec.gpus, self._open_nvml, self.process)
        if not spec.warm:
            self._release()
        self._starting = Process(host.clock)
        self._starting.spawn("starting", self._bring_up)

    def _open_nvml(self, patient):
        return SimulatedNvml(self.host.cards, self.process, patient)

    def _take_up_to(self, process, seconds):
        process.sleep(self.host.clock.random.uniform(0, seconds))

    def _note(self, **changes):
        self._record.note(**changes)
        self.host.announce()

    def _release(self):
        self.real_since = self.process.now()
        self.host.judge.starting(self)
        for card in self.cards:
            card.users.append(self)
        self._released.set()
        if self.spec.gpus:
            self._watcher.start()

    def _bring_up(self):
        host, recipe = self.host, self.spec.launch.recipe
        self._starting.sleep(host.least_start_s)
        self._take_up_to(self._starting, host.start_s)
        if self.spec.warm:
            self._note(parked=True)
            self._released.wait()
        if host.starts_to_fail:
            host.starts_to_fail -= 1
            return self.end("a start command failed", failed=True)
        if recipe:
            self._note(ray_up=True)
            self._take_up_to(self._starting, 0.5)
            self.ray.register(self)
            if self.is_behind_barrier:
                self.process.later(20, "the barrier's deadline", self._lower_barrier)
            self._take_up_to(self._starting, 0.5)
        self._record.declare_up(UP_TO_DATE if recipe else {})
        host.announce()

    @property
    def is_behind_barrier(self):
        return self._record.node.is_behind_barrier

    def _lower_barrier(self):
        self._note(is_behind_barrier=False)
        self.ray.schedule()

    def answer(self, request, locks):
        match request:
            case control.Describe():
                drain_s = self.drain_by and self.drain_by - self.process.now()
                is_warm = not self._released.is_set()
                return control.Description(self._record.node, is_warm, bool(self.ending), drain_s)
            case control.SaveTags(tags):
                self._record.node = replace(self._record.node, tags=tags)
            case control.SaveGivingWay(keeps, gives_way):
                self._record.node = replace(self._record.node, keeps=keeps, gives_way=gives_way)
            case control.Stop(cause):
                self.end(cause)
            case control.Drain(deadline_s, reason):
                self.host.judge.ending(self, f"it was drained: {reason}")
                self.drain_by = self.drain_by or self.process.now() + deadline_s
                self.process.later(deadline_s, "the deadline", lambda: self.end(reason))
                self.process.spawn("announcing", self._announce_drain)
            case control.HandOn(lock_names):
                self._hand_on({gpu: name for gpu, name in lock_names.items() if name in self.locks})
            case control.LowerBarrier():
                self.process.spawn("lowering the barrier", self._lower_barrier)
            case control.Retype(node, recipe):
                launch = replace(self.spec.launch, node_id=node.id, type=node.type, recipe=recipe)
                self.spec = replace(self.spec, launch=launch, node=node)
            case control.Release(node):
                if self.ending or self._released.is_set():
                    raise HostError("the warm node cannot be used")
                self._record.node, self.locks, self.id = node, locks, node.id
                self.spec = replace(self.spec, node=node)
                self._release()
        return control.Done()

    def _hand_on(self, lock_names):
        cards = [self.host.cards[int(gpu)] for gpu in lock_names]
        self.host.judge.handing_on(self, cards)
        self._record.hand_on(list(lock_names))
        self.locks = [name for name in self.locks if name not in lock_names.values()]
        for card in cards:
            card.users.remove(self)
            self.cards.remove(card)
        self.host.announce()

    def _announce_drain(self):
        self._take_up_to(self.process, 3)
        if self.ray and self.ray.preempt(self.id):
            self._note(drain_announced=True)

    def end(self, cause, failed=False):
        if not self.ending:
            self.ending = cause
            self.host.judge.ending(self, cause)
            self.process.spawn("ending", self._tear_down, cause, failed)

    def _tear_down(self, cause, failed):
        self._starting.kill()
        self._record.declare_stopping(cause)
        self.host.announce()
        self._leave_ray()
        self._watcher.stop()
        self._take_up_to(self.process, self.host.stop_s)
        self._leave_gpus()
        presence.clear(self.ledger.directory, self.spec.scope)
        with contextlib.suppress(records.Damaged):  # The host program mends it.
            self.ledger.of_node(self.id).release(self.id, cause, failed)
        self._take_up_to(self.process, self.host.stop_s / 100)
        self.vanish()

    def _leave_ray(self):
        if self.ray:
            self.ray.leave(self.id)

    def _leave_gpus(self):
        for card in self.cards:
            card.users = [node for node in card.users if node is not self]

    def lose_guard_and_supervisor(self):
        """The rest stays, with the locks, until a host program sweeps it up."""
        self.ending = "killed"
        self._starting.kill()
        self.process.kill()

    def vanish(self):
        self._leave_ray()
        self._leave_gpus()
        del self.host.supervisors[self.spec.scope]
        self.host.announce()
        self._starting.kill()
        self.process.kill()

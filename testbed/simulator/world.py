"""One episode: a cluster on three hosts, a rival for its GPUs, and a seeded run of operations."""

import contextlib
import hashlib
import logging
import os
import tempfile
from dataclasses import dataclass

from ray.autoscaler.node_launch_exception import NodeLaunchException

from ray_slots.config.reading import cluster
from ray_slots.errors import SlotsError
from ray_slots.fleet.connection import Access
from ray_slots.fleet.fleet import Fleet
from ray_slots.host.agent.service import Host
from ray_slots.launcher.checks.suite import HeadsRay
from ray_slots.launcher.nodes import LauncherNodes
from ray_slots.launcher.plan_delivery import PlanDelivery
from ray_slots.model.lifecycle import READY
from ray_slots.protocol import paths
from ray_slots.ray_compat.ray_node import UP_TO_DATE
from testbed.cluster import cluster_file
from testbed.simulator.clock import Clock, Process
from testbed.simulator.judge import Judge
from testbed.simulator.machine import SimulatedHost, SimulatedMachine
from testbed.simulator.network import dialler
from testbed.simulator.ray_model import Autoscaler, Gcs

OPERATIONS_AN_EPISODE = 250
_SLOTS = {
    "a": [{"gpus": 0, "types": "x"}, {"gpus": 1, "types": "y"}],
    "b": [{"gpus": "0-1", "types": "x"}, {"gpus": 2, "types": ["x", "y"]}],
    "c": [{"gpus": "0-1", "gpus_per_slot": 2, "types": "wide"}],
}
_GPUS = {"a": 2, "b": 3, "c": 2}
_WORKER = {"ray-node-type": "worker"}
_RAY = HeadsRay("2.61.0", obstacles={})
_WEIGHTS = {}


def operation(weight):
    def register(method):
        _WEIGHTS[method.__name__] = weight
        return method

    return register


@dataclass
class Outcome:
    failures: list
    story: list
    launches: int
    seconds: float
    digest: str  # Of when each node started. Two runs of a seed have the same.


class World:
    def __init__(self, seed, folder):
        self.clock = clock = Clock(seed)
        self.random, self.me, self.story = clock.random, Process(clock), []
        self.gcs = Gcs(clock)
        self.judge = Judge(clock, self.gcs)
        self.hosts = {
            name: SimulatedHost(name, f"{folder}/{name}", gpus, clock, self.judge, self.gcs)
            for name, gpus in _GPUS.items()
        }
        self.tick_s = self.random.choice([1, 1, 5])
        self.config = cluster.complete(self._file("sim", _SLOTS)).config
        self.launcher = self._connect(self.config)
        self.judge.requested += 1
        (head,) = self.launcher.create({"ray-node-type": "head"}, 1)
        PlanDelivery(self.launcher.fleet, self.config, True, "first").deliver(_RAY)
        self.launcher.set_tags(self.launcher.require(head), UP_TO_DATE)
        self.operators = {name: self._operator(name) for name in self.hosts}
        self.launcher.close()
        rivals = {"b": [{"gpus": "0-1", "types": "r"}]}
        self.rival = self._connect(cluster.complete(self._file("rival", rivals)).config)
        for host in self.hosts.values():
            host.start_s, host.stop_s, host.latency_s, host.connect_s = 6, 4, 0.05, 0.3
        self.autoscaler = self._start_autoscaler()

    def _file(self, name, slots):
        hosts = {
            host: {"address": "localhost", "slots": each, "state_dir": self.hosts[host].state_dir}
            for host, each in slots.items()
        }
        return cluster_file({"hosts": hosts, "reuse_cooldown_s": 1}, cluster_name=name)

    def _connect(self, config):
        process = Process(self.clock)
        fleet = Fleet(Access(runtime=process, dial=dialler(self.hosts, process)))
        return LauncherNodes(fleet, config["provider"], config["cluster_name"])

    def _operator(self, name):
        """A host program of its own, as a `ray-slots` command has."""
        settings, process = self.launcher.fleet.spec.hosts[name].settings, Process(self.clock)
        host = Host(settings, SimulatedMachine(settings, process, self.hosts[name]), lambda: None)
        host.facts(ask_shell=False)
        host.slots = [slot for slot, _ in self.launcher.cache.slots(name)]
        host.assign(host.slots)
        return host

    def _start_autoscaler(self):
        plan = f"{paths.host_dir(self.operators['a'].settings)}/{paths.PLAN_FILE}"
        return Autoscaler(self.clock, self.hosts, self.gcs, plan, self.judge, self.tick_s)

    def _host(self):
        return self.random.choice(list(self.hosts.values()))

    def _card(self):
        return self.random.choice(self._host().cards)

    def _workers(self):
        nodes = [node for host in self.hosts.values() for node in host.supervisors.values()]
        return [node for node in nodes if node.spec.launch.recipe and not node.ending]

    def _for(self, shortest_s, longest_s, undo):
        self.me.later(self.random.uniform(shortest_s, longest_s), "mending", undo)

    @operation(110)
    def submit_work(self):
        if len(self.gcs.waiting) < 6:
            node_type = self.random.choice(["x", "x", "x", "y", "wide"])
            for _ in range(self.random.choice([1, 1, 3])):
                self.gcs.submit(node_type, self.random.choice([0.5, 0.5, 2, 5, 60]))

    @operation(25)
    def let_the_cluster_idle(self):
        self.gcs.waiting.clear()
        self.me.sleep(self.random.uniform(0, 4))

    @operation(4)
    def cut_the_links(self):
        for channel in self._host().channels.copy():
            channel.cut()

    @operation(2)
    def partition(self):
        self._host().cut_off_until = self.clock.now + self.random.choice([3, 3, 15, 40, 290])

    @operation(2)
    def slow_the_link(self):
        host = self._host()
        host.latency_s, host.connect_s = 3, 8
        self._for(5, 30, lambda: vars(host).update(latency_s=0.05, connect_s=0.3))

    @operation(2)
    def lose_a_reply(self):
        self._host().replies_to_lose = 1

    @operation(3)
    def repeat_requests(self):
        self._host().repeats_until = self.clock.now + 20

    @operation(2)
    def kill_the_host_programs(self):
        for channel in self._host().channels.copy():
            channel.end_program()

    @operation(3)
    def restart_the_autoscaler(self):
        self.autoscaler.process.kill()
        self.autoscaler = self._start_autoscaler()

    @operation(1)
    def stall_the_gcs(self):
        self.gcs.silent_until = self.clock.now + self.random.uniform(1, 15)

    @operation(1)
    def up_without_restart(self):
        self.launcher = self._connect(self.config)
        with contextlib.suppress(SlotsError), contextlib.closing(self.launcher):
            self.launcher.matching({})
            if len(self.launcher.fleet.reachable()) == len(self.hosts):
                handover = PlanDelivery(self.launcher.fleet, self.config, False, "later")
                if handover.previous:  # As `ray up` requires.
                    handover.deliver(_RAY)

    @operation(3)
    def stall_the_driver(self):
        card = self._card()
        if self.clock.now > card.stalled_until + 60:  # Or together they would be a lasting fault.
            card.stalled_until = self.clock.now + self.random.choice([2, 12, 12, 50])

    @operation(2)
    def break_a_gpu(self):
        kinds = ["is_lost", "ecc_errors", "recovery_action", "stalled_until"]
        card, kind = self._card(), self.random.choice(kinds)
        seconds = 200 if kind == "stalled_until" else self.random.uniform(1, 30)
        card.faulty_until = max(card.faulty_until, self.clock.now + seconds)
        setattr(card, kind, card.faulty_until if kind == "stalled_until" else 1)
        if kind != "stalled_until":
            self._for(seconds, seconds, lambda: setattr(card, kind, 0))

    @operation(1)
    def raise_an_xid(self):
        card, is_critical = self._card(), self.random.random() < 0.5
        if card.users:
            card.xids.append(79 if is_critical else self.random.choice([13, 145, 163]))
            self.judge.excused.update(node.id for node in card.users if is_critical)

    @operation(1)
    def degrade_a_gpu(self):
        """The driver wants no new work there, and lets the rest finish."""
        card = self._card()
        card.recovery_action = card.recovery_action or 4
        self._for(1, 30, lambda: setattr(card, "recovery_action", None))

    @operation(2)
    def run_a_stranger(self):
        card = self._card()
        card.has_stranger = True
        self._for(1, 20, lambda: setattr(card, "has_stranger", False))

    @operation(4)
    def cordon_or_drain(self):
        operator = self.operators[self._host().name]
        slot = self.random.choice(operator.slots).name
        operator.cordon([slot], "", "")
        if self.random.random() < 0.4:
            self.judge.excused.update(node.id for node in self._workers() if node.slot == slot)
            operator.drain([slot], self.random.choice([0, 10]), "an operator drained it")
        self.hosts[operator.settings.name].announce()
        self._for(1, 20, lambda: operator.uncordon([slot], "", ""))

    @operation(12)
    def take_a_slot_as_ray_asks_for_it(self):
        for _ in range(4 - len(self.gcs.waiting)):
            self.gcs.submit("x", 0.5)
        self.me.sleep(self.random.uniform(0, 1.5))
        slot = self.random.choice(["b/0", "b/1", "b/2"])
        self.operators["b"].cordon([slot], "", "")
        self.hosts["b"].announce()
        self._for(1, 3, lambda: self.operators["b"].uncordon([slot], "", ""))

    @operation(2)
    def kill_a_nodes_processes(self):
        if workers := self._workers():
            node = self.random.choice(workers)
            self.judge.excused.add(node.id)
            if node.id in self.gcs.nodes:
                self.gcs.crash(node.id)
            if self.random.random() < 0.5:
                node.end("its raylet was killed")
            else:
                node.lose_guard_and_supervisor()

    @operation(1)
    def fill_a_disk(self):
        self._host().full_until = self.clock.now + self.random.uniform(1, 20)

    @operation(1)
    def fail_a_start(self):
        self._host().starts_to_fail = 1

    @operation(1)
    def damage_a_record(self):
        if workers := self._workers():
            os.truncate(f"{self.random.choice(workers).ledger.directory}/record.json", 9)

    @operation(4)
    def race_for_a_gpu(self):
        def visit():
            self.judge.requested += 1
            with contextlib.suppress(NodeLaunchException):
                started = self.rival.create({**_WORKER, "ray-user-node-type": "r"}, 1)
                self.me.sleep(self.random.uniform(0, 10))
                self.rival.terminate(started)

        self.me.spawn("the rival", visit)

    def step(self):
        (name,) = self.random.choices(list(_WEIGHTS), list(_WEIGHTS.values()))
        self.story.append(f"{self.clock.now:.1f} s: {name.replace('_', ' ')}")
        getattr(self, name)()
        self.me.sleep(self.random.uniform(0, 1))
        self.judge.check(self.hosts.values(), self.autoscaler.provider)

    def recover(self):
        """With every fault over, each slot must come back, and stay free."""
        for host in self.hosts.values():
            host.cut_off_until = host.starts_to_fail = host.replies_to_lose = 0
            for card in host.cards:
                card.stalled_until = min(card.stalled_until, self.clock.now)
        self.gcs.waiting.clear()
        for _ in range(30):
            self.me.sleep(10)
            self.rival.terminate(self.rival.matching({}))
            for operator in self.operators.values():
                operator.uncordon([slot.name for slot in operator.slots], "", "")
            if not (left := self._not_free()):
                return []
        return [f"every slot comes back: {each}" for each in left]

    def _not_free(self):
        if not (provider := self.autoscaler.provider):
            return ["the autoscaler has not started"]
        cards = [card for host in self.hosts.values() for card in host.cards]
        held = [f"{node.id} is on {card.uuid}" for card in cards for node in card.users]
        held += [f"Ray waits for {i}" for i, node in self.gcs.nodes.items() if node.has_crashed]
        slots = [status for _, status in provider.cache.slots()]
        return held + [f"{s.name} is {s.state}: {s.reason}" for s in slots if s.state not in READY]


class _Errors(logging.Handler):
    def __init__(self, crashes):
        super().__init__(logging.ERROR)
        self._crashes = crashes

    def emit(self, record):
        self._crashes.append(self.format(record))


@contextlib.contextmanager
def simulated(seed):
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # Records change all the time.
    with tempfile.TemporaryDirectory(dir=memory) as folder, contextlib.ExitStack() as stack:
        world, logger = World(seed, folder), logging.getLogger("ray_slots")
        stack.callback(world.clock.stop)
        logger.addHandler(errors := _Errors(world.clock.crashes))
        stack.callback(logger.removeHandler, errors)
        yield world


def episode(seed):
    with simulated(seed) as world:
        clock, judge = world.clock, world.judge
        while len(world.story) < OPERATIONS_AN_EPISODE:
            if judge.violations or clock.crashes:
                break
            world.step()
        stuck = [] if judge.violations or clock.crashes else world.recover()
        digest = hashlib.sha256(repr(judge.started).encode()).hexdigest()[:12]
        failures = [*judge.violations, *clock.crashes, *stuck]
        return Outcome(failures, world.story, len(judge.started), clock.now - 1000, digest)

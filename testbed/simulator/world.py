"""One episode: two clusters that share hosts, a rival that does not, and seeded operations."""

import contextlib
import hashlib
import logging
import os
import tempfile
from dataclasses import dataclass

from ray.autoscaler.node_launch_exception import NodeLaunchException

from ray_slots.host.agent.service import Host
from ray_slots.model.lifecycle import READY
from testbed.simulator.clock import Clock, Process
from testbed.simulator.cluster import SimulatedCluster, configured, launcher
from testbed.simulator.judge import Judge
from testbed.simulator.machine import SimulatedHost, SimulatedMachine

OPERATIONS_AN_EPISODE = 250
_SLOTS = {
    "a": [{"gpus": 0, "types": "x"}, {"gpus": 1, "types": "y"}],
    "b": [{"gpus": "0-1", "types": "x"}, {"gpus": 2, "types": ["x", "y"]}],
    "c": [
        {"gpus": "0-3", "types": "z"},
        {"gpus": "0-3", "gpus_per_slot": 2, "types": "wide"},
        {"gpus": "0-3", "gpus_per_slot": 4, "types": "whole"},
    ],
}
_PEERS_SLOTS = {
    "b": [{"gpus": "1-2", "types": "p"}],
    "c": [{"gpus": "1-3", "types": "p"}, {"gpus": "1-3", "gpus_per_slot": "any", "types": "many"}],
}
_GPUS = {"a": 2, "b": 3, "c": 4}
_WORKER = {"ray-node-type": "worker"}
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


class Lab:
    """Hosts with no cluster yet, and no fault."""

    def __init__(self, seed, folder, gpus):
        self.clock = clock = Clock(seed)
        self.random, self.me, self.judge = clock.random, Process(clock), Judge(clock)
        self.hosts = {
            name: SimulatedHost(name, f"{folder}/{name}", count, clock, self.judge)
            for name, count in gpus.items()
        }
        self.clusters = []

    def cluster(self, name, slots, top=(), idle_s=300, tick_s=1, calendar=None, **provider):
        config = configured(name, slots, self.hosts, top, **{"reuse_cooldown_s": 0, **provider})
        made = SimulatedCluster(
            config, self.hosts, self.clock, self.judge, idle_s, tick_s, calendar
        )
        self.clusters.append(made)
        return made


class World(Lab):
    def __init__(self, seed, folder):
        super().__init__(seed, folder, _GPUS)
        self.story = []
        usual = {"idle_s": self.random.choice([2, 2, 20]), "tick_s": self.random.choice([1, 1, 5])}
        # Ten rounds a second take most of an episode's time.
        usual.update(reuse_cooldown_s=1, speedups_off=["early-tick"] if seed % 8 else [])
        top = {"available_node_types": {"x": {"max_workers": 3}}}
        self.own = self.cluster("sim", _SLOTS, top, **usual)
        self.peer = self.cluster("peer", _PEERS_SLOTS, warm_slots_per_host=0, **usual)
        self.gcs = self.own.gcs
        self.own.longest_tick_s = self.peer.longest_tick_s = 0.4
        self.operators = {name: self._operator(name) for name in self.hosts}
        rivals = configured("rival", {"b": [{"gpus": "0-1", "types": "r"}]}, self.hosts)
        self.rival = launcher(rivals, self.hosts, self.clock)
        for host in self.hosts.values():
            host.start_s, host.stop_s, host.latency_s, host.connect_s = 6, 4, 0.05, 0.3

    @property
    def autoscaler(self):
        return self.own.autoscaler

    def _operator(self, name):
        """A host program of its own, as a `ray-slots` command has."""
        settings, process = self.own.spec.hosts[name].settings, Process(self.clock)
        host = Host(settings, SimulatedMachine(settings, process, self.hosts[name]), lambda: None)
        host.facts(ask_shell=False)
        host.slots = self.own.slots[name]
        host.assign(host.slots)
        return host

    def _host(self):
        return self.random.choice(list(self.hosts.values()))

    def _card(self):
        return self.random.choice(self._host().cards)

    def _workers(self):
        nodes = [node for host in self.hosts.values() for node in host.supervisors.values()]
        return [node for node in nodes if node.spec.launch.recipe and not node.ending]

    def _for(self, shortest_s, longest_s, undo):
        self.me.later(self.random.uniform(shortest_s, longest_s), "mending", undo)

    def _submit(self, gcs, node_type, gpus=0):
        kind = self.random.choice(["task"] * 8 + ["actor", "group"])
        more = {"kind": kind, "stores_s": self.random.choice([0] * 6 + [60])}
        more["owns_s"] = self.random.choice([0] * 6 + [40])
        if kind == "group" and gpus == 1:
            more["bundles"] = self.random.choice([2, 3])
        for _ in range(self.random.choice([1, 1, 3]) if len(gcs.waiting) < 6 else 0):
            gcs.submit(node_type, self.random.choice([0.5, 0.5, 2, 5, 60]), gpus, **more)

    @operation(50)
    def submit_work_of_a_type(self):
        self._submit(self.gcs, self.random.choice(["x", "x", "x", "y", "z", "wide"]))

    @operation(40)
    def submit_work_of_a_size(self):
        self._submit(self.gcs, None, self.random.choice([1, 1, 2, 4]))

    @operation(20)
    def submit_the_peers_work(self):
        self._submit(self.peer.gcs, None, self.random.choice([0, 1, 1, 1, 2, 2, 3]))

    @operation(25)
    def let_a_cluster_idle(self):
        self.random.choice(self.clusters).gcs.waiting.clear()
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
        self.random.choice([self.own, *self.clusters]).restart_autoscaler()

    @operation(1)
    def kill_the_peers_autoscaler_for_a_while(self):
        self.peer.autoscaler.process.kill()
        self.peer.autoscaler.provider = None
        self._for(5, 60, self.peer.restart_autoscaler)

    @operation(1)
    def stall_the_gcs(self):
        self.gcs.silent_until = self.clock.now + self.random.uniform(1, 15)

    @operation(1)
    def up_without_restart(self):
        self.own.up_without_restart()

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
            if node.id in node.ray.nodes:
                node.ray.crash(node.id)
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
            node = self.random.choice(workers)
            os.truncate(node.ledger.of_node(node.id).path, 9)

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
        self.judge.check(self.hosts.values(), self.clusters)

    def recover(self):
        """With every fault over, all work must be served, and each slot come back and stay free."""
        for host in self.hosts.values():
            host.cut_off_until = host.starts_to_fail = host.replies_to_lose = 0
            for card in host.cards:
                card.stalled_until = min(card.stalled_until, self.clock.now)
        for _ in range(150):
            self.me.sleep(10)
            self.rival.terminate(self.rival.matching({}))
            for operator in self.operators.values():
                operator.uncordon([slot.name for slot in operator.slots], "", "")
            if not (left := self._not_free()):
                return []
        return [f"all is served, and every slot comes back: {each}" for each in left]

    def _not_free(self):
        cards = [card for host in self.hosts.values() for card in host.cards]
        left = [f"{node.id} is on {card.uuid}" for card in cards for node in card.users]
        for each in self.clusters:
            if not (provider := each.autoscaler.provider):
                return ["an autoscaler has not started"]
            left += [f"{each.spec.cluster} has {work} waiting" for work in each.gcs.waiting]
            left += [f"Ray waits for {i}" for i, node in each.gcs.nodes.items() if node.has_crashed]
            open_launches = (kind for kind, count in each.autoscaler.requested.items() if count)
            left += [f"Ray waits for its launch of a {kind}" for kind in open_launches]
            slots = [status for _, status in provider.cache.slots()]
            left += [f"{s.name} is {s.state}: {s.reason}" for s in slots if s.state not in READY]
        return left


class _Errors(logging.Handler):
    def __init__(self, crashes):
        super().__init__(logging.ERROR)
        self._crashes = crashes

    def emit(self, record):
        self._crashes.append(self.format(record))


@contextlib.contextmanager
def simulated(seed, gpus=None):
    """A `World`, or with `gpus` by host a bare `Lab`."""
    memory = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None  # Records change all the time.
    with tempfile.TemporaryDirectory(dir=memory) as folder, contextlib.ExitStack() as stack:
        world = Lab(seed, folder, gpus) if gpus else World(seed, folder)
        logger = logging.getLogger("ray_slots")
        stack.callback(world.clock.stop)
        logger.addHandler(errors := _Errors(world.clock.crashes))
        stack.callback(logger.removeHandler, errors)
        yield world


def episode(seed, operations=OPERATIONS_AN_EPISODE):
    with simulated(seed) as world:
        clock, judge = world.clock, world.judge
        while len(world.story) < operations:
            if judge.violations or clock.crashes:
                break
            world.step()
        stuck = [] if judge.violations or clock.crashes else world.recover()
        digest = hashlib.sha256(repr(judge.started).encode()).hexdigest()[:12]
        failures = [*judge.violations, *clock.crashes, *stuck]
        return Outcome(failures, world.story, len(judge.started), clock.now - 1000, digest)

"""One cluster: its plan, its Ray, and the tick of autoscaler v2 around the real provider.

The tick follows `autoscaler/v2/instance_manager/reconciler.py`, with its order of reading, and
with the scheduler that `ray_compat.ray_autoscaler.follow` makes of Ray's.
"""

import collections
import contextlib
import json
from dataclasses import dataclass
from pathlib import Path

import yaml
from ray.autoscaler import tags
from ray.autoscaler.node_launch_exception import NodeLaunchException

from ray_slots.config.reading import cluster
from ray_slots.controllers.nodes import AutoscalerNodes
from ray_slots.controllers.scheduling import SchedulingController
from ray_slots.errors import SlotsError
from ray_slots.fleet.connection import Access
from ray_slots.fleet.fleet import Fleet
from ray_slots.launcher.checks.suite import HeadsRay
from ray_slots.launcher.nodes import LauncherNodes
from ray_slots.launcher.plan_delivery import PlanDelivery
from ray_slots.model.demand import Wait
from ray_slots.protocol import paths
from ray_slots.protocol.codec import decode
from ray_slots.ray_compat.ray_node import UP_TO_DATE
from testbed.cluster import cluster_file
from testbed.simulator.calendar import ByCalendar
from testbed.simulator.clock import Process
from testbed.simulator.network import dialler
from testbed.simulator.ray_model import Gcs

_RAY = HeadsRay("2.61.0", obstacles={})


def configured(name, slots, hosts, top=(), **provider):
    blocks = {
        host: {"address": "localhost", "slots": each, "state_dir": hosts[host].state_dir}
        for host, each in slots.items()
    }
    written = cluster_file({"hosts": blocks, **provider}, cluster_name=name, **dict(top))
    return cluster.complete(written).config


def launcher(config, hosts, clock):
    process = Process(clock)
    fleet = Fleet(Access(runtime=process, dial=dialler(hosts, process)))
    return LauncherNodes(fleet, config["provider"], config["cluster_name"])


class SimulatedCluster:
    def __init__(self, config, hosts, clock, judge, idle_s=2, tick_s=1, calendar=None):
        self.calendar = calendar
        self.config, self.hosts, self.clock, self.judge = config, hosts, clock, judge
        self.idle_s, self.tick_s, self.longest_tick_s = idle_s, tick_s, 0.05
        with contextlib.closing(launcher(config, hosts, clock)) as nodes:
            judge.requested += 1
            (head,) = nodes.create({"ray-node-type": "head"}, 1)
            PlanDelivery(nodes.fleet, config, True, "first").deliver(_RAY)
            nodes.set_tags(nodes.require(head), UP_TO_DATE)
            self.spec = nodes.fleet.spec
            self.slots = {name: [s for s, _ in nodes.cache.slots(name)] for name in self.spec.hosts}
            self.folder = nodes.fleet.connections[self.spec.head].facts.cluster_dir
        self.gcs = Gcs(calendar or clock, head)
        for host in hosts.values():
            host.rays[self.spec.cluster] = self.gcs
        self.autoscaler = Autoscaler(self)

    def waits(self):
        return [
            decode(Wait, e) for e in json.loads(Path(self.folder, paths.WAITING_FILE).read_text())
        ]

    def restart_autoscaler(self):
        self.autoscaler.process.kill()
        self.autoscaler = Autoscaler(self)

    def up_without_restart(self):
        nodes = launcher(self.config, self.hosts, self.clock)
        with contextlib.suppress(SlotsError), contextlib.closing(nodes):
            nodes.matching({})
            if len(nodes.fleet.reachable()) == len(self.spec.hosts):
                handover = PlanDelivery(nodes.fleet, self.config, False, f"at {self.clock.now}")
                if handover.previous:  # As `ray up` requires.
                    handover.deliver(_RAY)


@dataclass(eq=False)
class _Instance:
    type: str
    status: str  # allocated, running or stopping.


class Autoscaler:
    def __init__(self, own):
        self.process, self.provider, self.scheduling = Process(own.clock), None, None
        self.requested = collections.Counter()  # By type: the launches that have no node yet.
        self.failed_launches = []
        self._own, self._gcs, self._judge, self._random = own, own.gcs, own.judge, own.clock.random
        self._instances, self._ever_managed = {}, set()
        self._request_id = self.process.token(4)
        self._failures, self._allocated = {}, collections.Counter()  # By launch.
        text = Path(own.folder, paths.AUTOSCALER_FILE).read_text()
        self._types = yaml.load(text, yaml.CSafeLoader)["available_node_types"]
        self.process.spawn("the autoscaler", self._run)

    def _run(self):
        access = Access(True, runtime=self.process, dial=dialler(self._own.hosts, self.process))
        provider = AutoscalerNodes(Fleet(access), f"{self._own.folder}/{paths.PLAN_FILE}")
        context = provider.context
        if calendar := self._own.calendar:
            context.runtime = ByCalendar(self.process, calendar)
        self.scheduling = SchedulingController(context, self._gcs, self._gcs)
        context.runtime = self.process  # The scheduler has kept its own.
        provider.start(self._gcs, self.scheduling)
        self.provider, self._launches = provider, context.launches
        sleep = (
            self._launches.sleep if "early-tick" in context.plan.speedups else self.process.sleep
        )
        while True:
            if self.process.now() >= self._gcs.silent_until:
                self._tick()
            sleep(self._own.tick_s)

    def _tick(self):
        """What it reads first is a little old by the time that it decides."""
        seen = self._gcs.read().nodes
        self.process.sleep(self._random.uniform(0, self._own.longest_tick_s))
        self._sync(self.provider.matching({}), {i: n for i, n in seen.items() if n.type != "head"})
        for node_type, count in self._launches.to_launch(+self.requested).items():
            self.requested[node_type] += count
            self._judge.requested += count
            self.process.spawn("launching", self._create_node, node_type, count)
        for node_type, entry in self._types.items():
            self._end_idle_nodes(node_type, entry, seen)

    def _create_node(self, node_type, count):
        given = {
            tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_WORKER,
            tags.TAG_RAY_USER_NODE_TYPE: node_type,
            tags.TAG_RAY_LAUNCH_REQUEST: self._request_id,
        }
        given["launch"] = launch = self.process.token(4)
        try:
            self.provider.create(given, count)
        except NodeLaunchException as error:
            self.failed_launches.append(error.description)
            self._failures[launch, node_type] = count

    def _sync(self, listed, seen):
        found = {node_id: self.provider.find(node_id).node.tags for node_id in listed}
        workers = {
            node_id: each
            for node_id, each in found.items()
            if each[tags.TAG_RAY_NODE_KIND] == tags.NODE_KIND_WORKER
        }
        self._instances = {
            i: self._instances.get(i) or self._allocate(i, each) for i, each in workers.items()
        }
        for (launch, node_type), count in self._failures.items():
            self.requested[node_type] -= count - self._allocated[launch]
        self._failures.clear()
        for node_id in (each for each in seen if each not in self._ever_managed):
            self._ever_managed.add(node_id)
            self._instances[node_id] = _Instance(seen[node_id].type, "allocated")
        for node_id, instance in self._instances.items():
            if node_id in seen and instance.status != "stopping":
                instance.status = "stopping" if seen[node_id].is_draining else "running"
            elif node_id not in seen and instance.status in ("running", "stopping"):
                self._terminate(node_id)

    def _allocate(self, node_id, given):
        """Only a node of an earlier autoscaler is adopted."""
        node_type = given[tags.TAG_RAY_USER_NODE_TYPE]
        is_own = given.get(tags.TAG_RAY_LAUNCH_REQUEST) == self._request_id
        if is_own and node_id not in self._ever_managed:
            self.requested[node_type] -= 1
            self._allocated[given["launch"]] += 1
        self._ever_managed.add(node_id)
        return _Instance(node_type, "allocated")

    def _end_idle_nodes(self, node_type, entry, seen):
        running = [
            node_id
            for node_id, instance in self._instances.items()
            if (instance.type, instance.status) == (node_type, "running")
        ]
        self._random.shuffle(running)
        running.sort(key=lambda each: not seen[each].is_idle)
        for node_id in running[: max(0, len(running) - entry["min_workers"])]:
            is_due = seen[node_id].is_idle and seen[node_id].idle_s > self._own.idle_s
            if is_due and not self._launches.is_needed(node_id):
                with contextlib.suppress(ConnectionError):
                    self._gcs.release(node_id, "idle")

    def _terminate(self, node_id):
        self._instances[node_id].status = "stopping"
        self._judge.terminated.add(node_id)
        self.provider.terminate([node_id])

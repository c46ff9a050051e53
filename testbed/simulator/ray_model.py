"""Ray, as far as it matters to a provider: work on nodes, and the tick of autoscaler v2.

The tick follows `autoscaler/v2/instance_manager/reconciler.py`, with its order of reading and its
choice of nodes to kill.
"""

import contextlib
import functools
from dataclasses import dataclass
from pathlib import Path

import yaml
from ray.autoscaler import tags
from ray.autoscaler.node_launch_exception import NodeLaunchException

from ray_slots.controllers.nodes import AutoscalerNodes
from ray_slots.fleet.connection import Access
from ray_slots.fleet.fleet import Fleet
from ray_slots.protocol import paths
from ray_slots.ray_compat.cluster_state import RayNode
from testbed.simulator.clock import Process
from testbed.simulator.network import dialler

_IDLE_S = 2
_MISSED_HEARTBEATS_S = 430  # As `unreachable_timeout_s` has it by default.


@dataclass
class Raylet:
    supervisor: object
    type: str
    idle_since: float | None  # None while it has work.
    is_draining: bool = False
    has_crashed: bool = False


class Gcs:
    def __init__(self, clock):
        self.nodes, self.waiting, self.finished = {}, [], 0
        self.silent_until = 0
        self._clock = clock

    def submit(self, node_type, seconds):
        self.waiting.append((node_type, seconds))
        self._schedule()

    def _schedule(self):
        for node in self.nodes.values():
            is_open = node.idle_since and not (node.is_draining or node.has_crashed)
            if is_open and (work := next((w for w in self.waiting if w[0] == node.type), None)):
                self.waiting.remove(work)
                node.idle_since = None
                self._clock.after(work[1], functools.partial(self._finish, node))

    def _finish(self, node):
        node.idle_since, self.finished = self._clock.now, self.finished + 1
        if node.is_draining:
            node.supervisor.end("its work has ended")
        self._schedule()

    def has_work(self, node_id):
        return node_id in self.nodes and self.nodes[node_id].idle_since is None

    def register(self, supervisor):
        self.nodes[supervisor.id] = Raylet(supervisor, supervisor.spec.node.type, self._clock.now)
        self._schedule()

    def unregister(self, node_id):
        if node_id in self.nodes and not self.nodes[node_id].has_crashed:
            del self.nodes[node_id]

    def crash(self, node_id):
        self.nodes[node_id].has_crashed = True
        self._clock.after(_MISSED_HEARTBEATS_S, lambda: self.nodes.pop(node_id, None))

    def drain(self, node_id):
        if node := self.nodes.get(node_id):
            node.is_draining = True
            if node.idle_since:
                node.supervisor.end("the autoscaler drained it")
        return node is not None

    def mark_dead(self, node_ids):
        for node_id in self.live_nodes().keys() & node_ids:
            node = self.nodes.pop(node_id).supervisor
            node.host.judge.marked_dead(node)

    def live_nodes(self):
        if self._clock.now < self.silent_until:
            raise ConnectionError("the GCS does not answer")
        return {each: RayNode(node.type, node.is_draining) for each, node in self.nodes.items()}


@dataclass(eq=False)
class _Instance:
    type: str
    status: str  # requested, failed, allocated, running or stopping.
    id: str | None = None


@functools.lru_cache(256)
def _limits(text):
    types = yaml.load(text.partition("\ncluster_name")[0], yaml.CSafeLoader)["available_node_types"]
    return {name: entry["max_workers"] for name, entry in types.items()}


class Autoscaler:
    def __init__(self, clock, hosts, gcs, plan_path, judge, tick_s):
        self.process, self.provider = Process(clock), None
        self._gcs, self._judge, self._random = gcs, judge, clock.random
        self._instances, self._ever_managed = [], set()
        self._config = Path(plan_path.removesuffix(paths.PLAN_FILE) + paths.AUTOSCALER_FILE)
        access = Access(from_head=True, runtime=self.process, dial=dialler(hosts, self.process))
        self.process.spawn("the autoscaler", self._run, access, plan_path, tick_s)

    def _run(self, access, plan_path, tick_s):
        provider = AutoscalerNodes(Fleet(access), plan_path)
        provider.start(self._gcs)
        self.provider = provider
        while True:
            if self.process.now() >= self._gcs.silent_until:
                self._tick()
            self.process.sleep(self._random.choice([0.1, tick_s, tick_s]))  # It may tick early.

    def limits(self):
        return _limits(self._config.read_text())

    def _tick(self):
        """What it reads first is a little old by the time that it decides."""
        seen = {each: (n.type, n.idle_since, n.is_draining) for each, n in self._gcs.nodes.items()}
        self.process.sleep(self._random.uniform(0, 0.2))
        limits = self.limits()
        self.process.sleep(self._random.uniform(0, 0.2))
        self._sync(self.provider.matching({}), seen)
        for node_type, most in limits.items():
            self._scale(node_type, most, seen)

    def _sync(self, listed, seen):
        types = {}
        for node_id in listed:
            found = self.provider.find(node_id).node.tags
            if found[tags.TAG_RAY_NODE_KIND] == tags.NODE_KIND_WORKER:
                types[node_id] = found[tags.TAG_RAY_USER_NODE_TYPE]
        known = {each.id for each in self._instances}
        for node_id in (each for each in types if each not in known):
            asked = (e for e in self._instances if e.id is None and e.type == types[node_id])
            if not (instance := next(asked, None)):
                self._instances.append(instance := _Instance(types[node_id], ""))
            instance.status, instance.id = "allocated", node_id
        self._instances = [e for e in self._instances if e.id in types or e.status == "requested"]
        self._ever_managed.update(types)
        for node_id in (each for each in seen if each not in self._ever_managed):
            self._ever_managed.add(node_id)
            self._instances.append(_Instance(seen[node_id][0], "allocated", node_id))
        for instance in self._instances:
            if instance.id in seen and instance.status != "stopping":
                instance.status = "stopping" if seen[instance.id][2] else "running"
            elif instance.id not in seen and instance.status in ("running", "stopping"):
                self._terminate(instance)

    def _scale(self, node_type, most, seen):
        counted = [e for e in self._instances if e.type == node_type and e.status != "stopping"]
        self._random.shuffle(counted)
        counted.sort(key=lambda each: (each.id in seen, each.id in seen and not seen[each.id][1]))
        for instance in counted[: max(0, len(counted) - most)]:
            if instance.status == "running":
                instance.status = "stopping"
                if node := self._gcs.nodes.get(instance.id):
                    node.supervisor.end(f"Ray had more than its limit of {most} {node_type} nodes")
            else:
                self._terminate(instance)
        for instance in (each for each in counted if each.status == "running"):
            idle_since = seen[instance.id][1]
            is_idle = idle_since and self.process.now() > idle_since + _IDLE_S
            if is_idle and not self._gcs.has_work(instance.id):  # Or the raylet would decline.
                self._gcs.drain(instance.id)
        wanted = sum(each == node_type for each, _ in self._gcs.waiting)
        coming = sum(each.status in ("requested", "allocated") for each in counted)
        if (count := min(wanted - coming, most - len(counted))) > 0:
            asked = [_Instance(node_type, "requested") for _ in range(count)]
            self._instances += asked
            self.process.spawn("launching", self._launch, node_type, asked)

    def _terminate(self, instance):
        instance.status = "stopping"
        if instance.id:
            self._judge.terminated.add(instance.id)
            self.provider.terminate([instance.id])
        else:
            self._instances.remove(instance)

    def _launch(self, node_type, asked):
        self.process.sleep(self._random.uniform(0, 0.3))
        self._judge.requested += len(asked)
        given = {tags.TAG_RAY_NODE_KIND: "worker", tags.TAG_RAY_USER_NODE_TYPE: node_type}
        with contextlib.suppress(NodeLaunchException):
            self.provider.create(given, len(asked))
        for instance in asked:  # Any that the next tick lists is allocated all the same.
            instance.status = "failed" if instance.status == "requested" else instance.status

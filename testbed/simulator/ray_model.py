"""Ray, as far as it matters to a provider: work on nodes, and what the GCS says of both.

Where Ray's choice is a matter of chance, this one makes the worse: narrow work goes first.
"""

import collections
import functools
from dataclasses import dataclass, field

from ray_slots.model.demand import Activity, Bundle, Capacity, Demand, DemandKind, RayNode, RayState

_MISSED_HEARTBEATS_S = 430  # As `unreachable_timeout_s` has it by default.


@dataclass(eq=False)
class Work:
    resources: dict  # Of each of its bundles.
    seconds: float
    kind: str = "task"  # Or actor, or group.
    bundles: int = 1
    stores_s: float = 0  # How long its result is wanted.
    submitted_at: float = 0
    began_at: float | None = None
    is_done: bool = False
    slots: tuple = ()


@dataclass(eq=False)
class Raylet:
    supervisor: object
    type: str
    total: Capacity
    idle_since: float
    running: list = field(default_factory=list)  # Once for each bundle.
    stores_until: float = 0
    is_draining: bool = False
    has_crashed: bool = False

    @property
    def available(self):
        left = collections.Counter(self.total.resources)
        for work in self.running:
            left.subtract(work.resources)
        return left

    def room_for(self, work, resources=None):
        if self.is_draining or self.has_crashed:
            return 0
        if work.kind != "group" and self.supervisor.is_behind_barrier:
            return 0
        resources = resources or self.available
        return int(min(resources.get(name, 0) // each for name, each in work.resources.items()))


class Gcs:
    """With the methods of `ClusterState` and of `Evacuator`."""

    def __init__(self, clock, head):
        self.head, self.nodes, self.waiting = head, {}, []
        self.gpu_seconds = 0  # Of work that has begun.
        self.silent_until = 0
        self._clock = clock

    def submit(self, node_type, seconds, gpus=0, **more):
        resources = {"CPU": 1, **({node_type: 1} if node_type else {})}
        resources.update({"GPU": gpus} if gpus or not node_type else {})
        self.waiting.append(work := Work(resources, seconds, submitted_at=self._clock.now, **more))
        self.schedule()
        return work

    def schedule(self, new=None):
        old = [each for each in self.nodes.values() if each is not new]

        def order(work):
            has_queue = any(e.room_for(work, e.total.resources) for e in old)
            is_late = new is not None and has_queue and work.resources.get("GPU", 0) <= 1
            return not (new and work.kind == "group"), is_late, work.resources.get("GPU", 0)

        full = []
        for work in sorted(self.waiting, key=order):
            if (shape := (work.resources, work.bundles)) in full:
                continue
            nodes = sorted(self.nodes.values(), key=lambda each: -each.room_for(work))
            places = [each for each in nodes for _ in range(each.room_for(work))][: work.bundles]
            if len(places) == work.bundles:
                self._begin(work, places)
            else:
                full.append(shape)

    def _begin(self, work, places):
        self.waiting.remove(work)
        work.began_at, work.slots = self._clock.now, tuple(e.supervisor.slot for e in places)
        self.gpu_seconds += work.seconds * work.bundles * work.resources.get("GPU", 0)
        for node in places:
            node.running.append(work)
        self._clock.after(work.seconds, functools.partial(self._finish, work, places))

    def _finish(self, work, places):
        work.is_done = True
        for node in places:
            node.running.remove(work)
            node.stores_until = max(node.stores_until, self._clock.now + work.stores_s)
            node.idle_since = node.stores_until
            self._clock.after(work.stores_s, functools.partial(self._end_if_empty, node))
        self.schedule()

    def _activity(self, node):
        if node.running:
            return Activity.BUSY
        return Activity.STORING if node.stores_until > self._clock.now + 1e-6 else Activity.IDLE

    def _end_if_empty(self, node):
        if node.is_draining and self._activity(node) is Activity.IDLE and not node.has_crashed:
            node.supervisor.end("the autoscaler drained it")

    def has_work(self, node_id):
        return node_id in self.nodes and self._activity(self.nodes[node_id]) is not Activity.IDLE

    def register(self, supervisor):
        launch = supervisor.spec.launch
        shares = {"GPU": len(launch.slot.gpus), "CPU": launch.slot.cpus}
        total = Capacity({**launch.recipe.offer.resources, **shares}, launch.recipe.offer.labels)
        self.nodes[supervisor.id] = node = Raylet(supervisor, launch.type, total, self._clock.now)
        self.schedule(node)

    def leave(self, node_id):
        if node_id in self.nodes and not self.nodes[node_id].has_crashed:
            del self.nodes[node_id]

    def crash(self, node_id):
        self.nodes[node_id].has_crashed = True
        self._clock.after(_MISSED_HEARTBEATS_S, lambda: self.nodes.pop(node_id, None))

    def preempt(self, node_id):
        if node := self.nodes.get(node_id):
            node.is_draining = True
            self._end_if_empty(node)
        return node is not None

    def _answer(self):
        if self._clock.now < self.silent_until:
            raise ConnectionError("the GCS does not answer")

    def _reach(self, node_id):
        self._answer()
        node = self.nodes.get(node_id)
        return None if not node or node.has_crashed or node.supervisor.host.is_cut_off() else node

    def release(self, node_id, reason):
        return bool(self._reach(node_id)) and not self.has_work(node_id) and self.preempt(node_id)

    def drain(self, node_id, reason):
        node = self._reach(node_id)
        if node and any(each.kind != "task" for each in node.running):
            node.supervisor.host.judge.drained_with_actor(node.supervisor)
        return bool(node) and self.preempt(node_id)

    def evacuate(self, node_id, reason):
        node = self._reach(node_id)
        if not node or self._activity(node) is not Activity.STORING:
            return False
        node.is_draining, node.stores_until = True, 0
        node.supervisor.host.judge.terminated.add(node_id)
        return True

    def mark_dead(self, node_ids):
        for node_id in sorted(self.read().nodes.keys() & self.nodes.keys() & node_ids):
            node = self.nodes.pop(node_id).supervisor
            node.host.judge.marked_dead(node)

    def nodes_with_actors(self):
        self._answer()
        return {i for i, node in self.nodes.items() if any(e.kind != "task" for e in node.running)}

    def read(self):
        self._answer()
        nodes = {self.head: RayNode("head", id="head")}
        for i, node in self.nodes.items():
            nodes[i] = RayNode(
                *(node.type, node.is_draining, i, self._activity(node), node.available, node.total),
                idle_s=max(0, self._clock.now - node.idle_since),
                has_group=any(each.kind == "group" for each in node.running),
            )
        tasks, groups = collections.Counter(), []
        for work in self.waiting:
            bundle = Bundle(tuple(sorted(work.resources.items())))
            if work.kind == "group":
                name = f"{work.submitted_at} {work.seconds}"
                groups.append(Demand(DemandKind.GROUP, (bundle,) * work.bundles, 1, name))
            else:
                tasks[bundle] += 1
        return RayState(
            nodes, (*(Demand(DemandKind.TASKS, (b,), n) for b, n in tasks.items()), *groups)
        )

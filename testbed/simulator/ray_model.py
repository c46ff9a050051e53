"""Ray, as far as it matters to a provider: work on nodes, and what the GCS says of both.

Where Ray's choice is a matter of chance, this one makes the worse: narrow work goes first.
"""

import collections
import functools
import math
from dataclasses import dataclass, field

from ray_slots.config.reading import node_types
from ray_slots.controllers.drivers import Unmovable
from ray_slots.model import packing
from ray_slots.model.demand import (
    Activity,
    Actor,
    ActorRole,
    Bundle,
    Capacity,
    Condition,
    Demand,
    DemandKind,
    RayNode,
    RayState,
    Workers,
)
from ray_slots.ray_compat import installed

_MISSED_HEARTBEATS_S = 430  # As `unreachable_timeout_s` has it by default.
_ROLES = {
    "actor": ActorRole.WORK,
    "placeholder": ActorRole.PLACEHOLDER,
    "holder": ActorRole.HOLDER,
}


@dataclass(eq=False)
class Work:
    resources: dict  # Of each of its bundles.
    seconds: float
    kind: str = "task"  # Or actor, group, placeholder or holder.
    bundles: int = 1
    stores_s: float = 0  # How long its result is wanted.
    owns_s: float = 0  # How long what its worker owns is wanted, once it has ended.
    parent: object = None  # The work that has started it, and waits for it.
    submitted_at: float = 0
    began_at: float | None = None
    is_done: bool = False
    slots: tuple = ()
    gpus: tuple = ()  # Of its hosts.
    children: int = 0  # That have yet to end.
    finish: object = None  # Once its own time is over.
    labels: dict = field(default_factory=dict)  # That its node has to have.
    node: object = None
    is_reserved: bool = False  # It is placed as a group is.
    job: int = 0  # The number of the job whose runner it is.

    @functools.cached_property
    def too_narrow(self):
        """The values of the nodes' label that it keeps off, as a group made on a node does."""
        selector, *_ = packing.selectors([self.resources] * self.bundles, [{}] * self.bundles)
        values = selector.get(packing.NARROW_LABEL, "").strip("!in()")
        return tuple(sorted(values.split(","))) if values else ()


@dataclass(eq=False)
class Raylet:
    supervisor: object
    type: str
    total: Capacity
    idle_since: float
    running: list = field(default_factory=list)  # Once for each bundle.
    positions: dict = field(default_factory=dict)  # By work: how much it has of which GPUs.
    ordered: list = field(default_factory=list)  # Placeholders that have yet to start.
    stores_until: float = 0
    owns_until: float = 0
    is_draining: bool = False
    has_crashed: bool = False

    @property
    def available(self):
        left = collections.Counter(self.total.resources)
        for work in self.running:
            left.subtract(work.resources)
        return left

    def gpu_use(self, kinds=("task", "actor", "group", "placeholder", "holder")):
        used = collections.Counter()
        for work, positions in self.positions.items():
            used.update(positions if work.kind in kinds else {})
        return used

    def take_gpus(self, work):
        """The first that have room, as Ray does."""
        wanted, used = work.resources.get("GPU", 0), self.gpu_use()
        each = min(wanted, 1)
        roomy = [
            at for at in range(int(self.total.resources.get("GPU", 0))) if used[at] + each <= 1
        ]
        taken = dict.fromkeys(roomy[: math.ceil(wanted)], each)
        self.positions.setdefault(work, collections.Counter()).update(taken)
        return [self.supervisor.all_cards[at] for at in taken] if self.supervisor.all_cards else []

    def room_for(self, work, resources=None):
        if self.is_draining or self.has_crashed or work.labels.items() - self.total.labels.items():
            return 0
        if self.total.labels.get(packing.NARROW_LABEL) in work.too_narrow:
            return 0
        if work.kind != "group" and self.supervisor.is_behind_barrier:
            return 0
        resources = resources or self.available
        return int(min(resources.get(name, 0) // each for name, each in work.resources.items()))


class Gcs:
    """With the methods of `ClusterState` and of `Drivers`."""

    def __init__(self, clock, head):
        self.head, self.nodes, self.waiting = head, {}, []
        self.gpu_seconds = 0  # Of work that has begun.
        self.silent_until = 0
        self._clock = clock

    def submit(self, node_type, seconds, gpus=0, cpus=1, **more):
        resources = {"CPU": cpus, "GPU": gpus, **({node_type: 1} if node_type else {})}
        resources = {name: amount for name, amount in resources.items() if amount}
        self.waiting.append(work := Work(resources, seconds, submitted_at=self._clock.now, **more))
        if work.parent:
            work.parent.children += 1
        self.schedule()
        return work

    def schedule(self, new=None):
        old = [each for each in self.nodes.values() if each is not new]

        def order(work):
            has_queue = any(e.room_for(work, e.total.resources) for e in old)
            is_late = new is not None and has_queue and work.resources.get("GPU", 0) <= 1
            if work.is_reserved:
                return (-1 if new else 2), False, 0
            return not (new and work.kind == "group"), is_late, work.resources.get("GPU", 0)

        # A placeholder comes after the tasks and actors that wait, and before the groups.
        ordered = sorted(self.waiting, key=order)
        closing = [node for node in self.nodes.values() if node.ordered]
        if closing:
            self._place([work for work in ordered if work.kind != "group"])
            for node in closing:
                self._start_placeholders(node)
        self._place([work for work in ordered if work.began_at is None])

    def _start_placeholders(self, node):
        for work in node.ordered.copy():
            if not node.is_draining and node.available["GPU"] >= work.resources["GPU"]:
                node.ordered.remove(work)
                node.running.append(work)
                node.take_gpus(work)
                work.began_at = self._clock.now + self._clock.random.uniform(0, 0.3)

    def _place(self, ordered):
        full = []
        for work in ordered:
            if (shape := (work.resources, work.bundles, work.labels)) in full:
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
            cards = node.take_gpus(work)
            work.gpus += tuple(card.index for card in cards)
            node.supervisor.host.judge.working(node.supervisor, cards)
        work.node = places[0]
        if work.kind != "holder":
            self._clock.after(work.seconds, functools.partial(self._finish, work, places))

    def end(self, work):
        """As its owner may, whether it waits or runs."""
        if work in self.waiting:
            self.waiting.remove(work)
        elif work.node and not work.is_done:
            self._finish(work, [work.node])

    def _finish(self, work, places):
        if work.children:
            work.finish = functools.partial(self._finish, work, places)
            return
        work.is_done = True
        for node in places:
            node.running.remove(work)
            node.positions.pop(work, None)
            node.stores_until = max(node.stores_until, self._clock.now + work.stores_s)
            node.owns_until = max(node.owns_until, self._clock.now + work.owns_s)
            node.idle_since = node.stores_until
            self._clock.after(work.stores_s, functools.partial(self._end_if_empty, node))
        if work.parent:
            work.parent.children -= 1
            if work.parent.finish:
                work.parent.finish()
        self.schedule()

    def _activity(self, node):
        if node.running:
            return Activity.BUSY
        return Activity.STORING if node.stores_until > self._clock.now + 1e-6 else Activity.IDLE

    def _end_if_empty(self, node):
        if node.is_draining and self._activity(node) is Activity.IDLE and not node.has_crashed:
            node.supervisor.end("the autoscaler drained it")

    def has_work(self, node_id):
        """Whether anything would be lost with it."""
        node = self.nodes.get(node_id)
        is_wanted = node and max(node.stores_until, node.owns_until) > self._clock.now + 1e-6
        return bool(
            is_wanted or (node and any(each.kind != "placeholder" for each in node.running))
        )

    def register(self, supervisor):
        launch = supervisor.spec.launch
        shares = {"GPU": len(launch.slot.gpus), "CPU": launch.slot.cpus}
        model = installed.accelerator_type([gpu.name for gpu in supervisor.spec.gpus])
        shares.update(node_types.of_model(model).resources)
        resources = {
            name: n for name, n in {**launch.recipe.offer.resources, **shares}.items() if n
        }
        total = Capacity(resources, launch.recipe.offer.labels)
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
        node = self._reach(node_id)
        return bool(node) and self._activity(node) is Activity.IDLE and self.preempt(node_id)

    def drain(self, node_id, reason):
        node = self._reach(node_id)
        if node and any(each.kind == "group" for each in node.running):
            node.supervisor.host.judge.drained_with_group(node.supervisor)
        return bool(node) and self.preempt(node_id)

    def place(self, node_id, gpus):
        def arrive():
            if not (node := self.nodes.get(node_id)):
                return
            have = [each for each in (*node.running, *node.ordered) if each.kind == "placeholder"]
            lacking = max(1, gpus) - sum(each.resources["GPU"] == min(gpus, 1) for each in have)
            node.ordered += [Work({"GPU": min(gpus, 1)}, 0, "placeholder") for _ in range(lacking)]
            self.schedule()

        self._clock.after(self._clock.random.uniform(0, 0.3), arrive)

    def kill(self, actor_id):
        self._answer()
        for node in list(self.nodes.values()):
            for works in (node.running, node.ordered):
                for work in [each for each in works if str(id(each)) == actor_id]:
                    works.remove(work)
                    node.positions.pop(work, None)
                    self._end_if_empty(node)

    def evacuate(self, node_id):
        if not (node := self._reach(node_id)):
            raise Unmovable("its host is cut off")
        node.stores_until = 0
        node.supervisor.host.judge.terminated.add(node_id)

    def workers(self, own, with_tasks=False):
        if not (node := self._reach(own.id)):
            raise ConnectionError("the raylet does not answer")
        unplaced = (work for work in self.waiting if with_tasks and work.parent in node.running)
        return Workers(
            gpu_use=node.gpu_use(("task", "actor", "placeholder", "holder")),
            has_task=any(work.kind == "task" for work in node.running),
            has_owner=node.owns_until > self._clock.now or any(e.children for e in node.running),
            unplaced_tasks=frozenset(str(id(work)) for work in unplaced),
        )

    def mark_dead(self, node_ids):
        for node_id in sorted(self.read().nodes.keys() & self.nodes.keys() & node_ids):
            node = self.nodes.pop(node_id).supervisor
            node.host.judge.marked_dead(node)

    def actors(self):
        self._answer()
        found = [self._actor(work, "") for work in self.waiting if work.kind == "actor"]
        for node_id, node in self.nodes.items():
            works = (e for e in (*node.running, *node.ordered) if e.kind in _ROLES)
            found += [self._actor(work, node_id, node.positions.get(work, ())) for work in works]
        return found

    def _actor(self, work, node_id, positions=()):
        is_alive = work.began_at is not None and work.began_at <= self._clock.now
        return Actor(
            id=str(id(work)),
            node=node_id,
            role=_ROLES[work.kind],
            is_alive=is_alive,
            uses_the_slot=any(n for name, n in work.resources.items() if name != "CPU"),
            gpu_positions=tuple(positions) if is_alive else (),
        )

    def read(self):
        self._answer()
        nodes = {self.head: RayNode("head", id="head")}
        for i, node in self.nodes.items():
            nodes[i] = RayNode(
                *(node.type, node.is_draining, i, self._activity(node), node.available, node.total),
                idle_s=max(0, self._clock.now - node.idle_since),
                has_group=any(each.kind == "group" for each in node.running),
                has_holder=any(each.kind == "holder" for each in node.running),
                jobs=tuple(each.job for each in node.running if each.job),
                has_objects=node.stores_until > self._clock.now + 1e-6,
            )
        tasks, groups = collections.Counter(), []
        for work in self.waiting:
            bundle = Bundle(tuple(sorted(work.resources.items())))
            if work.too_narrow:
                bundle = bundle.narrowed(Condition(packing.NARROW_LABEL, work.too_narrow, False))
            if work.kind == "group":
                groups.append(Demand(DemandKind.GROUP, (bundle,) * work.bundles))
            elif work.kind != "holder" and not work.job:
                tasks[bundle] += 1
        return RayState(
            nodes, (*(Demand(DemandKind.TASKS, (b,), n) for b, n in tasks.items()), *groups)
        )

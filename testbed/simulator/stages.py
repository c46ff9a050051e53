"""Stages on a virtual clock: the real pool, policy and lanes, with stand-ins for all that does I/O.

Messages take a random time, and each line keeps their order. Services crash, nodes die, slots are
drained, Ray has work of its own, and the controller is restarted from what it has written down.
"""

import collections
import heapq
import itertools
import json
import random
from dataclasses import dataclass, field, replace

from ray_slots.model.door import DoorReport, DoorStage
from ray_slots.model.instances import HolderReport, ServiceReport
from ray_slots.model.pool import PoolState, SlotFacts, Surroundings
from ray_slots.model.spec import Http, Policy, Stage
from ray_slots.policy.dispatch import Lane, Unavailable
from ray_slots.protocol.codec import decode, encode
from ray_slots.stages import reports
from ray_slots.stages.pool import Pool

NODE_S, START_S, STOP_S, ROUND_S = 1.0, 0.5, 0.1, 0.2


def stage(name, slot_type="worker", share=1, job_id="", **scale):
    policy = Policy(**{"min": 0, "cooldown_s": 3600, **scale})
    return Stage(
        name, route=name, policy=policy, slot_type=slot_type, gpu_share=share, job_id=job_id
    )


@dataclass(eq=False)
class Request:
    stage: str
    seconds: float
    came_at: float
    job: str = ""
    sent_to: list = field(default_factory=list)
    began_at: float | None = None
    ended_at: float | None = None
    outcome: str = ""
    then: object = None


@dataclass(eq=False)
class Service:
    wish: object
    report: ServiceReport
    is_up: bool = False
    is_stopping: bool = False
    free_at: float = 0  # It works on one request at a time.
    requests: dict = field(default_factory=dict)


@dataclass(eq=False)
class Slot:
    name: str
    types: tuple
    node: str | None = None
    node_type: str | None = None
    is_ending: bool = False
    ray_until: float = 0
    holder: HolderReport | None = None
    drain_by: float | None = None
    services: dict = field(default_factory=dict)


class World:
    def __init__(self, stages, slots, seed=0, are_alike=True):
        """`slots` has each one's types."""
        self.random, self.now, self.are_alike = random.Random(seed), 0.0, are_alike
        self.stages = {each.command: each for each in stages}
        self.slots = {f"h/{n}": Slot(f"h/{n}", tuple(types)) for n, types in enumerate(slots)}
        self.requests, self.log, self.faults, self.starts = [], [], [], collections.Counter()
        self.broken = set()  # Pairs of a stage and a slot on which it crashes.
        self.unreachable = set()
        self.ray_waiting, self._held, self.version = [], [], "v1"
        self.lanes, self._door_serial, self._reported = {}, 0, None
        self._events, self._numbers, self._lines = [], itertools.count(), {}
        self._stored, self._told, self._table, self._launching = None, {}, None, set()
        self.pool = None
        self.start_controller()
        self._every(ROUND_S, self._round)
        self._every(0.1, self._door_tick)

    # Time.

    def after(self, seconds, work, *given):
        heapq.heappush(self._events, (self.now + seconds, next(self._numbers), work, given))

    def _every(self, seconds, work):
        work()
        self.after(seconds, self._every, seconds, work)

    def _send(self, line, work, *given):
        at = max(self._lines.get(line, 0), self.now + self.random.uniform(0.001, 0.02))
        self._lines[line] = at + 1e-6
        self.after(at - self.now, work, *given)

    def run(self, seconds):
        end = self.now + seconds
        while self._events[0][0] <= end:
            self.now, _, work, given = heapq.heappop(self._events)
            work(*given)
        self.now = end
        assert not self.faults, "\n".join([*self.log[-30:], *self.faults])

    # The controller.

    def start_controller(self):
        state = decode(PoolState, json.loads(self._stored)) if self._stored else PoolState()
        self.pool = Pool(state, lambda: f"i{next(self._numbers)}", self._note)
        self._told, self._table = {}, None
        living = {slot.holder.id for slot in self.slots.values() if slot.holder}
        for each in {each.id for each in state.holders.values()} - living:
            self.pool.lose_holder(each, "it has gone", self.now)
        for slot in self.slots.values():
            self._report(slot)
        self._round()

    def kill_controller(self, for_s):
        if self.pool:
            self.pool = None
            self.after(for_s, self.start_controller)

    def _note(self, text):
        self.log.append(f"{self.now:.2f} {text.strip()}")

    def _to_controller(self, line, event):
        def arrive(pool):
            if pool and pool is self.pool:
                event(pool)
                self.step()

        self._send(line, arrive, self.pool)

    def _facts(self, slot, rank):
        is_free = not (slot.node or slot.drain_by)
        is_idle = bool(
            slot.node and not (slot.holder or slot.is_ending or slot.ray_until > self.now)
        )
        return SlotFacts(
            *(slot.name, dict.fromkeys(slot.types, None if is_free else "taken"), rank),
            *(slot.node, slot.node_type, slot.types if self.are_alike else ()),
            versions=dict.fromkeys(slot.types, self.version),
            fits_a_holder=is_idle and not slot.drain_by,
            is_idle=is_idle and not slot.drain_by,
            is_ending=slot.is_ending,
            is_unreachable=slot.name in self.unreachable,
        )

    def _held_for_ray(self):
        """As the scheduler does: a slot with no holder, or else one whose instances are idle."""
        idle = self.pool.plan.idle_slots
        slots = [e for e in self.slots.values() if e.name in idle or not e.holder]
        slots.sort(key=lambda each: (each.name not in self._held, bool(each.holder)))
        self._held = []
        for kind, _, _ in self.ray_waiting:
            fitting = (e.name for e in slots if kind in e.types and e.ray_until <= self.now)
            for slot in [self.slots[each] for each in fitting if each not in self._held][:1]:
                self._held.append(slot.name)
                if slot.node_type not in (None, kind) and not slot.holder:
                    self._end_node(slot, slot.node)
        return self._held

    def _round(self):
        self._run_ray()
        if self.pool:
            slots = {s.name: self._facts(s, rank) for rank, s in enumerate(self.slots.values())}
            for name in self._held_for_ray():
                slots[name] = replace(slots[name], wanted_by="waiting Ray work")
            self.pool.see(Surroundings(dict(self.stages), slots=slots))
            self.step()

    def step(self):
        pool, serial = self.pool, self.pool.state.serial
        pool.step(self.now)
        if pool.state.serial != serial or self._table is None:
            self._stored = json.dumps(encode(pool.state))
        if self._table != (table := reports.door_table(pool, Http(), "", self.now)):
            self._table = table
            self._send("table", self._configure_door, table)
        for name, holder in pool.state.holders.items():
            wishes, awaited = pool.wishes(name), pool.awaited_serial(name)
            if self._told.get(holder.id) != (wishes, awaited):
                self._told[holder.id] = wishes, awaited
                self._send(name, self._want, self.slots[name], holder.id, pool.state.serial, wishes)
        while pool.releases:
            self._end_node(self.slots[(holder := pool.releases.pop()).slot], holder.node_id)
        while pool.idle_nodes:
            node = pool.idle_nodes.pop()
            for slot in self.slots.values():
                if slot.ray_until <= self.now:
                    self._end_node(slot, node)
        for name, slot_type in pool.orders.items():
            if name not in self._launching:
                self._launching.add(name)
                self.after(NODE_S, self._place_holder, name, slot_type)
        shares = collections.Counter()
        for each in pool.members(None):
            shares[each.slot] += each.share
        self.faults += [
            f"{name} is promised twice" for name, sum_ in shares.items() if sum_ > 1.001
        ]

    # Ray and the hosts.

    def _can_take(self, slot, slot_type):
        is_idle = not (slot.holder or slot.is_ending or slot.drain_by or slot.ray_until > self.now)
        return is_idle and slot_type in slot.types and slot.node_type in (None, slot_type)

    def _take(self, slot, slot_type):
        if not slot.node:
            slot.node, slot.node_type = f"n{next(self._numbers)}", slot_type
            slot.version = self.version

    def _place_holder(self, name, slot_type):
        self._launching.discard(name)
        orders = self.pool.orders if self.pool else {}
        # Ray prefers a node that is up to the slot that was meant.
        idle = [s for s in self.slots.values() if s.node and self._can_take(s, slot_type)]
        slot = self.random.choice(idle or [self.slots[name]])
        if self._can_take(slot, slot_type) and orders.get(name) == slot_type:
            self._take(slot, slot_type)
            key = f"holder{next(self._numbers)}"
            slot.holder = HolderReport(key, slot.name, slot.node, slot_type, version=slot.version)
            self._report(slot)

    def ask_ray(self, slot_type, seconds):
        self.ray_waiting.append((slot_type, seconds, self.now))

    def _run_ray(self):
        promised = self.pool.orders if self.pool else {}
        for work in list(self.ray_waiting):
            free = (s for s in self.slots.values() if s.node or s.name not in promised)
            if slot := next((s for s in free if self._can_take(s, work[0])), None):
                self._take(slot, work[0])
                slot.ray_until = self.now + work[1]
                self.ray_waiting.remove(work)
        for slot in self.slots.values():
            if slot.drain_by and self.now > slot.drain_by:
                self.kill_node(slot)
            elif slot.drain_by:
                self._report(slot)
            elif slot.node and not slot.holder and self.now > slot.ray_until + 300:
                self._end_node(slot, slot.node)

    def _end_node(self, slot, node):
        def ended():
            slot.node, slot.node_type, slot.is_ending, slot.drain_by = None, None, False, None

        if slot.node == node and not slot.is_ending:
            if any(each.requests for each in slot.services.values()):
                self.faults.append(f"{slot.name} was given back with a request on it")
            slot.holder, slot.services, slot.is_ending = None, {}, True
            self.after(0.3, ended)

    def kill_node(self, slot):
        for service in slot.services.values():
            self._break(service)
        if holder := slot.holder:
            self._to_controller(slot, lambda pool: pool.lose_holder(holder.id, "died", self.now))
        self._end_node(slot, slot.node)
        slot.drain_by = None if not slot.node else slot.drain_by

    def _report(self, slot):
        if slot.holder:
            left_s = slot.drain_by and slot.drain_by - self.now
            services = tuple(each.report for each in slot.services.values())
            report = slot.holder = replace(slot.holder, services=services, drain_s=left_s)
            self._to_controller(slot, lambda pool: pool.hear_holder(report, self.now))

    def _want(self, slot, holder_id, serial, wishes):
        if not (slot.holder and slot.holder.id == holder_id and serial >= slot.holder.serial):
            return
        slot.holder, wanted = (
            replace(slot.holder, serial=serial),
            {each.id: each for each in wishes},
        )
        for key, service in slot.services.items():
            if key not in wanted and not service.is_stopping:
                if service.requests:
                    self.faults.append(f"{key} was stopped with a request on it")
                service.is_up, service.is_stopping = False, True
                self.after(STOP_S, self._stopped, slot, key)
        for key, wish in wanted.items():
            if key not in slot.services or slot.services[key].wish.attempt != wish.attempt:
                slot.services[key] = service = Service(wish, ServiceReport(wish))
                self.starts[wish.name] += 1
                self.after(START_S, self._started, slot, service)
        if sum(each.wish.share for each in slot.services.values()) > 1.001:
            self.faults.append(f"{slot.name} runs more than fits")
        self._report(slot)

    def _stopped(self, slot, key):
        slot.services.pop(key, None)
        self._report(slot)

    def _started(self, slot, service):
        if service in slot.services.values() and not service.is_stopping:
            service.is_up = True
            service.report = replace(service.report, address=f"{slot.name}:{service.wish.id}")
            self._report(slot)
            if (service.wish.name, slot.name) in self.broken:
                self.after(0.2, self.crash, slot, service)

    def _break(self, service):
        service.is_up = False
        for request, backend in list(service.requests.items()):
            self._answer(service, request, backend, "broken")

    def crash(self, slot, service):
        if service.is_up:
            self._break(service)
            service.report = replace(service.report, failure="the service exited with 1")
            self._report(slot)

    # The door.

    def _configure_door(self, table):
        self._door_serial, self._reported = table.serial, None
        stages = {each.name: each for each in table.stages}
        for name in {*stages, *self.lanes}:
            found = stages.get(name) or DoorStage(name, refusal="removed")
            self.lanes.setdefault(name, Lane(found)).stage = found
        self._door_tick()

    def _door_tick(self):
        for name in sorted(self.lanes):
            for request, outcome in self.lanes[name].advance(self.now):
                self._dispatch(request, outcome)
        counts = {name: lane.take_counts(self.now) for name, lane in self.lanes.items()}
        if self._reported != (report := DoorReport(self._door_serial, counts)):
            self._reported = report
            self._to_controller("counts", lambda pool: pool.hear_door(report, self.now))

    def request(self, name, seconds=0.05, job="", then=None):
        self.requests.append(request := Request(name, seconds, self.now, job, then=then))
        self._arrive(request)
        return request

    def _arrive(self, request):
        try:
            outcome = self.lanes[request.stage].arrive(
                request, request.job, request.came_at, self.now
            )
        except Unavailable as cause:
            outcome = cause
        if outcome:
            self._dispatch(request, outcome)

    def _dispatch(self, request, backend):
        lane = self.lanes[request.stage]
        if isinstance(backend, Unavailable):
            return self._end(request, f"503 {backend}")
        service = self.slots[backend.slot].services.get(backend.id)
        if not (service and service.is_up):
            lane.release(backend, self.now, was_refused=True)
            return self._arrive(request)
        request.sent_to.append(backend.id)
        service.requests[request] = backend
        if len(service.requests) > (lane.stage.max_requests or len(service.requests)):
            self.faults.append(f"{backend.id} has more than `max_requests`")
        request.began_at = max(self.now, service.free_at)
        service.free_at = request.began_at + request.seconds
        self.after(service.free_at - self.now, self._answer, service, request, backend, "200")

    def _answer(self, service, request, backend, outcome):
        if service.requests.pop(request, None):
            lane = self.lanes[request.stage]
            if request.job and outcome == "200":
                lane.note_job(request.job, backend, self.now)
            lane.release(backend, self.now)
            self._end(request, outcome)
            self.after(0.001, self._door_tick)

    def _end(self, request, outcome):
        if request.outcome or len(request.sent_to) > 1:
            self.faults.append(f"a request to {request.stage} was sent or answered twice")
        request.outcome, request.ended_at = outcome, self.now
        if request.then:
            self.after(0.001, request.then)

    def keep_asking(self, name, seconds, until_s):
        """A client that sends each request when the last has been answered."""
        if self.now < until_s:
            self.request(name, seconds, then=lambda: self.keep_asking(name, seconds, until_s))

    def running(self):
        found = ((s.name, e) for s in self.slots.values() for e in s.services.values() if e.is_up)
        return sorted((each.wish.name, slot) for slot, each in found)


def episode(seed):
    """Three minutes of traffic. One in two has faults, and the others have bounds on waiting."""
    chance, is_calm = random.Random(seed), seed % 2 == 0
    slots = [chance.choice([["a"], ["a", "b"]]) for _ in range(chance.randint(0, 2))] + [["a", "b"]]
    stages = [
        stage(
            f"s{n}",
            chance.choice("aab"),
            chance.choice([1, 1, 0.5, 0.25]),
            turn_s=3,
            max=chance.choice([1, 3]),
            max_requests=chance.choice([0, 1, 4]),
            cooldown_s=chance.choice([2, 3600]),
        )
        for n in range(chance.randint(2, 5))
    ]
    world = World(stages, slots, seed, are_alike=chance.random() < 0.5)
    world.run(0.1)
    for each in stages:
        if chance.random() < 0.4:
            world.after(chance.uniform(0, 60), world.keep_asking, each.command, 0.3, 120)
    for _ in range(150):
        world.run(chance.expovariate(1 / 0.8))
        name, slot = chance.choice(stages).command, chance.choice(list(world.slots.values()))
        fault = chance.randrange(25 if is_calm else 40)
        if fault < 24 or fault > 33:
            world.request(name, chance.uniform(0.01, 0.3))
        elif fault == 24:
            world.kill_controller(0.5 if is_calm else chance.uniform(0.1, 8))
        elif fault < 27 and slot.services:
            world.crash(slot, chance.choice(list(slot.services.values())))
        elif fault == 27:
            world.kill_node(slot)
        elif fault == 28 and slot.holder:
            slot.drain_by = slot.drain_by or world.now + 20
        elif fault in (29, 30):
            world.ask_ray(chance.choice(slot.types), 3)
        elif fault == 31:
            world.version = f"v{world.now}"
        elif fault == 32 and world.pool:
            world.pool.restart(name)
        elif fault == 33:
            world.kill_controller(0.1)
    world.run(150)
    story = "\n".join([f"seed {seed}", *world.log[-40:]])
    assert all(each.outcome for each in world.requests), f"a request was lost\n{story}"
    assert not world.ray_waiting, f"Ray's work waits beside idle instances\n{story}"
    if is_calm:
        # Each other stage may have a turn, finish what it holds, and be swapped for a new node.
        bound_s = len(stages) * (3 + 1.5 + NODE_S + START_S + 1.5)
        for each in world.requests:
            assert each.outcome == "200", f"{each}\n{story}"
        longest = _longest_wait(world.requests)
        assert longest < bound_s, f"a stage was not served for {longest:.1f} s\n{story}"
    return world


def _longest_wait(requests):
    """For which a stage had a request, and none was begun."""
    longest, begun = 0, {}
    for each in sorted(requests, key=lambda each: each.began_at):
        longest = max(longest, each.began_at - max(each.came_at, begun.get(each.stage, 0)))
        begun[each.stage] = each.began_at
    return longest

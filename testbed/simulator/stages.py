"""A simulated cluster's stages: the real pool, with stand-ins for its controller and its holders.

Messages take a random time, and each line keeps their order.
"""

import collections
import functools
import itertools
import json
from dataclasses import dataclass, field, replace

from ray_slots.model.instances import HolderReport, ServiceReport
from ray_slots.model.pool import PoolState, Surroundings
from ray_slots.model.spec import Http, Policy, Stage
from ray_slots.protocol import paths, plan
from ray_slots.protocol.codec import decode, encode
from ray_slots.stages import reports
from ray_slots.stages.pool import Pool
from testbed.simulator.door import Service, SimulatedDoor

START_S, STOP_S, ROUND_S = 0.5, 0.1, 0.2


def stage(name, slot_type="worker", share=1, job_id="", **scale):
    policy = Policy(**{"min": 0, **scale})
    return Stage(
        name, route=name, policy=policy, slot_type=slot_type, gpu_share=share, job_id=job_id
    )


@dataclass(eq=False)
class Holder:
    id: str
    work: object
    report: HolderReport | None = None  # Once Ray has placed it.
    services: dict = field(default_factory=dict)


class SimulatedStages:
    def __init__(self, cluster, stages, round_s=ROUND_S):
        self.stages = {each.command: each for each in stages}
        # Of the services, by stage:
        self.start_s = collections.defaultdict(lambda: START_S)
        self.at_once = collections.defaultdict(lambda: 1)
        self.log, self.starts = [], collections.Counter()
        self.broken = set()  # Pairs of a stage and a slot on which it crashes.
        self.pipelines, self.pool = {}, None
        self._cluster, self._clock, self._gcs = cluster, cluster.clock, cluster.gcs
        self._faults = cluster.judge.violations
        self.door = SimulatedDoor(self._clock, self._service, self._hear_door, self._faults)
        self._holders, self._numbers, self._lines = {}, itertools.count(), {}
        self._stored, self._told, self._table, self._scheduler = None, {}, None, None
        self._needs = self._edition = self._revision = None
        self.follow_plan()
        self.start_controller()
        self._every(round_s, self._round)
        self._every(round_s / 2, self.door.tick)

    @property
    def now(self):
        return self._clock.now

    def _every(self, seconds, work):
        work()
        self._clock.after(seconds, lambda: self._every(seconds, work))

    def _send(self, line, work, *given):
        at = max(self._lines.get(line, 0), self.now + self._clock.random.uniform(0.001, 0.02))
        self._lines[line] = at + 1e-6
        self._clock.after(at - self.now, functools.partial(work, *given))

    # The controller.

    def follow_plan(self):
        self._edition = plan.read(f"{self._cluster.folder}/{paths.PLAN_FILE}").edition

    def start_controller(self):
        state = decode(PoolState, json.loads(self._stored)) if self._stored else PoolState()
        self.pool = Pool(state, lambda: f"i{next(self._numbers)}", self._note)
        self._told, self._table, self._scheduler = {}, None, None
        for each in {each.id for each in state.holders.values()} - self._holders.keys():
            self.pool.lose_holder(each, "it has gone", self.now)
        for holder in self._holders.values():
            self._report(holder)
        self._round()

    def kill_controller(self, for_s):
        if self.pool:
            self.pool = None
            if self._scheduler:
                self._send("needs", self._scheduler.stages.hear, None)
            self._clock.after(for_s, self.start_controller)

    def _note(self, text):
        self.log.append(f"{self.now:.2f} {text.strip()}")

    def _to_controller(self, line, event):
        def arrive(pool):
            if pool and pool is self.pool:
                event(pool)
                self._step()

        self._send(line, arrive, self.pool)

    def _hear_door(self, report):
        self._to_controller("counts", lambda pool: pool.hear_door(report, self.now))

    def _hear_scheduler(self, orders):
        if orders != self._orders:
            self._orders = orders
            self._to_controller("orders", lambda pool: pool.hear_scheduler(orders))

    def _round(self):
        for holder in list(self._holders.values()):
            self._look_at(holder)
        if not self.pool:
            return
        if (scheduler := self._cluster.autoscaler.scheduling) is not self._scheduler:
            self._scheduler, self._needs, self._orders = scheduler, None, None
            if scheduler:
                scheduler.stages.send = self._hear_scheduler
        self.pool.see(
            Surroundings(dict(self.stages), edition=self._edition, pipelines=dict(self.pipelines))
        )
        self._step()

    def _step(self):
        pool = self.pool
        pool.step(self.now)
        if self._revision != pool.revision:
            self._revision = pool.revision
            self._stored = json.dumps(encode(pool.state))
        if self._scheduler and self._needs != (needs := pool.needs()):
            self._needs = needs
            self._send("needs", self._scheduler.stages.hear, needs)
        if self._table != (table := reports.door_table(pool, Http(), "", self.now)):
            self._table = table
            self._send("table", self.door.configure, table)
        for name, holder in pool.state.holders.items():
            wishes, awaited = pool.wishes(name), pool.awaited_serial(name)
            if self._told.get(holder.id) != (wishes, awaited):
                self._told[holder.id] = wishes, awaited
                self._send(name, self._want, holder.id, pool.state.serial, wishes)
        while pool.releases:
            self._release(pool.releases.pop())
        self._order_holders()
        shares = collections.Counter()
        for each in pool.members(None):
            shares[each.slot] += each.share
        self._faults += [f"{name} is promised twice" for name, n in shares.items() if n > 1.001]

    # Holders.

    def _order_holders(self):
        lacking = [
            (dict(bundle.resources), {each.label: each.values[0] for each in bundle.selectors[0]})
            for bundle in self.pool.lacking_holders
        ]
        for holder in [each for each in self._holders.values() if not each.report]:
            order = next((each for each in lacking if each[1] == holder.work.labels), None)
            if order and order[0].keys() >= holder.work.resources.keys():
                lacking.remove(order)
            elif self.pool.knows_slots:
                self._gcs.end(self._holders.pop(holder.id).work)
        for resources, labels in lacking:
            slot_type = next(name for name in resources if name != "GPU" and ":" not in name)
            gpus = resources.get("GPU", 0)
            more = {"labels": labels, "is_reserved": self.pool.orders.has_rivals}
            work = self._gcs.submit(slot_type, 0, gpus, cpus=0, kind="holder", **more)
            key = f"holder{next(self._numbers)}"
            self._holders[key] = Holder(key, work)

    def _release(self, report):
        if holder := self._holders.pop(report.id, None):
            if any(each.requests for each in holder.services.values()):
                self._faults.append(f"{report.slot} was given back with a request on it")
            self._gcs.end(holder.work)
            self._clock.after(0.1, lambda: self._give_back(report.node_id))

    def _give_back(self, node_id):
        if self.now >= self._gcs.silent_until:
            self._gcs.release(node_id, "its instance was reclaimed")

    def _look_at(self, holder):
        node = holder.work.node
        if node is None:
            return
        supervisor = node.supervisor
        if supervisor.ending or node.has_crashed:
            del self._holders[holder.id]
            for service in holder.services.values():
                self.door.break_requests(service)
            self._to_controller(holder, lambda pool: pool.lose_holder(holder.id, "died", self.now))
        elif not holder.report:
            version = supervisor.spec.launch.recipe.version
            place = holder.id, supervisor.slot, supervisor.id, node.type
            holder.report = HolderReport(*place, version=version)
            self._report(holder)
        elif supervisor.drain_by:
            self._report(holder)

    def _report(self, holder):
        if holder.report and holder.id in self._holders:
            drain_by = holder.work.node.supervisor.drain_by
            services = tuple(each.report for each in holder.services.values())
            left_s = drain_by and drain_by - self.now
            report = holder.report = replace(holder.report, services=services, drain_s=left_s)
            self._to_controller(holder, lambda pool: pool.hear_holder(report, self.now))

    def _want(self, holder_id, serial, wishes):
        holder = self._holders.get(holder_id)
        if not (holder and serial >= holder.report.serial):
            return
        holder.report = replace(holder.report, serial=serial)
        wanted = {each.id: each for each in wishes.services}
        for key, service in holder.services.items():
            if key not in wanted and not service.is_stopping:
                if service.requests:
                    self._faults.append(f"{key} was stopped with a request on it")
                service.is_up, service.is_stopping = False, True
                self._clock.after(STOP_S, functools.partial(self._stopped, holder, key))
        for key, wish in wanted.items():
            if key not in holder.services or holder.services[key].wish.attempt != wish.attempt:
                service = Service(wish, ServiceReport(wish), free_at=[0] * self.at_once[wish.name])
                holder.services[key] = service
                self.starts[wish.name] += 1
                started = functools.partial(self._started, holder, service)
                self._clock.after(self.start_s[wish.name], started)
        if sum(each.wish.share for each in holder.services.values()) > 1.001:
            self._faults.append(f"{holder.report.slot} runs more than fits")
        self._report(holder)

    def _stopped(self, holder, key):
        holder.services.pop(key, None)
        self._report(holder)

    def _started(self, holder, service):
        slot = holder.report.slot
        is_wanted = service in holder.services.values() and not service.is_stopping
        if is_wanted and holder.id in self._holders:
            service.is_up = True
            service.report = replace(service.report, address=f"{slot}:{service.wish.id}")
            self._report(holder)
            if (service.wish.name, slot) in self.broken:
                self._clock.after(0.2, lambda: self.crash(holder, service))

    def crash(self, holder, service):
        if service.is_up:
            self.door.break_requests(service)
            service.report = replace(service.report, failure="the service exited with 1")
            self._report(holder)

    @property
    def holders(self):
        """By slot."""
        return {each.report.slot: each for each in self._holders.values() if each.report}

    def _service(self, backend):
        holder = self.holders.get(backend.slot)
        return holder and holder.services.get(backend.id)

    def running(self):
        found = ((slot, e) for slot, each in self.holders.items() for e in each.services.values())
        return sorted((each.wish.name, slot) for slot, each in found if each.is_up)

"""The roster, kept to what the stages' plan and the scheduler say.

It has no clock, thread or link: its caller passes the time in, and carries out what it says.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import replace

from ray_slots.model.demand import Bundle
from ray_slots.model.door import DoorReport
from ray_slots.model.instances import Instance, Step
from ray_slots.model.placing import Footprint, Resident, StageNeeds, StageOrders, Want
from ray_slots.model.pool import PoolState, StageRecord, Surroundings
from ray_slots.model.spec import Stage
from ray_slots.policy import concurrency, demand, durations, giving_way, instances, stage_plan
from ray_slots.stages.roster import Roster

_SHORTAGE_S = 1.0  # A slot that has just been given back takes a moment to be seen free.
_LEAST_AVERAGED_S = 2.0
_MOST_ROUNDS = 8  # In one step. What is left waits for the next.


def _footprint(stage: Stage, record: StageRecord) -> Footprint:
    setbacks = record.slot_setbacks.copy()
    return Footprint(stage.slot_type, stage.gpu_share, stage.gpu_bytes, stage.ports(0), setbacks)


def _fixed(resident: Resident) -> Resident:
    """While it is not known what requests it has, it gives way to nobody."""
    return replace(resident, is_idle=False, is_unused=False, yields_to=(), turn_s=None)


class Pool(Roster):
    def __init__(
        self, state: PoolState, new_id: Callable[[], str], log: Callable[[str], None]
    ) -> None:
        super().__init__(state, new_id, log)
        self.plan = stage_plan.StagePlan()
        self.orders = StageOrders()  # The scheduler's last.
        self.lacking_holders: list[Bundle] = []  # For the caller to ask Ray for.
        self._traffic: dict[str, demand.Traffic] = collections.defaultdict(demand.Traffic)
        self._peaks: collections.Counter[str] = collections.Counter()
        self._arrivals: collections.Counter[str] = collections.Counter()
        state.door = None

    @property
    def knows_slots(self) -> bool:
        """Whether the scheduler has taken on the present plan."""
        return bool(self.orders.basis) and self.orders.edition == self.world.edition

    @property
    def revision(self) -> object:
        """It changes when the state is worth writing down again."""
        measured = [record.measures for record in self.state.records.values()]
        roughly = [(known.concurrency, f"{known.service_s or 0:.0e}") for known in measured]
        return self.state.serial, roughly

    def needs(self) -> StageNeeds:
        stages, holders = self.world.stages.items(), self.state.holders.items()
        return StageNeeds(
            basis=self.basis,
            footprints={name: _footprint(stage, self.record(name)) for name, stage in stages},
            wants=tuple(want for want in self.plan.wants if want.stage in self.world.stages),
            residents=tuple(self.plan.residents),
            holders={
                slot: replace(holder, serial=0, services=(), courier=None)
                for slot, holder in holders
            },
        )

    def see(self, world: Surroundings) -> None:
        if world.stages != self.world.stages:
            for instance in self.state.instances.values():  # A new `scale` needs no new instance.
                if instance.wish and (stage := world.stages.get(instance.stage)):
                    rescaled = instance.wish.stage.scaled_like(stage)
                    instance.wish = replace(instance.wish, stage=rescaled)
            self.state.requests = tuple(
                request for request in self.state.requests if request.stage in world.stages
            )
        self.world = world
        self._learn_slots()

    def hear_scheduler(self, orders: StageOrders) -> None:
        if orders.basis == self.basis:
            self.orders = orders
            self._learn_slots()

    def _learn_slots(self) -> None:
        self.world = replace(self.world, slots=self.orders.slots if self.knows_slots else {})

    def hear_door(self, report: DoorReport | None, now: float) -> None:
        self.state.door = report
        if report is None:
            return
        for name, lane in report.lanes.items():
            self._peaks[name] = max(self._peaks[name], lane.peak)
            self._arrivals[name] += lane.arrived
            for instance_id in self.state.instances.keys() & {*lane.used, *lane.busy}:
                self.state.instances[instance_id].used_at = now
            for instance_id in self.state.instances.keys() & lane.conversing:
                self.state.instances[instance_id].conversed_at = now
            record = self.record(name)
            record.measures = concurrency.learn(record.measures, lane.firsts, lane.tallies)

    def step(self, now: float) -> None:
        self._sample_requests(now)
        has_door = any(stage.is_served for stage in self.world.stages.values())
        for _ in range(_MOST_ROUNDS):
            before = self.state.serial
            self._advance(now)
            self._plan(now)
            if self.knows_slots and (self.state.door or not has_door):
                self._follow_plan(now)
                if self.state.serial == before and self.orders.basis == self.basis:
                    self._follow_orders(now)
            else:
                self.plan = stage_plan.StagePlan(residents=list(map(_fixed, self.plan.residents)))
            self._tend_slots(now)
            if self.state.serial == before:
                break

    def _sample_requests(self, now: float) -> None:
        served = {name: stage for name, stage in self.world.stages.items() if stage.is_served}
        # The same for all, so that their loads can be compared.
        averaged_s = max([_LEAST_AVERAGED_S, *map(self._pace_s, served)])
        for name, stage in served.items():
            measures = self.record(name).measures
            remembered_s = max(durations.cooldown_s(stage, measures), measures.start_s or 0)
            self._traffic[name].add(self._sample(name, stage, now), remembered_s, averaged_s)

    def _pace_s(self, name: str) -> float:
        """A start, or the time for all of its requests if that is longer."""
        measures, count = self.record(name).measures, len(self.members(name))
        per_second = count * concurrency.per_second(measures)
        if not per_second:
            return 0
        return max(measures.start_s or 0, self.state.lane(name).requests / per_second)

    def _sample(self, name: str, stage: Stage, now: float) -> demand.Sample:
        assert stage.policy
        lane, measures = self.state.lane(name), self.record(name).measures
        running = sum(member.step is Step.READY for member in self.members(name))
        target = durations.target_requests(stage.policy, measures)
        return demand.Sample(
            at=now,
            now=lane.requests,
            peak=max(lane.requests, self._peaks.pop(name, 0), 1 if lane.steps_before else 0),
            arrived=self._arrivals.pop(name, 0),
            is_short=0 < running * target < lane.requests,
        )

    def _plan(self, now: float) -> None:
        demands = {}
        for name, stage in self.world.stages.items():
            if stage.is_served:
                measures = self.record(name).measures
                cooldown_s = durations.cooldown_s(stage, measures)
                demands[name] = self._traffic[name].counts(measures.start_s or 0, cooldown_s)
        is_fresh = self.orders.basis == self.basis
        orders = self.orders if is_fresh else replace(self.orders, shortages={})
        outdated = self.outdated()
        self.plan = stage_plan.decide(self.state, self.world, orders, demands, outdated, now)

    def _follow_plan(self, now: float) -> None:
        plan = self.plan
        replaced = [self.state.instances[want.replaces] for want in plan.in_place]
        for instance_id, why in plan.retire.items():
            if instance_id in plan.still_wanted:
                self._request_again(self.state.instances[instance_id], now, is_awaited=False)
            self._remove(instance_id, why, now)
        for want, old in zip(plan.in_place, replaced, strict=True):
            self._replace_in_place(old, want, now)
        wants = [*plan.wants, *plan.paused]
        waiting = {want.stage for want in wants if want.takes_turn or want.is_rollout}
        for name in self.world.stages:
            record = self.record(name)
            if name not in waiting:
                record.waiting_since = None
            elif record.waiting_since is None:
                record.waiting_since = now
            if self.members(name) or not self._is_hopeless(name):
                record.hopeless_since = None
            elif record.hopeless_since is None:
                record.hopeless_since = now

    def _is_hopeless(self, stage: str) -> bool:
        wants = (want for want in self.plan.wants if want.stage == stage)
        shortages = (self.orders.shortages.get(want.id) for want in wants)
        return any(shortage and shortage.is_hopeless for shortage in shortages)

    def _replace_in_place(self, old: Instance, want: Want, now: float) -> None:
        footprint = _footprint(self.world.stages[old.stage], self.record(old.stage))
        share = footprint.share_of(self.world.slots[old.slot])
        neighbours = instances.staying(self.on(old.slot))
        if giving_way.fits_one_slot([share, *(neighbour.share for neighbour in neighbours)]):
            self._add(want, old.slot, share, now)
        else:  # Its share has grown, so it has to wait for a slot like any other.
            self._request_again(old, now, is_awaited=False)

    def _follow_orders(self, now: float) -> None:
        orders = self.orders
        wants = {want.id: want for want in self.plan.wants}
        lacking = {want.id: want.count for want in self.plan.wants}
        for placement in orders.placements:
            if not lacking.get(placement.want):  # It has gone since the scheduler heard of it.
                self.basis = self._new_id()
                return  # Later placements may have counted on its victims.
            lacking[placement.want] -= 1
            want = wants[placement.want]
            victims = self.state.instances.keys() & placement.victims
            donors = "".join(f"; from {self.state.instances[victim].stage}" for victim in victims)
            for victim in placement.victims:
                self._give_way(victim, want.stage, now)
            why = f"{'move' if donors else 'add'} {want.stage}, because {want.why}{donors}"
            want = want if want.is_rollout else replace(want, why=why)
            self._add(want, placement.slot, placement.share, now)
        if orders.placements:
            return
        for resident in self.plan.residents:
            if resident.id in orders.retire and resident.yields_to_work(now):
                self._remove(resident.id, orders.retire[resident.id], now)
                if not resident.is_unused:
                    self.record(resident.stage).yields_until = now + (resident.turn_s or 0)
        for request in self.state.requests:
            shortage = orders.shortages.get(request.id)
            if shortage and request.is_awaited and now > request.since + _SHORTAGE_S:
                slot_type = self.world.stages[request.stage].slot_type
                self.failed_requests[request.id] = f"no {slot_type} slot is idle. {shortage.why}"
                self._drop_request(request.id)

    def _give_way(self, instance_id: str, taker: str, now: float) -> None:
        if (instance := self.state.instances.get(instance_id)) and instance.step is Step.READY:
            instance.may_sleep = instance_id not in self.outdated()
        self._remove(instance_id, f"it gives way to {taker}", now)

    def _tend_slots(self, now: float) -> None:
        """Let go of the holders that have no use, and list those that are lacking."""
        if not self.knows_slots:
            return
        self.lacking_holders = []
        lost = self.orders.lost if self.orders.basis == self.basis else {}
        for name, present in self.state.by_slot().items():
            holder, slot = self.state.holders.get(name), self.world.slots.get(name)
            for instance in present:
                cause = instances.why_elsewhere(instance, holder, lost.get(name, ""), now)
                if cause and instance.step is Step.PLANNED:
                    self._try_elsewhere(instance, cause, now)
            present = self.on(name)
            if holder and instances.has_no_use(holder, present, slot):
                self._release(holder)
                self.state.serial += 1
            elif not holder and present and slot and present[0].slot_type in slot.kinds:
                self.lacking_holders.append(slot.holder(present[0].slot_type))

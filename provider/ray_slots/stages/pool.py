"""The stages' instances. Events and decisions are applied here, and nowhere else.

It has no clock, thread or link: its caller passes the time in, and carries out what it says.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import replace

from ray_slots.model.demand import Bundle
from ray_slots.model.door import DoorReport
from ray_slots.model.instances import GOING, TRANSITIONS, HolderReport, Instance, Step, Wish
from ray_slots.model.placing import Footprint, Resident, Setback, StageNeeds, StageOrders, Want
from ray_slots.model.pool import InstanceRequest, PoolState, StageRecord, Surroundings
from ray_slots.model.spec import Stage
from ray_slots.policy import demand, giving_way, instances, replacement, stage_plan
from ray_slots.policy.instances import Move
from ray_slots.protocol.codec import digest

_SLOT_PAUSE_S = 10.0  # Before a stage tries a slot again that would not do.
_SHORTAGE_S = 1.0  # A slot that has just been given back takes a moment to be seen free.
_MOST_ROUNDS = 8  # In one step. What is left waits for the next.
_RELEASES_REMEMBERED = 1000


def version(stage: Stage, nodes_version: str) -> str:
    """Whatever would change a running service changes this."""
    ports = stage.base_port, stage.ready_base_port, stage.ready_path
    place = stage.slot_type, stage.gpu_share, stage.gpu_bytes, stage.workdir, stage.route
    return digest(stage.command, stage.sidecar, place, ports, nodes_version)[:8]


def _footprint(stage: Stage, record: StageRecord) -> Footprint:
    setbacks = record.slot_setbacks.copy()
    return Footprint(stage.slot_type, stage.gpu_share, stage.gpu_bytes, stage.ports(0), setbacks)


def _fixed(resident: Resident) -> Resident:
    """While it is not known what requests it has, it gives way to nobody."""
    return replace(resident, is_idle=False, is_unused=False, yields_to=(), turn_s=None)


class Pool:
    def __init__(
        self, state: PoolState, new_id: Callable[[], str], log: Callable[[str], None]
    ) -> None:
        self.state = state
        self.world = Surroundings()
        self.plan = stage_plan.StagePlan()
        self.orders = StageOrders()  # The scheduler's last.
        self.basis = new_id()
        # For the caller to take:
        self.lacking_holders: list[Bundle] = []
        self.releases: list[HolderReport] = []
        self.failed_requests: dict[str, str] = {}  # By id: why.
        self.renamed: dict[str, str] = {}  # Requests that are tried again, under a new id.
        self._new_id = new_id
        self._log = log
        self._samples: dict[str, list[demand.Sample]] = collections.defaultdict(list)
        self._peaks: collections.Counter[str] = collections.Counter()
        self._released: collections.deque[str] = collections.deque(maxlen=_RELEASES_REMEMBERED)
        state.door = None

    def record(self, stage: str) -> StageRecord:
        return self.state.records.setdefault(stage, StageRecord())

    def on(self, slot: str) -> list[Instance]:
        return [instance for instance in self.state.instances.values() if instance.slot == slot]

    def members(self, stage: str | None) -> list[Instance]:
        return self.state.members(stage)

    @property
    def knows_slots(self) -> bool:
        """Whether the scheduler has taken on the present plan."""
        return bool(self.orders.basis) and self.orders.edition == self.world.edition

    def needs(self) -> StageNeeds:
        stages, holders = self.world.stages.items(), self.state.holders.items()
        return StageNeeds(
            basis=self.basis,
            footprints={name: _footprint(stage, self.record(name)) for name, stage in stages},
            wants=tuple(want for want in self.plan.wants if want.stage in self.world.stages),
            residents=tuple(self.plan.residents),
            holders={slot: replace(holder, serial=0, services=()) for slot, holder in holders},
        )

    def outdated(self) -> set[str]:
        return {member.id for member in self.members(None) if self._is_outdated(member)}

    def _is_outdated(self, instance: Instance) -> bool:
        stage = self.world.stages.get(instance.stage)
        slot = self.world.slots.get(instance.slot)
        kind = slot.kinds.get(stage.slot_type) if stage and slot else None
        if not (stage and slot and instance.wish):
            return False
        wanted = version(stage, kind.version if kind else "")
        return instance.must_restart or wanted != instance.wish.version

    def wishes(self, slot: str) -> tuple[Wish, ...]:
        wanted = [instance for instance in self.on(slot) if instance.step is not Step.STOPPING]
        return tuple(instance.wish for instance in wanted if instance.wish)

    def awaited_serial(self, slot: str) -> int:
        """Its holder has to answer this one, even if the wishes are as they were."""
        stopping = [instance for instance in self.on(slot) if instance.step is Step.STOPPING]
        return max((instance.serial for instance in stopping), default=0)

    # Events.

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
            for instance_id in self.state.instances.keys() & {*lane.used, *lane.busy}:
                self.state.instances[instance_id].used_at = now

    def hear_holder(self, report: HolderReport, now: float) -> None:
        if report.id in self._released:
            return
        known = self.state.holders.get(report.slot)
        is_new = known is None or known.id != report.id
        if known and is_new:
            self.lose_holder(known.id, "another has taken its slot", now)
        self.state.holders[report.slot] = report
        if is_new:
            self._welcome(report, now)
        services = {service.wish.id: service for service in report.services}
        for instance in self.on(report.slot):
            service = services.get(instance.id)
            wish = instance.wish
            is_current = service and wish and service.wish.attempt == wish.attempt
            instance.service = service if is_current or instance.step in GOING else None

    def _welcome(self, holder: HolderReport, now: float) -> None:
        self.state.serial = max(self.state.serial, holder.serial) + 1
        for service in holder.services:  # It has some only if our own record was lost.
            wish = service.wish
            self.state.instances[wish.id] = Instance(
                id=wish.id,
                stage=wish.name,
                slot=holder.slot,
                slot_type=wish.stage.slot_type,
                share=wish.share,
                by_hand=wish.by_hand,
                since=now,
                step=Step.STARTING,
                wish=wish,
            )
            self.basis = self._new_id()

    def lose_holder(self, holder_id: str, cause: str, now: float) -> None:
        for holder in list(self.state.holders.values()):
            if holder.id != holder_id:
                continue
            self._release(holder)
            for instance in self.on(holder.slot):
                if instance.step is Step.PLANNED:
                    continue
                if instance.step not in GOING:
                    self._log(f"lost the {instance.stage} on {holder.slot}: {cause}")
                    self._abandon(instance, f"the {instance.stage}'s node failed: {cause}", now)
                self._move(instance, Step.GONE, now)

    def _release(self, holder: HolderReport) -> None:
        del self.state.holders[holder.slot]
        self._released.append(holder.id)
        self.releases.append(holder)

    def create(self, stage: str, now: float) -> str:
        """The id that the instance will have."""
        self.forgive(stage)
        request = InstanceRequest(self._new_id(), stage, since=now)
        self.state.requests += (request,)
        self.state.serial += 1
        return request.id

    def give_up_requests(self, stage: str) -> None:
        """For instances that were lost, and have found no slot since."""
        self.state.requests = tuple(
            request
            for request in self.state.requests
            if request.stage != stage or request.is_awaited
        )
        self.state.serial += 1

    def restart(self, stage: str) -> set[str]:
        """The ids of the instances that will be replaced."""
        self.forgive(stage)
        self.state.serial += 1
        for member in self.members(stage):
            member.must_restart = member.wish is not None
        return {member.id for member in self.members(stage) if member.must_restart}

    def forgive(self, stage: str) -> None:
        record = self.record(stage)
        record.setback = None
        record.slot_setbacks = {}
        record.rollout_failure = ""

    def retire(self, instance: Instance, patience_s: float, now: float) -> None:
        """Its requests in flight get that long."""
        self.record(instance.stage).changed_at = now
        instance.leave_by = now + patience_s
        self._move(instance, Step.GONE if instance.step is Step.PLANNED else Step.LEAVING, now)

    # Decisions.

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
        for name, stage in self.world.stages.items():
            if stage.is_served and stage.policy:
                requests = self.state.lane(name).requests
                peak = max(requests, self._peaks.pop(name, 0))
                latest = demand.Sample(at=now, now=requests, peak=peak)
                samples = demand.remembered(self._samples[name], latest, stage.policy.cooldown_s)
                self._samples[name] = samples

    def _advance(self, now: float) -> None:
        for present in self.state.by_slot().values():
            for instance in present:
                if instance.service and instance.service.has_callers:
                    instance.used_at = now
                beside = [
                    other
                    for other in present
                    if other is not instance and other.step is not Step.GONE
                ]
                if move := instances.next_move(instance, beside, self.state, self.world, now):
                    self._take(instance, move, now)

    def _take(self, instance: Instance, move: Move, now: float) -> None:
        if move.failure:
            self._fail(instance, move, now)
        elif move.step is Step.STARTING:
            self._wish_for(instance)
        elif move.step is Step.READY and instance.ready_at is None:
            self._note_first_ready(instance, now)
        elif move.step is Step.GONE:
            self._log(f"reclaimed the {instance.stage} on {instance.slot}")
        self._move(instance, move.step, now)

    def _wish_for(self, instance: Instance) -> None:
        instance.service = None
        if instance.wish:
            instance.wish = replace(instance.wish, attempt=instance.wish.attempt + 1)
        elif stage := self.world.stages.get(instance.stage):
            instance.wish = Wish(
                id=instance.id,
                name=instance.stage,
                stage=stage,
                share=instance.share,
                by_hand=instance.by_hand,
                version=version(stage, self.state.holders[instance.slot].version),
            )

    def _note_first_ready(self, instance: Instance, now: float) -> None:
        assert instance.service
        instance.ready_at = instance.used_at = now
        instance.start_s = now - instance.since
        record = self.record(instance.stage)
        record.changed_at = now
        record.rollout_failure = ""
        if instance.slot not in record.slot_setbacks:
            record.setback = None
        self._log(f"created a {instance.stage} at {instance.service.address}, on {instance.slot}")

    def _fail(self, instance: Instance, move: Move, now: float) -> None:
        record = self.record(instance.stage)
        service = instance.service
        if service and service.is_port_taken:
            record.slot_setbacks[instance.slot] = Setback(move.failure, until=now + _SLOT_PAUSE_S)
            return self._request_again(instance, now, is_awaited=instance.ready_at is None)
        cause = f"on {instance.slot}, {move.failure}"
        output = service.output if service else ""
        with_output = f"{cause}. Its log ends:\n{output}"
        record.crashes += 1
        record.last_error = cause
        self._log(f"a {instance.stage} has failed: {with_output if output else cause}")
        if move.step is Step.CRASHED:
            instance.crashed_at = now
            return
        instance.leave_by = now + self.world.timing.grace_s
        record.setback = instances.next_setback(record.setback, cause, now)
        last_here = record.slot_setbacks.get(instance.slot)
        record.slot_setbacks[instance.slot] = instances.next_setback(last_here, cause, now)
        self._abandon(instance, with_output, now)

    def _abandon(self, instance: Instance, cause: str, now: float) -> None:
        """It ends without having been asked to."""
        is_new = instance.ready_at is None
        if is_new and instance.is_rollout:
            self.record(instance.stage).rollout_failure = cause
            self._log(f"the rollout of {instance.stage} has stopped")
        if is_new and instance.is_awaited:
            self.failed_requests[instance.id] = cause
        else:
            self._request_again(instance, now, is_awaited=False)

    def _request_again(self, instance: Instance, now: float, is_awaited: bool) -> None:
        others = [member for member in self.members(instance.stage) if member is not instance]
        if any(instance.id == other.replaces or instance.replaces == other.id for other in others):
            return
        stage = self.world.stages.get(instance.stage)
        scalers_instances = sum(not other.by_hand for other in others)
        if not replacement.is_made_again(stage, instance.by_hand, scalers_instances):
            return
        request = InstanceRequest(
            id=self._new_id(),
            stage=instance.stage,
            since=now,
            by_hand=instance.by_hand,
            is_awaited=is_awaited and instance.is_awaited,
        )
        if request.is_awaited:
            self.renamed[instance.id] = request.id
        self.state.requests += (request,)

    def _move(self, instance: Instance, step: Step, now: float) -> None:
        assert (instance.step, step) in TRANSITIONS, (instance, step)
        self.state.serial += 1
        instance.step = step
        instance.since = now
        instance.serial = self.state.serial
        if step is Step.GONE:
            del self.state.instances[instance.id]

    def _plan(self, now: float) -> None:
        demands = {
            name: demand.summary(samples)
            for name, samples in self._samples.items()
            if samples and name in self.world.stages
        }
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

    def _remove(self, instance_id: str, why: str, now: float) -> None:
        instance = self.state.instances.get(instance_id)
        if instance and instance.step not in GOING:
            self._log(f"remove {instance.stage} on {instance.slot}: {why}")
            self.retire(instance, instances.LONGEST_REQUEST_S, now)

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
                self._remove(victim, f"it gives way to {want.stage}", now)
            why = f"{'move' if donors else 'add'} {want.stage}, because {want.why}{donors}"
            want = want if want.is_rollout else replace(want, why=why)
            self._add(want, placement.slot, placement.share, now)
        if orders.placements:
            return
        for resident in self.plan.residents:
            if resident.is_unused and resident.id in orders.retire:
                self._remove(resident.id, orders.retire[resident.id], now)
        for request in self.state.requests:
            shortage = orders.shortages.get(request.id)
            if shortage and request.is_awaited and now > request.since + _SHORTAGE_S:
                slot_type = self.world.stages[request.stage].slot_type
                self.failed_requests[request.id] = f"no {slot_type} slot is idle. {shortage.why}"
                self._drop_request(request.id)

    def _drop_request(self, request_id: str) -> None:
        state = self.state
        state.requests = tuple(request for request in state.requests if request.id != request_id)
        state.serial += 1

    def _add(self, want: Want, slot: str, share: float, now: float) -> None:
        self._log(want.why)
        requests = (request for request in self.state.requests if request.id == want.request)
        instance = Instance(
            id=want.request or self._new_id(),
            stage=want.stage,
            slot=slot,
            slot_type=self.world.stages[want.stage].slot_type,
            share=share,
            by_hand=want.by_hand,
            since=now,
            replaces=want.replaces,
            is_rollout=want.is_rollout,
            is_awaited=any(request.is_awaited for request in requests),
        )
        self.state.instances[instance.id] = instance
        self.basis = self._new_id()
        self._drop_request(want.request)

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

    def _try_elsewhere(self, instance: Instance, cause: str, now: float) -> None:
        self._log(f"{instance.slot} will not do for {instance.stage}: {cause}")
        setback = Setback(cause, until=now + _SLOT_PAUSE_S)
        self.record(instance.stage).slot_setbacks[instance.slot] = setback
        instance.is_rollout = False  # That says nothing about the new version.
        self._request_again(instance, now, is_awaited=True)
        self._move(instance, Step.GONE, now)
        self.basis = self._new_id()

"""How many instances the stages want, and which they can spare. The scheduler places them."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ray_slots.model.instances import COMING, GOING, RUNNING, Instance, Step
from ray_slots.model.placing import Resident, StageOrders, Want
from ray_slots.model.pool import PoolState, Surroundings
from ray_slots.model.spec import Policy
from ray_slots.policy import concurrency, durations, instances, replacement, scaling

_LONG_AGO = -1e9


@dataclass
class StagePlan:
    wants: list[Want] = field(default_factory=list)
    paused: list[Want] = field(default_factory=list)  # Their stages have just failed.
    in_place: list[Want] = field(default_factory=list)  # Each takes the slot of what it replaces.
    residents: list[Resident] = field(default_factory=list)
    retire: dict[str, str] = field(default_factory=dict)  # By instance: why.
    still_wanted: set[str] = field(default_factory=set)  # Of those, the ones with no successor yet.
    # For the stages whose requests wait at the door: how many an instance is sent at once.
    queue_above: dict[str, int] = field(default_factory=dict)


def decide(
    pool: PoolState,
    world: Surroundings,
    orders: StageOrders,
    demands: Mapping[str, scaling.RequestCounts],
    outdated: set[str],
    now: float,
) -> StagePlan:
    """`orders` are the scheduler's last."""
    return _Planner(pool, world, orders, demands, outdated, now).run()


class _Planner:
    def __init__(
        self,
        pool: PoolState,
        world: Surroundings,
        orders: StageOrders,
        demands: Mapping[str, scaling.RequestCounts],
        outdated: set[str],
        now: float,
    ) -> None:
        self._pool = pool
        self._world = world
        self._orders = orders
        self._outdated = outdated
        self._now = now
        self._plan = StagePlan()
        self._by_slot = pool.by_slot()
        self._readings = {
            name: scaling.Reading(self._stage_state(name, stage.policy, demands.get(name)))
            for name, stage in world.stages.items()
            if stage.policy
        }

    def _members(self, name: str) -> list[Instance]:
        return [member for member in self._pool.members(name) if member.id not in self._plan.retire]

    def _successors(self, name: str) -> dict[str, Instance]:
        """By the id of the instance that each replaces."""
        return {member.replaces: member for member in self._members(name) if member.replaces}

    def _stage_state(
        self, name: str, policy: Policy, demand: scaling.RequestCounts | None
    ) -> scaling.StageState:
        replaced = self._successors(name).keys()
        members = [member for member in self._members(name) if member.id not in replaced]
        running = [member for member in members if member.step in RUNNING]
        busy = self._pool.lane(name).busy
        serving = [member for member in running if member.step is Step.READY or member.id in busy]
        requested = [request for request in self._pool.requests if request.stage == name]
        coming = sum(member.step in COMING for member in members)
        coming += sum(not request.by_hand for request in requested)
        record = self._pool.record(name)
        changed_at = record.changed_at
        return scaling.StageState(
            name=name,
            policy=policy,
            loads=tuple(map(self._load, serving)),
            coming=coming,
            since_change_s=None if changed_at is None else self._now - changed_at,
            has_queue=self._world.stages[name].has_queue,
            backlog=self._world.backlogs.get(name),
            demand=demand,
            silent=len(running) - len(serving),
            measures=record.measures,
            cooldown_s=self._cooldown_s(name),
        )

    def _cooldown_s(self, name: str) -> float:
        return durations.cooldown_s(self._world.stages[name], self._pool.record(name).measures)

    def _start_s(self, name: str) -> float:
        return self._pool.record(name).measures.start_s or 0

    def _load(self, instance: Instance) -> scaling.Load:
        service = instance.service
        assert service and instance.ready_at is not None
        in_flight = self._pool.lane(instance.stage).busy.get(instance.id)
        # On a shared slot, it cannot be told whose the GPU's work is.
        is_shared = len(self._by_slot[instance.slot]) > 1 and service.wish.stage.is_served
        has_utilisation = self._pool.holders[instance.slot].has_utilisation and not is_shared
        return scaling.Load(
            id=instance.id,
            age_s=self._now - instance.ready_at,
            utilisation=service.utilisation if has_utilisation else None,
            queue=service.queue,
            has_utilisation=has_utilisation,
            by_hand=instance.by_hand,
            requests=in_flight or 0,
            is_polled=in_flight == 0,
            is_conversing=self._is_conversing(instance),
        )

    def _is_conversing(self, instance: Instance) -> bool:
        at = instance.conversed_at
        return at is not None and self._now < at + self._cooldown_s(instance.stage)

    def run(self) -> StagePlan:
        for instance in self._pool.instances.values():
            if instance.stage not in self._world.stages:
                self._retire(instance, "its stage has left the cluster file")
        for want in self._requested():
            self._want(want)
        for name in self._world.stages:
            self._replace_draining(name)
            self._roll_out(name)
        for reading in self._readings.values():
            self._scale(reading)
        self._wake_ahead()
        self._plan.residents = self._residents()
        for name, seconds in self._holding_times():
            limit = self._limit(self._readings[name], seconds)
            self._plan.queue_above[name] = min(limit, self._plan.queue_above.get(name, limit))
        return self._plan

    def _want(self, want: Want) -> None:
        setback = self._pool.record(want.stage).setback
        has_none = not any(member.step in RUNNING for member in self._members(want.stage))
        is_paused = setback and self._now < setback.until and has_none
        (self._plan.paused if is_paused else self._plan.wants).append(want)

    def _retire(self, instance: Instance, why: str) -> None:
        if instance.step not in GOING:
            self._plan.retire[instance.id] = why
            if reading := self._readings.get(instance.stage):
                reading.give_up(instance.id)

    def _requested(self) -> Iterator[Want]:
        for request in self._pool.requests:
            yield Want(
                id=request.id,
                stage=request.stage,
                since=request.since,
                why="it was asked for" if request.is_awaited else "it has lost one",
                request=request.id,
                by_hand=request.by_hand,
                takes_turn=not request.is_awaited,
                is_patient=not request.is_awaited,
            )

    def _waiting_since(self, name: str) -> float:
        since = self._pool.record(name).waiting_since
        return self._now if since is None else since

    def _scale(self, reading: scaling.Reading) -> None:
        name, policy = reading.stage.name, reading.stage.policy
        for load in reading.spare:
            is_above_max = reading.count > policy.max
            if reading.change < 0 and (is_above_max or not load.is_conversing):
                self._retire(self._pool.instances[load.id], f"because {reading}")
        may_take_from_work = self._now >= self._pool.record(name).yields_until
        # Only a stage that has no instance, or fewer than its `min`, takes turns with others.
        first = max(0, min(reading.change, max(1, policy.min) - reading.count))
        if first:
            since = self._waiting_since(name)
            want = Want(f"{name} {since}", name, since, str(reading), first)
            self._want(replace(want, takes_turn=True, is_patient=may_take_from_work))
        if 0 < reading.count < policy.max - reading.stage.silent:
            more = max(0, reading.change - first)
            why = str(reading) if more else ""
            since = self._pool.record(name).changed_at or 0
            want = Want(f"more of {name}", name, since, why, more, takes_idle=False)
            self._want(replace(want, is_patient=may_take_from_work and reading.growth_pays))

    def _wake_ahead(self) -> None:
        """The steps that runs are on their way to, unless a stage with requests has no slot.

        They take only a slot that nobody has a use for.
        """
        if any(want.takes_turn and want.is_patient for want in self._plan.wants):
            return
        wanting = {want.stage for want in (*self._plan.wants, *self._plan.paused)}
        for name in sorted(self._readings.keys() - wanting):
            if (steps := self._pool.lane(name).steps_before) and not self._members(name):
                # As `since`, the distance puts the nearest step first in line.
                want = Want(f"{name} ahead", name, since=steps, why="a run is on its way to it")
                self._want(replace(want, takes_idle=False, is_patient=False))

    def _replace_draining(self, name: str) -> None:
        successors = self._successors(name)
        for member in self._members(name):
            holder = self._pool.holders.get(member.slot)
            successor = successors.get(member.id)
            if successor and successor.step in RUNNING:
                self._retire(member, "its replacement is ready")
            elif holder and holder.drain_s is not None and member.step is not Step.PLANNED:
                why = f"{member.slot} is draining"
                if replacement.is_last_call(holder.drain_s):
                    self._retire(member, why)
                    self._plan.still_wanted.add(member.id)
                elif not successor:
                    self._want(self._successor_of(member, why))

    def _successor_of(self, member: Instance, why: str) -> Want:
        return Want(
            id=f"after {member.id}",
            stage=member.stage,
            since=member.since,
            why=why,
            by_hand=member.by_hand,
            replaces=member.id,
        )

    def _roll_out(self, name: str) -> None:
        members = self._members(name)
        successors = self._successors(name)
        replaced = {*successors, *(want.replaces for want in self._plan.wants)}
        old = [member for member in members if member.id in self._outdated - replaced]
        # Another start may be about to show that the new version cannot start.
        is_unsure = any(member.step in COMING and not member.replaces for member in members)
        under_way = sum(successor.step in COMING for successor in successors.values())
        count = len(members) - len(successors.keys() & self._pool.instances.keys())
        has_stopped = bool(self._pool.record(name).rollout_failure)
        if not old or is_unsure or has_stopped or not replacement.may_begin(count, under_way):
            return
        busy = self._pool.lane(name).busy
        first = min(old, key=lambda member: (member.step is Step.READY, busy.get(member.id, 0)))
        want = self._successor_of(first, f"replacing the {name} on {first.slot}, from a free slot")
        want = replace(
            want, id=f"rollout of {name}", is_rollout=True, takes_idle=False, is_patient=False
        )
        shortage = self._orders.shortages.get(want.id)
        waited_s = self._now - self._waiting_since(name)
        if shortage and replacement.takes_own_slot(under_way, shortage.may_pass, waited_s):
            self._retire(first, "it is out of date")
            why = f"replacing the {name} on {first.slot}, as no slot is free"
            self._plan.in_place.append(replace(want, why=why))
        else:
            self._want(want)

    def _holding_times(self) -> Iterator[tuple[str, float]]:
        """A stage's requests wait at the door while more instances could come, or while its slot
        is awaited. With each such stage, how long that is expected to take."""
        for name in self._readings:
            for member in self._members(name):
                if member.step in COMING:
                    passed_s = self._now - member.since if member.step is Step.STARTING else 0
                    yield name, max(0, self._start_s(name) - passed_s)
            may_grow = any(want.stage == name for want in self._plan.wants)
            is_wanted = any(self._takes_a_slot_of(name, other) for other in self._readings)
            if (may_grow and name in self._orders.have_room) or is_wanted:
                yield name, self._start_s(name)
        for want in self._plan.wants:
            shortage = self._orders.shortages.get(want.id)
            for name in shortage.behind if shortage else ():
                if name in self._readings:
                    yield name, max(0, want.since + self._turn_s(name) - self._now)

    def _takes_a_slot_of(self, name: str, other: str) -> bool:
        """Whether it could, once that pays."""
        is_short = self._readings[name].change > 0
        return other != name and is_short and self._readings[other].count > 1

    def _limit(self, reading: scaling.Reading, within_s: float) -> int:
        if explicit := reading.stage.policy.target_requests:
            return math.ceil(explicit)
        return concurrency.limit(reading.stage.measures, within_s)

    def _back_in_s(self, name: str) -> float:
        measures = self._pool.record(name).measures
        return self._start_s(name) if measures.wake_s is None else measures.wake_s

    def _turn_s(self, name: str) -> float:
        return durations.turn_s(self._readings[name].stage.policy, self._back_in_s(name))

    def _residents(self) -> list[Resident]:
        """A stage offers no more instances to Ray's work than it has above its `min`."""
        spare = {name: reading.above_min for name, reading in self._readings.items()}
        surplus = {name: reading.surplus for name, reading in self._readings.items()}
        residents = []
        for instance in sorted(self._pool.instances.values(), key=lambda other: other.used_at):
            name, resident = instance.stage, self._resident(instance)
            is_long_idle = self._now >= instance.used_at + self._start_s(name)
            is_one_too_many = surplus.get(name) and len(self._members(name)) > 1
            if resident.is_idle and spare[name] and (is_long_idle or is_one_too_many):
                spare[name] -= 1
                surplus[name] = max(0, surplus[name] - 1)
                goes_first = is_one_too_many and not self._is_conversing(instance)
                used_at = _LONG_AGO if goes_first else resident.used_at
                resident = replace(resident, is_unused=True, used_at=used_at)
            residents.append(resident)
        return residents

    def _resident(self, instance: Instance) -> Resident:
        reading = self._readings.get(instance.stage)
        own = [member for member in self._members(instance.stage) if not member.by_hand]
        staying = Resident(
            id=instance.id,
            stage=instance.stage,
            slot=instance.slot,
            slot_type=instance.slot_type,
            share=instance.share,
            used_at=instance.used_at,
            start_s=self._back_in_s(instance.stage),
            is_planned=instance.step is Step.PLANNED,
            is_going=instance.step in GOING or instance.id in self._plan.retire,
            is_kept=instance.by_hand or not reading or len(own) <= reading.stage.policy.min,
        )
        if staying.is_going or staying.is_kept or not reading:
            return staying
        if instance.step not in RUNNING:
            return replace(staying, yields_to=self._takers_of_a_start(instance, own))
        if not (reading.above_min and reading.is_warm):
            return staying
        is_idle = self._is_idle(instance, reading)
        movable = replace(staying, is_idle=is_idle, yields_to=self._takers(instance, is_idle))
        if reading.stage.demand is None:
            return movable
        # However short, a turn begins only when the door has given it the held requests.
        has_begun = self._pool.door is not None and self._pool.door.serial >= instance.serial
        turn_s = self._turn_s(instance.stage)
        return replace(
            movable,
            is_in_demand=reading.count == 1 and self._now < instance.used_at + turn_s,
            turn_s=turn_s,
            turn_began_at=instance.ready_at if has_begun else None,
        )

    def _takers_of_a_start(self, instance: Instance, own: list[Instance]) -> tuple[str, ...]:
        """A further instance that has yet to be ready gives way to a stage that has none."""
        first = min(own, key=lambda member: (member.step not in RUNNING, member.since))
        is_further = instance is not first and not any(member.replaces for member in own)
        wanting = (want.stage for want in self._plan.wants)
        takers = (name for name in wanting if name in self._readings and not self._members(name))
        return tuple(takers) if is_further and instance.step is Step.STARTING else ()

    def _takers(self, instance: Instance, is_idle: bool) -> tuple[str, ...]:
        """Of the stages that want a slot, those that have more use for this one."""
        reading = self._readings[instance.stage]
        wanting = sorted({want.stage for want in self._plan.wants})
        if is_idle and reading.stage.demand is None:
            return tuple(wanting)
        if not any(load.id == instance.id for load in reading.spare):
            return ()
        takers = [self._readings[name] for name in wanting if name in self._readings]
        return tuple(
            taker.stage.name
            for taker in takers
            if reading.yields_to(taker) or (is_idle and self._has_rested(instance, taker))
        )

    def _has_rested(self, instance: Instance, taker: scaling.Reading) -> bool:
        """Whether even a stage's last instance makes room for one that no request waits for.

        It may be the next step of the taker's requests, so one of those is waited for too.
        """
        if self._pool.lane(instance.stage).steps_before:
            return False
        if not taker.count:
            return True
        rest_s = self._turn_s(instance.stage) + 2 * (taker.stage.measures.service_s or 0)
        return taker.growth_pays and self._now >= instance.used_at + rest_s

    def _is_idle(self, instance: Instance, reading: scaling.Reading) -> bool:
        if reading.stage.demand is None:
            return reading.is_quiet
        lane = self._pool.lane(instance.stage)
        if lane.held or instance.id in lane.busy:
            return False
        is_alone = len(self._by_slot[instance.slot]) == 1
        return not instances.works_unasked(instance, is_alone)

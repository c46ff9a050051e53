"""How many instances the stages want, and which they can spare. The scheduler places them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from ray_slots.model.instances import COMING, GOING, RUNNING, Instance, Step
from ray_slots.model.placing import Resident, StageOrders, Want
from ray_slots.model.pool import PoolState, Surroundings
from ray_slots.model.spec import Policy
from ray_slots.policy import instances, replacement, scaling

_LEAST_TURN_S = 10.0
_STARTS_A_TURN = 3


@dataclass
class StagePlan:
    wants: list[Want] = field(default_factory=list)
    paused: list[Want] = field(default_factory=list)  # Their stages have just failed.
    in_place: list[Want] = field(default_factory=list)  # Each takes the slot of what it replaces.
    residents: list[Resident] = field(default_factory=list)
    retire: dict[str, str] = field(default_factory=dict)  # By instance: why.
    still_wanted: set[str] = field(default_factory=set)  # Of those, the ones with no successor yet.
    queueing: set[str] = field(default_factory=set)  # Stages whose requests wait at the door.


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
        changed_at = self._pool.record(name).changed_at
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
        )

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
        )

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
        self._plan.residents = self._residents()
        self._plan.queueing = set(self._queueing())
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
        while reading.change < 0 and reading.spare:
            self._retire(self._pool.instances[reading.spare[0].id], f"because {reading}")
        # Only a stage that has no instance, or fewer than its `min`, takes turns with others.
        first = max(0, min(reading.change, max(1, policy.min) - reading.count))
        if first:
            since = self._waiting_since(name)
            self._want(Want(f"{name} {since}", name, since, str(reading), first, takes_turn=True))
        if 0 < reading.count < policy.max - reading.stage.silent:
            more = max(0, reading.change - first)
            why = str(reading) if more else ""
            since = self._pool.record(name).changed_at or 0
            self._want(Want(f"more of {name}", name, since, why, more, takes_idle=False))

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

    def _queueing(self) -> Iterator[str]:
        """Their requests wait at the door while more instances could come, or a turn is awaited."""
        for name in self._readings:
            is_growing = any(member.step in COMING for member in self._members(name))
            may_grow = any(want.stage == name for want in self._plan.wants)
            if is_growing or (may_grow and name in self._orders.have_room):
                yield name
        for want in self._plan.wants:
            if shortage := self._orders.shortages.get(want.id):
                yield from shortage.behind

    def _residents(self) -> list[Resident]:
        """A stage offers no more instances to Ray's work than it has above its `min`."""
        spare = {name: reading.above_min for name, reading in self._readings.items()}
        residents = []
        for instance in sorted(self._pool.instances.values(), key=lambda other: other.used_at):
            resident = self._resident(instance)
            is_long_idle = resident.is_idle and self._now >= instance.used_at + instance.start_s
            if is_long_idle and spare[instance.stage]:
                spare[instance.stage] -= 1
                resident = replace(resident, is_unused=True)
            residents.append(resident)
        return residents

    def _resident(self, instance: Instance) -> Resident:
        staying = Resident(
            id=instance.id,
            stage=instance.stage,
            slot=instance.slot,
            slot_type=instance.slot_type,
            share=instance.share,
            used_at=instance.used_at,
            is_planned=instance.step is Step.PLANNED,
            is_going=instance.step in GOING or instance.id in self._plan.retire,
        )
        reading = self._readings.get(instance.stage)
        if staying.is_going or instance.by_hand or instance.step not in RUNNING:
            return staying
        if not (reading and reading.above_min and reading.is_warm):
            return staying
        is_idle = self._is_idle(instance, reading)
        movable = replace(staying, is_idle=is_idle, yields_to=self._takers(instance, is_idle))
        if reading.stage.demand is None:
            return movable
        turn_s = reading.stage.policy.turn_s
        if turn_s is None:
            turn_s = max(_LEAST_TURN_S, _STARTS_A_TURN * instance.start_s)
        # However short, a turn begins only when the door has given it the held requests.
        has_begun = self._pool.door is not None and self._pool.door.serial >= instance.serial
        began_at = instance.ready_at if has_begun else None
        return replace(movable, turn_s=turn_s, turn_began_at=began_at)

    def _takers(self, instance: Instance, is_idle: bool) -> tuple[str, ...]:
        """Of the stages that want a slot, those that have more use for this one."""
        reading = self._readings[instance.stage]
        wanting = sorted({want.stage for want in self._plan.wants})
        if is_idle and reading.stage.demand is None:
            return tuple(wanting)
        if not any(load.id == instance.id for load in reading.spare):
            return ()
        takers = (self._readings[name] for name in wanting if name in self._readings)
        return tuple(taker.stage.name for taker in takers if reading.yields_to(taker))

    def _is_idle(self, instance: Instance, reading: scaling.Reading) -> bool:
        if reading.stage.demand is None:
            return reading.is_quiet
        lane = self._pool.lane(instance.stage)
        if lane.held or instance.id in lane.busy:
            return False
        is_alone = len(self._by_slot[instance.slot]) == 1
        return not instances.works_unasked(instance, is_alone)

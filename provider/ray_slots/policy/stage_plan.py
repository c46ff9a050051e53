"""Which instances the stages should have. `stage_layout` finds each its slot."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ray_slots.model.instances import COMING, GOING, RUNNING, Instance, Step
from ray_slots.model.pool import PoolState, SlotFacts, Surroundings
from ray_slots.model.spec import Policy
from ray_slots.policy import giving_way, instances, replacement, scaling
from ray_slots.policy.giving_way import Choice
from ray_slots.policy.replacement import Action
from ray_slots.policy.stage_layout import StageLayout, Want, share_of

_PASSING_S = 20.0  # A rollout waits this long for a slot that may only have a short task.


class Placement(NamedTuple):
    want: Want
    slot: str
    share: float


@dataclass
class StagePlan:
    placements: list[Placement] = field(default_factory=list)
    retire: dict[str, str] = field(default_factory=dict)  # By instance: why.
    still_wanted: set[str] = field(default_factory=set)  # Of those, the ones with no successor yet.
    idle_slots: list[str] = field(default_factory=list)  # Their instances would all give way.
    unmet: list[tuple[Want, str]] = field(default_factory=list)  # Each with its reason.
    queueing: set[str] = field(default_factory=set)  # Stages whose requests wait at the door.


def decide(
    pool: PoolState,
    world: Surroundings,
    demands: Mapping[str, scaling.RequestCounts],
    outdated: set[str],
    now: float,
) -> StagePlan:
    return _Planner(pool, world, demands, outdated, now).run()


class _Planner:
    def __init__(
        self,
        pool: PoolState,
        world: Surroundings,
        demands: Mapping[str, scaling.RequestCounts],
        outdated: set[str],
        now: float,
    ) -> None:
        self._pool = pool
        self._world = world
        self._outdated = outdated
        self._now = now
        self._plan = StagePlan()
        self._layout = StageLayout(pool, world, now)
        self._readings = self._layout.readings
        for name, stage in world.stages.items():
            if stage.policy:
                state = self._stage_state(name, stage.policy, demands.get(name))
                self._readings[name] = scaling.Reading(state)

    def _stage_state(
        self, name: str, policy: Policy, demand: scaling.RequestCounts | None
    ) -> scaling.StageState:
        replaced = self._successors(name).keys()
        members = [member for member in self._layout.members(name) if member.id not in replaced]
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
        is_shared = len(self._layout.on(instance.slot)) > 1 and service.wish.stage.is_served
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
                self._retire(instance.id, "its stage has left the cluster file")
        for slot in self._world.slots.values():
            self._offer_to_others(slot)
        for want in sorted(self._first_wants(), key=lambda want: want.since):
            self._place(want)
        for name in self._world.stages:
            self._replace_draining(name)
            self._roll_out(name)
        for reading in sorted(self._readings.values(), key=scaling.urgency):
            self._grow(reading)
        for reading in self._readings.values():
            while reading.change < 0 and reading.spare:
                self._retire(reading.spare[0].id, f"because {reading}")
        return self._plan

    def _offer_to_others(self, slot: SlotFacts) -> None:
        """To Ray's work and to other clusters."""
        if slot.wanted_by:
            self._layout.promised_to[slot.name] = slot.wanted_by
        is_ours = slot.name in self._pool.holders or self._layout.on(slot.name)
        if slot.is_unreachable or not is_ours:
            return
        if choice := self._layout.vacate(slot.name):
            self._plan.idle_slots.append(slot.name)
            if slot.wanted_by:
                self._give_way(choice, to=slot.wanted_by)

    def _first_wants(self) -> Iterator[Want]:
        """Those that take turns: of a stage that has no instance, or fewer than its `min`."""
        for request in self._pool.requests:
            yield Want(
                stage=request.stage,
                since=request.since,
                why="it was asked for" if request.is_awaited else "it has lost one",
                request=request.id,
                by_hand=request.by_hand,
                takes_turn=not request.is_awaited,
            )
        for name, reading in self._readings.items():
            waiting_since = self._pool.record(name).waiting_since
            since = self._now if waiting_since is None else waiting_since
            below_minimum = max(1, reading.stage.policy.min) - reading.count
            for _ in range(min(reading.change, below_minimum)):
                yield Want(stage=name, since=since, why=str(reading), takes_turn=True)

    def _grow(self, reading: scaling.Reading) -> None:
        name = reading.stage.name
        want = Want(stage=name, since=self._now, why=str(reading), takes_idle=False)
        while reading.change > 0 and reading.count and self._place(want):
            continue
        is_growing = any(member.step in COMING for member in self._layout.members(name))
        is_below_max = reading.count + reading.stage.silent < reading.stage.policy.max
        if is_growing or (is_below_max and self._layout.choose(want)):
            self._plan.queueing.add(name)

    def _successors(self, name: str) -> dict[str, Instance]:
        """By the id of the instance that each replaces."""
        return {member.replaces: member for member in self._layout.members(name) if member.replaces}

    def _replace_draining(self, name: str) -> None:
        successors = self._successors(name)
        for member in self._layout.members(name):
            holder = self._pool.holders.get(member.slot)
            successor = successors.get(member.id)
            if successor and successor.step in RUNNING:
                self._retire(member.id, "its replacement is ready")
            elif holder and holder.drain_s is not None and member.step is not Step.PLANNED:
                why = f"{member.slot} is draining"
                if replacement.is_last_call(holder.drain_s):
                    self._retire(member.id, why)
                    self._plan.still_wanted.add(member.id)
                elif not successor:
                    self._place(self._successor_of(member, why))

    def _successor_of(self, member: Instance, why: str) -> Want:
        return Want(member.stage, self._now, why, by_hand=member.by_hand, replaces=member.id)

    def _roll_out(self, name: str) -> None:
        members = self._layout.members(name)
        successors = self._successors(name)
        unreplaced = [member for member in members if member.id not in successors]
        old = [member for member in unreplaced if member.id in self._outdated]
        # Another start may be about to show that the new version cannot start.
        is_unsure = any(member.step in COMING and not member.replaces for member in members)
        if not old or is_unsure or self._pool.record(name).rollout_failure:
            return
        busy = self._pool.lane(name).busy
        first = min(old, key=lambda member: (member.step is Step.READY, busy.get(member.id, 0)))
        want = self._successor_of(first, f"replacing the {name} on {first.slot}, from a free slot")
        want = replace(want, is_rollout=True, takes_idle=False)
        under_way = sum(successor.step in COMING for successor in successors.values())
        action = replacement.for_rollout(
            instances=len(members) - len(successors.keys() & self._layout.instances.keys()),
            under_way=under_way,
            has_a_slot=bool(self._layout.choose(want)),
            expects_a_slot=self._expects_a_slot(name),
        )
        if action is Action.CREATE:
            self._place(want)
        elif action is Action.RETIRE:
            self._replace_in_place(first, want)
        elif not under_way:
            self._plan.unmet.append((want, "a slot may be about to come free"))

    def _expects_a_slot(self, name: str) -> bool:
        since = self._pool.record(name).waiting_since
        if since is not None and self._now >= since + _PASSING_S:
            return False
        slot_type = self._world.stages[name].slot_type
        return any(
            slot.refusals.get(slot_type) and slot.may_come_free and not self._layout.on(slot.name)
            for slot in self._world.slots.values()
        )

    def _replace_in_place(self, old: Instance, want: Want) -> None:
        self._retire(old.id, "it is out of date")
        share = share_of(self._world.stages[old.stage], self._world.slots[old.slot])
        neighbours = instances.staying(self._layout.on(old.slot))
        if giving_way.fits_one_slot([share, *(neighbour.share for neighbour in neighbours)]):
            why = f"replacing the {old.stage} on {old.slot}, as no slot is free"
            self._put(replace(want, why=why), old.slot)
        else:  # Its share has grown, so it has to wait for a slot like any other.
            self._plan.still_wanted.add(old.id)

    def _place(self, want: Want) -> bool:
        """Whether it has a slot now."""
        choice = self._layout.choose(want)
        if choice is None:
            self._plan.unmet.append((want, self._layout.why_nowhere(want)))
            return False
        donors = [self._layout.instances[victim].stage for victim in choice.victims]
        if choice.cost.free_at > self._now:
            self._layout.promised_to[choice.slot] = want.stage
            self._plan.queueing.update(donors)
            reason = f"{choice.slot}: it is the turn of {', '.join(sorted(set(donors)))}"
            self._plan.unmet.append((want, reason))
            return False
        if not want.is_rollout:
            verb = "move" if donors else "add"
            sources = "".join(f"; from {donor}" for donor in donors)
            want = replace(want, why=f"{verb} {want.stage}, because {want.why}{sources}")
        self._give_way(choice, to=want.stage)
        self._put(want, choice.slot)
        return True

    def _give_way(self, choice: Choice, to: str) -> None:
        for victim in choice.victims:
            self._retire(victim, f"it gives way to {to}")

    def _retire(self, instance_id: str, why: str) -> None:
        instance = self._layout.instances[instance_id]
        if instance.step not in GOING:
            self._plan.retire[instance_id] = why
            self._layout.retire(instance)

    def _put(self, want: Want, slot: str) -> None:
        stage = self._world.stages[want.stage]
        share = share_of(stage, self._world.slots[slot])
        planned = Instance(
            id=f"planned-{len(self._plan.placements)}",
            stage=want.stage,
            slot=slot,
            slot_type=stage.slot_type,
            share=share,
            by_hand=want.by_hand,
            since=self._now,
            replaces=want.replaces,
        )
        self._plan.placements.append(Placement(want, slot, share))
        self._layout.add(planned)
        is_growth = not (want.replaces or want.request)
        if is_growth and (reading := self._readings.get(want.stage)):
            reading.change -= 1
            reading.count += 1

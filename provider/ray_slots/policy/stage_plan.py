"""Which instances the stages should have, and on which slots."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ray_slots.model.instances import COMING, GOING, RUNNING, Instance, Step
from ray_slots.model.pool import PoolState, SlotFacts, Surroundings
from ray_slots.model.spec import Policy, Stage
from ray_slots.policy import giving_way, instances, replacement, scaling
from ray_slots.policy.giving_way import Choice, Occupant, Option
from ray_slots.policy.replacement import Action

_LEAST_TURN_S = 10.0
_PASSING_S = 20.0  # A rollout waits this long for a slot that may only have a short task.
_REASONS_SHOWN = 8


@dataclass(frozen=True)
class Want:
    stage: str
    since: float
    why: str
    request: str = ""  # The id of the `Request`, if there is one.
    by_hand: bool = False
    replaces: str = ""
    is_rollout: bool = False
    takes_idle: bool = True  # Whether an idle instance gives way to it at once,
    takes_turn: bool = False  # and a busy one after its turn.


class Placement(NamedTuple):
    want: Want
    slot: str
    share: float


@dataclass
class StagePlan:
    places: list[Placement] = field(default_factory=list)
    retire: dict[str, str] = field(default_factory=dict)  # By instance: why.
    still_wanted: set[str] = field(default_factory=set)  # Of those, the ones with no successor yet.
    idle_slots: list[str] = field(default_factory=list)  # Their instances would all give way.
    unmet: list[tuple[Want, str]] = field(default_factory=list)  # Each with its reason.
    queueing: set[str] = field(default_factory=set)  # Stages whose requests wait at the door.


def share_of(stage: Stage, slot: SlotFacts) -> float:
    return stage.gpu_bytes / slot.memory if stage.gpu_bytes and slot.memory else stage.gpu_share


def decide(
    pool: PoolState,
    world: Surroundings,
    demands: Mapping[str, scaling.RequestCounts],
    outdated: set[str],
    now: float,
) -> StagePlan:
    return _Planner(pool, world, demands, outdated, now).run()


class _Planner:
    """It works on its own copy of who is where, so that no room is promised twice."""

    def __init__(
        self,
        pool: PoolState,
        world: Surroundings,
        demands: Mapping[str, scaling.RequestCounts],
        outdated: set[str],
        now: float,
    ) -> None:
        self._pool, self._world, self._outdated, self._now = pool, world, outdated, now
        self._plan = StagePlan()
        self._all = {each.id: each for each in pool.instances.values()}
        self._on: dict[str, list[str]] = collections.defaultdict(list)
        for each in self._all.values():
            self._on[each.slot].append(each.id)
        self._awaited: dict[str, str] = {}  # By slot: the stage for which nobody new may come.
        self._nodes = {name: slot.node_type for name, slot in world.slots.items() if slot.node_type}
        for each in self._all.values():
            if each.slot not in pool.holders:
                self._nodes[each.slot] = each.slot_type
        self._counts = collections.Counter(self._nodes.values())
        self._readings = {
            name: scaling.Reading(self._state(name, stage.policy, demands.get(name)))
            for name, stage in world.stages.items()
            if stage.policy
        }

    def _members(self, stage: str) -> list[Instance]:
        return [
            each for each in self._all.values() if each.stage == stage and each.step not in GOING
        ]

    def _state(
        self, name: str, policy: Policy, demand: scaling.RequestCounts | None
    ) -> scaling.StageState:
        pool, members = self._pool, self._members(name)
        replaced, busy = {each.replaces for each in members}, pool.lane(name).busy
        members = [each for each in members if each.id not in replaced]
        serving = [
            e for e in members if e.step is Step.READY or (e.step in RUNNING and e.id in busy)
        ]
        coming = sum(each.step in COMING for each in members)
        coming += sum(each.stage == name and not each.by_hand for each in pool.requests)
        changed_at = pool.record(name).changed_at
        return scaling.StageState(
            name,
            policy,
            tuple(map(self._load, serving)),
            coming,
            math.inf if changed_at is None else self._now - changed_at,
            self._world.stages[name].has_queue,
            self._world.backlogs.get(name),
            demand,
            silent=sum(each.step in RUNNING for each in members) - len(serving),
        )

    def _load(self, instance: Instance) -> scaling.Load:
        service, busy = instance.service, self._pool.lane(instance.stage).busy
        assert service and instance.ready_at is not None
        # On a shared slot, it cannot be told whose the GPU's work is.
        is_shared = len(self._on[instance.slot]) > 1 and service.wish.stage.is_served
        is_known = self._pool.holders[instance.slot].has_utilisation and not is_shared
        return scaling.Load(
            instance.id,
            self._now - instance.ready_at,
            service.utilisation if is_known else None,
            service.queue,
            is_known,
            instance.by_hand,
            busy.get(instance.id, 0),
            is_polled=busy.get(instance.id) == 0,
        )

    def run(self) -> StagePlan:
        for each in self._all.values():
            if each.stage not in self._world.stages:
                self._retire(each, "its stage has left the cluster file")
        for slot in self._world.slots.values():
            self._offer(slot)
        for want in sorted(self._first_wants(), key=lambda each: each.since):
            self._place(want)
        for name in self._world.stages:
            self._replace_draining(name)
            self._roll_out(name)
        for reading in sorted(self._readings.values(), key=scaling.urgency):
            self._grow(reading)
        for reading in self._readings.values():
            while reading.change < 0 and reading.spare:
                self._retire(self._all[reading.spare[0].id], f"because {reading}")
        return self._plan

    def _first_wants(self) -> Iterator[Want]:
        """Those that take turns: of a stage that has no instance, or fewer than its `min`."""
        for each in self._pool.requests:
            why = "it was asked for" if each.is_awaited else "it has lost one"
            turns = not each.is_awaited
            yield Want(each.stage, each.since, why, each.id, each.by_hand, takes_turn=turns)
        for name, reading in self._readings.items():
            since = self._pool.record(name).waiting_since
            for _ in range(min(reading.change, max(1, reading.stage.policy.min) - reading.count)):
                yield Want(
                    name, self._now if since is None else since, str(reading), takes_turn=True
                )

    def _grow(self, reading: scaling.Reading) -> None:
        name = reading.stage.name
        want = Want(name, self._now, str(reading), takes_idle=False)
        while reading.change > 0 and reading.count and self._place(want):
            continue
        has_room = reading.count + reading.stage.silent < reading.stage.policy.max
        if any(each.step in COMING for each in self._members(name)) or (
            has_room and self._choose(want)
        ):
            self._plan.queueing.add(name)

    def _successors(self, name: str) -> dict[str, Instance]:
        return {each.replaces: each for each in self._members(name) if each.replaces}

    def _replace_draining(self, name: str) -> None:
        successors = self._successors(name)
        for each in self._members(name):
            holder, successor = self._pool.holders.get(each.slot), successors.get(each.id)
            if successor and successor.step in RUNNING:
                self._retire(each, "its replacement is ready")
            elif holder and holder.drain_s is not None and each.step is not Step.PLANNED:
                why = f"{each.slot} is draining"
                if replacement.is_last_call(holder.drain_s):
                    self._retire(each, why)
                    self._plan.still_wanted.add(each.id)
                elif not successor:
                    self._place(Want(name, self._now, why, "", each.by_hand, each.id))

    def _roll_out(self, name: str) -> None:
        record, members, busy = self._pool.record(name), self._members(name), self._pool.lane(name)
        successors = self._successors(name)
        old = [each for each in members if each.id in self._outdated and each.id not in successors]
        # Another start may be about to show that the new version cannot start.
        is_unsure = any(each.step in COMING and not each.replaces for each in members)
        if not old or is_unsure or record.rollout_failure:
            return
        member = min(old, key=lambda each: (each.step is Step.READY, busy.busy.get(each.id, 0)))
        why = f"replacing the {name} on {member.slot}, from a free slot"
        want = Want(name, self._now, why, "", member.by_hand, member.id, True, takes_idle=False)
        under_way = sum(each.step in COMING for each in successors.values())
        slot_type, since = self._world.stages[name].slot_type, record.waiting_since
        may_pass = (since is None or self._now < since + _PASSING_S) and any(
            slot.refusals.get(slot_type) and slot.may_come_free and not self._on[slot.name]
            for slot in self._world.slots.values()
        )
        count = len(members) - sum(each in self._all for each in successors)
        action = replacement.for_rollout(count, under_way, bool(self._choose(want)), may_pass)
        if action is Action.CREATE:
            self._place(want)
        elif action is Action.RETIRE:
            why = f"replacing the {name} on {member.slot}, as no slot is free"
            self._retire(member, "it is out of date")
            share = share_of(self._world.stages[name], self._world.slots[member.slot])
            beside = instances.staying([self._all[each] for each in self._on[member.slot]])
            if share + sum(each.share for each in beside) <= 1 + 1e-9:
                self._put(replace(want, why=why), member.slot)
            else:  # Its share has grown, so it has to wait for room like any other.
                self._plan.still_wanted.add(member.id)
        elif not under_way:
            self._plan.unmet.append((want, "a slot may be about to come free"))

    def _offer(self, slot: SlotFacts) -> None:
        """To Ray's work and to other clusters. Those may stay for days, so only the idle go."""
        present = [self._all[each] for each in self._on.get(slot.name, ())]
        if slot.wanted_by:
            self._awaited[slot.name] = slot.wanted_by
        if slot.is_unreachable or not (present or slot.name in self._pool.holders):
            return
        occupants = [self._occupant(each, None, True) for each in present]
        if choice := giving_way.choose([Option(slot.name, 1, occupants)], self._now):
            self._plan.idle_slots.append(slot.name)
            if slot.wanted_by:
                self._give_way(choice, slot.wanted_by)

    def _may_start(self, slot: SlotFacts, slot_type: str) -> bool:
        limits, own = self._world.limits, self._nodes.get(slot.name)
        fits = own == slot_type or self._counts[slot_type] < limits.most.get(slot_type, math.inf)
        return fits and (own is not None or len(self._nodes) < limits.total)

    def _refusal(self, want: Want, slot: SlotFacts) -> str | None:
        """Why it cannot go there, whoever gives way."""
        pool, stage = self._pool, self._world.stages[want.stage]
        holder, setback = pool.holders.get(slot.name), pool.record(want.stage).slot_setbacks
        if slot.name in setback and self._now < setback[slot.name].until:
            return setback[slot.name].cause
        if slot.name in self._awaited:
            return f"is promised to {self._awaited[slot.name]}"
        if slot.is_unreachable:
            return slot.refusals[stage.slot_type] or "cannot be reached"
        if share_of(stage, slot) > 1:
            return "has less GPU memory than the stage's `gpu_share`"
        if holder and holder.drain_s is not None:
            return "is draining"
        if holder and instances.can_host(holder, slot, stage.slot_type):
            return None
        if not self._may_start(slot, stage.slot_type):
            return "`max_workers` is reached; raise it"
        if holder or self._on[slot.name] or instances.is_returning(slot, pool, self._now):
            return None
        nodes = self._counts[str(slot.node_type)]
        gives_way = slot.is_idle and nodes > self._world.limits.least.get(str(slot.node_type), 0)
        is_free = gives_way or instances.takes_holder(slot, stage.slot_type)
        return None if is_free else slot.refusals[stage.slot_type]

    def _occupant(self, instance: Instance, want: Want | None, is_in_the_way: bool) -> Occupant:
        """As it stands to that want, or else to work that is no stage's."""
        lane, reading = self._pool.lane(instance.stage), self._readings.get(instance.stage)
        plain = Occupant(
            instance.id, instance.share, instance.used_at, instance.step in GOING, is_in_the_way
        )
        is_own = want is not None and want.stage == instance.stage
        if is_own or instance.by_hand or instance.step not in RUNNING or not reading:
            return plain
        load = next((each for each in reading.stage.loads if each.id == instance.id), None)
        if not (reading.above_min and reading.is_warm):
            return plain
        is_idle = reading.is_quiet
        if reading.stage.demand:
            is_alone = len(self._on[instance.slot]) == 1
            is_asked = lane.held or instance.id in lane.busy
            is_idle = not (is_asked or instances.works_unasked(instance, is_alone))
        taker = self._readings.get(want.stage) if want else None
        is_spare = load in reading.spare and taker is not None and reading.yields_to(taker)
        if is_spare or (is_idle and (not want or want.takes_idle or not reading.stage.demand)):
            return replace(plain, is_idle=is_idle, gives_way_at=self._now)
        if want and want.takes_turn and reading.stage.demand:
            turn_s = reading.stage.policy.turn_s
            turn_s = max(_LEAST_TURN_S, 3 * instance.start_s) if turn_s is None else turn_s
            # However short, a turn begins only when the door has given it the held requests.
            has_begun = self._pool.door and self._pool.door.serial >= instance.serial
            began = max(instance.ready_at or 0, want.since) if has_begun else self._now + 1
            return replace(plain, gives_way_at=began + turn_s)
        return plain

    def _slots_for(self, want: Want) -> list[SlotFacts]:
        slot_type = self._world.stages[want.stage].slot_type
        return [slot for slot in self._world.slots.values() if slot_type in slot.refusals]

    def _option(self, want: Want, slot: SlotFacts) -> Option:
        stages, holder = self._world.stages, self._pool.holders.get(slot.name)
        stage = stages[want.stage]
        present = [self._all[each] for each in self._on[slot.name]]
        # A node that a planned instance cannot use is about to go, and nobody may keep it.
        types = {stage.slot_type, *(e.slot_type for e in present if e.step is Step.PLANNED)}
        is_hosted = bool(holder and all(instances.can_host(holder, slot, each) for each in types))

        def is_in_the_way(other: Instance) -> bool:
            is_planned_alike = other.step is Step.PLANNED and other.slot_type == stage.slot_type
            is_twin = other.stage == want.stage or instances.clash(stage, stages.get(other.stage))
            return is_twin or not (is_hosted or is_planned_alike)

        occupants = [self._occupant(each, want, is_in_the_way(each)) for each in present]
        setback = self._pool.record(want.stage).slot_setbacks.get(slot.name)
        is_at_hand = is_hosted or (slot.node_type == stage.slot_type and slot.has_room)
        preference = setback.count if setback else 0, not is_at_hand, slot.rank
        return Option(slot.name, share_of(stage, slot), occupants, preference)

    def _choose(self, want: Want) -> Choice | None:
        setback = self._pool.record(want.stage).setback
        has_none = not any(each.step in RUNNING for each in self._members(want.stage))
        if setback and self._now < setback.until and has_none:
            return None
        slots = (each for each in self._slots_for(want) if not self._refusal(want, each))
        return giving_way.choose((self._option(want, each) for each in slots), self._now)

    def _place(self, want: Want) -> bool:
        choice = self._choose(want)
        if choice and choice.at <= self._now:
            donors = "".join(f"; from {self._all[each].stage}" for each in choice.victims)
            verb = "move" if choice.victims else "add"
            why = (
                want.why if want.is_rollout else f"{verb} {want.stage}, because {want.why}{donors}"
            )
            self._give_way(choice, want.stage)
            self._put(replace(want, why=why), choice.slot)
            return True
        if choice:
            names = sorted({self._all[each].stage for each in choice.victims})
            self._awaited[choice.slot] = want.stage
            self._plan.queueing.update(names)
            reason = f"{choice.slot}: it is the turn of {', '.join(names)}"
        else:
            reason = "; ".join(
                self._reason(want, s) for s in self._slots_for(want)[:_REASONS_SHOWN]
            )
        self._plan.unmet.append((want, reason))
        return False

    def _reason(self, want: Want, slot: SlotFacts) -> str:
        names = sorted({self._all[each].stage for each in self._on[slot.name]})
        why = f"has an instance of {', '.join(names)}" if names else "waits after a failure"
        return f"{slot.name}: {self._refusal(want, slot) or why}"

    def _give_way(self, choice: Choice, to: str) -> None:
        for each in choice.victims:
            self._retire(self._all[each], f"it gives way to {to}")

    def _retire(self, instance: Instance, why: str) -> None:
        if instance.step not in GOING:
            self._plan.retire[instance.id] = why
            self._all[instance.id] = replace(instance, step=Step.LEAVING)
            if reading := self._readings.get(instance.stage):
                reading.give_up(instance.id)

    def _put(self, want: Want, name: str) -> None:
        stage, slot = self._world.stages[want.stage], self._world.slots[name]
        share, key = share_of(stage, slot), f"planned-{len(self._plan.places)}"
        self._plan.places.append(Placement(want, name, share))
        planned = Instance(key, want.stage, name, stage.slot_type, share, want.by_hand, self._now)
        self._all[key] = replace(planned, replaces=want.replaces)
        self._on[name].append(key)
        holder = self._pool.holders.get(name)
        if not (holder and instances.can_host(holder, slot, stage.slot_type)):
            self._nodes[name] = stage.slot_type
            self._counts = collections.Counter(self._nodes.values())
        if (reading := self._readings.get(want.stage)) and not (want.replaces or want.request):
            reading.change, reading.count = reading.change - 1, reading.count + 1

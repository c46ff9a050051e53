"""Which instance is on which slot during one round of planning, and where a new one fits."""

from __future__ import annotations

import collections
from dataclasses import dataclass, replace

from ray_slots.model.instances import GOING, RUNNING, Instance, Step
from ray_slots.model.pool import PoolState, SlotFacts, Surroundings
from ray_slots.model.spec import Stage
from ray_slots.policy import giving_way, instances
from ray_slots.policy.giving_way import Choice, Occupant, Option
from ray_slots.policy.scaling import Reading

_LEAST_TURN_S = 10.0
_STARTS_A_TURN = 3
_REASONS_SHOWN = 8


@dataclass(frozen=True)
class Want:
    """For one more instance of a stage."""

    stage: str
    since: float
    why: str
    request: str = ""  # The id of the `InstanceRequest`, if there is one.
    by_hand: bool = False
    replaces: str = ""
    is_rollout: bool = False
    takes_idle: bool = True  # Whether an idle instance gives way to it at once,
    takes_turn: bool = False  # and a busy one after its turn.


def share_of(stage: Stage, slot: SlotFacts) -> float:
    return stage.gpu_bytes / slot.memory if stage.gpu_bytes and slot.memory else stage.gpu_share


class StageLayout:
    """A copy of the pool's instances, so that no part of a slot is promised twice."""

    def __init__(self, pool: PoolState, world: Surroundings, now: float) -> None:
        self.instances = dict(pool.instances)
        self.readings: dict[str, Reading] = {}  # By stage, of those that scale.
        self.promised_to: dict[str, str] = {}  # By slot: for whom nobody new may come.
        self._pool = pool
        self._world = world
        self._now = now
        self._ids_by_slot: dict[str, list[str]] = collections.defaultdict(list)
        # By slot: the type of its node, or of the one that it is about to get.
        self._node_types = {
            name: slot.node_type for name, slot in world.slots.items() if slot.node_type
        }
        for instance in self.instances.values():
            self._ids_by_slot[instance.slot].append(instance.id)
            if instance.slot not in pool.holders:
                self._node_types[instance.slot] = instance.slot_type
        self._node_counts = collections.Counter(self._node_types.values())

    def on(self, slot: str) -> list[Instance]:
        return [self.instances[instance_id] for instance_id in self._ids_by_slot[slot]]

    def members(self, stage: str) -> list[Instance]:
        return [
            instance
            for instance in self.instances.values()
            if instance.stage == stage and instance.step not in GOING
        ]

    def add(self, planned: Instance) -> None:
        self.instances[planned.id] = planned
        self._ids_by_slot[planned.slot].append(planned.id)
        if not self._is_hosted(self._world.slots[planned.slot], planned.slot_type):
            self._node_types[planned.slot] = planned.slot_type
            self._node_counts = collections.Counter(self._node_types.values())

    def retire(self, instance: Instance) -> None:
        self.instances[instance.id] = replace(instance, step=Step.LEAVING)
        if reading := self.readings.get(instance.stage):
            reading.give_up(instance.id)

    def choose(self, want: Want) -> Choice | None:
        setback = self._pool.record(want.stage).setback
        has_none = not any(member.step in RUNNING for member in self.members(want.stage))
        if setback and self._now < setback.until and has_none:
            return None
        slots = [slot for slot in self._slots_for(want) if not self._refusal(want, slot)]
        return giving_way.choose([self._option(want, slot) for slot in slots], self._now)

    def vacate(self, slot: str) -> Choice | None:
        """For Ray's work or another cluster. Those may stay for days, so only the idle go."""
        occupants = [
            self._occupant(instance, want=None, is_in_the_way=True) for instance in self.on(slot)
        ]
        return giving_way.evaluate(Option(slot, share=1, occupants=occupants), self._now)

    def why_nowhere(self, want: Want) -> str:
        reasons = []
        for slot in self._slots_for(want)[:_REASONS_SHOWN]:
            stages = ", ".join(sorted({instance.stage for instance in self.on(slot.name)}))
            otherwise = f"has an instance of {stages}" if stages else "waits after a failure"
            reasons.append(f"{slot.name}: {self._refusal(want, slot) or otherwise}")
        return "; ".join(reasons)

    def _slots_for(self, want: Want) -> list[SlotFacts]:
        slot_type = self._world.stages[want.stage].slot_type
        return [slot for slot in self._world.slots.values() if slot_type in slot.refusals]

    def _is_hosted(self, slot: SlotFacts, slot_type: str) -> bool:
        """Whether the slot has a holder that could run that type's services."""
        holder = self._pool.holders.get(slot.name)
        return holder is not None and instances.can_host(holder, slot, slot_type)

    def _is_within_limits(self, slot: SlotFacts, slot_type: str) -> bool:
        limits = self._world.limits
        present_type = self._node_types.get(slot.name)
        if present_type != slot_type and self._node_counts[slot_type] >= limits.of(slot_type):
            return False
        return present_type is not None or len(self._node_types) < limits.total

    def _refusal(self, want: Want, slot: SlotFacts) -> str | None:
        """Why it cannot go there, whoever gives way."""
        stage = self._world.stages[want.stage]
        holder = self._pool.holders.get(slot.name)
        setback = self._pool.record(want.stage).slot_setbacks.get(slot.name)
        if setback and self._now < setback.until:
            return setback.cause
        if slot.name in self.promised_to:
            return f"is promised to {self.promised_to[slot.name]}"
        if slot.is_unreachable:
            return slot.refusals[stage.slot_type] or "cannot be reached"
        if share_of(stage, slot) > 1:
            return "has less GPU memory than the stage's `gpu_share`"
        if holder and holder.drain_s is not None:
            return "is draining"
        if self._is_hosted(slot, stage.slot_type):
            return None
        if not self._is_within_limits(slot, stage.slot_type):
            return "`max_workers` is reached; raise it"
        if holder or self.on(slot.name) or instances.is_returning(slot, self._pool, self._now):
            return None
        if self._idle_node_may_go(slot) or instances.takes_holder(slot, stage.slot_type):
            return None
        return slot.refusals[stage.slot_type]

    def _idle_node_may_go(self, slot: SlotFacts) -> bool:
        if not (slot.is_idle and slot.node_type):
            return False
        return self._node_counts[slot.node_type] > self._world.limits.least.get(slot.node_type, 0)

    def _option(self, want: Want, slot: SlotFacts) -> Option:
        stages = self._world.stages
        stage = stages[want.stage]
        present = self.on(slot.name)
        # A node that a planned instance cannot use is about to go, and nobody may keep it.
        types = {other.slot_type for other in present if other.step is Step.PLANNED}
        is_hosted = all(self._is_hosted(slot, slot_type) for slot_type in {stage.slot_type, *types})

        def is_in_the_way(other: Instance) -> bool:
            if other.stage == want.stage or instances.clash(stage, stages.get(other.stage)):
                return True
            is_planned_alike = other.step is Step.PLANNED and other.slot_type == stage.slot_type
            return not (is_hosted or is_planned_alike)

        setback = self._pool.record(want.stage).slot_setbacks.get(slot.name)
        has_a_node = is_hosted or (slot.node_type == stage.slot_type and slot.fits_a_holder)
        return Option(
            slot=slot.name,
            share=share_of(stage, slot),
            occupants=[self._occupant(other, want, is_in_the_way(other)) for other in present],
            penalty=setback.count if setback else 0,
            rank=(not has_a_node, slot.rank),
        )

    def _occupant(self, instance: Instance, want: Want | None, is_in_the_way: bool) -> Occupant:
        """As it stands to that want, or else to work that is no stage's."""
        staying = Occupant(
            id=instance.id,
            share=instance.share,
            used_at=instance.used_at,
            is_going=instance.step in GOING,
            is_in_the_way=is_in_the_way,
        )
        reading = self.readings.get(instance.stage)
        is_own = want is not None and want.stage == instance.stage
        if is_own or instance.by_hand or instance.step not in RUNNING:
            return staying
        if not (reading and reading.above_min and reading.is_warm):
            return staying

        is_idle = self._is_idle(instance, reading)
        is_routed = reading.stage.demand is not None
        taker = self.readings.get(want.stage) if want else None
        is_spare = any(load.id == instance.id for load in reading.spare)
        is_of_more_use = is_spare and taker is not None and reading.yields_to(taker)
        if is_of_more_use or (is_idle and (want is None or want.takes_idle or not is_routed)):
            return replace(staying, is_idle=is_idle, gives_way_at=self._now)
        if want and want.takes_turn and is_routed:
            return replace(staying, gives_way_at=self._end_of_turn(instance, reading, want))
        return staying

    def _is_idle(self, instance: Instance, reading: Reading) -> bool:
        if reading.stage.demand is None:
            return reading.is_quiet
        lane = self._pool.lane(instance.stage)
        if lane.held or instance.id in lane.busy:
            return False
        return not instances.works_unasked(instance, is_alone=len(self.on(instance.slot)) == 1)

    def _end_of_turn(self, instance: Instance, reading: Reading, want: Want) -> float:
        turn_s = reading.stage.policy.turn_s
        if turn_s is None:
            turn_s = max(_LEAST_TURN_S, _STARTS_A_TURN * instance.start_s)
        # However short, a turn begins only when the door has given it the held requests.
        door = self._pool.door
        has_begun = door is not None and door.serial >= instance.serial
        begins_at = max(instance.ready_at or 0, want.since) if has_begun else self._now + 1
        return begins_at + turn_s

"""The slots that the stages have: who is on each, and where another instance fits."""

from __future__ import annotations

import collections
from collections.abc import Mapping
from dataclasses import replace

from ray_slots.model.placing import Placement, Resident, SlotFacts, StageNeeds, Want
from ray_slots.policy import giving_way, instances
from ray_slots.policy.giving_way import Choice, Occupant, Option

_SOON_S = 1.0  # Stands for the beginning of a turn, which is when the door hears of the instance.
_QUICK_START_S = 10.0  # Up to this, starts differ mostly by chance.


class StageSlots:
    """A copy for one round, so that no part of a slot is promised twice."""

    def __init__(self, needs: StageNeeds, facts: Mapping[str, SlotFacts], now: float) -> None:
        self.placements: list[Placement] = []
        self.residents: dict[str, list[Resident]] = {slot: [] for slot in needs.holders}  # By slot.
        for resident in needs.residents:
            self.residents.setdefault(resident.slot, []).append(resident)
        self._needs = needs
        self._facts = facts
        self._now = now
        # Whether a stage can spare a second instance shows only when the first has gone.
        self._donors: set[str] = set()

    def instance_counts(self) -> collections.Counter[str]:
        return collections.Counter(
            resident.stage for resident in self._needs.residents if not resident.is_going
        )

    def stages_on(self, slot: str) -> list[str]:
        return sorted({resident.stage for resident in self.residents.get(slot, ())})

    def stages_of(self, choice: Choice) -> tuple[str, ...]:
        """Of its victims."""
        present = self.residents[choice.slot]
        return tuple(sorted({other.stage for other in present if other.id in choice.victims}))

    def is_hosted(self, slot: str, slot_type: str) -> bool:
        """Whether the slot has a holder that could run that type's services."""
        holder = self._needs.holders.get(slot)
        return holder is not None and instances.can_host(holder, self._facts.get(slot), slot_type)

    def refusal(self, want: Want, slot: SlotFacts) -> str | None:
        """Why it cannot go there, whoever gives way."""
        footprint = self._needs.footprints[want.stage]
        setback = footprint.setbacks.get(slot.name)
        holder = self._needs.holders.get(slot.name)
        if setback and self._now < setback.until:
            return setback.cause
        if footprint.share_of(slot) > 1:
            return "has less GPU memory than the stage's `gpu_share`"
        return "is draining" if holder and holder.drain_s is not None else None

    def is_closed_to(self, want: Want, slot: SlotFacts) -> bool:
        """Whether it would not fit beside the instances that never give way."""
        present = self.residents.get(slot.name, ())
        kept = [other.share for other in present if other.is_kept and not other.is_going]
        share = self._needs.footprints[want.stage].share_of(slot)
        return not giving_way.fits_one_slot([share, *kept])

    def option(self, want: Want, slot: SlotFacts) -> Option:
        footprints = self._needs.footprints
        footprint = footprints[want.stage]
        present = self.residents[slot.name]
        # A node that a planned instance cannot use is about to go, and nobody may keep it.
        types = {footprint.slot_type, *(other.slot_type for other in present if other.is_planned)}
        is_hosted = all(self.is_hosted(slot.name, slot_type) for slot_type in types)

        def is_in_the_way(other: Resident) -> bool:
            ports = footprints[other.stage].ports if other.stage in footprints else ()
            if other.stage == want.stage or set(ports) & set(footprint.ports):
                return True
            return not (is_hosted or (other.is_planned and other.slot_type == footprint.slot_type))

        setback = footprint.setbacks.get(slot.name)
        sleepers = self._needs.holders[slot.name].sleepers if is_hosted else ()
        is_asleep_here = any(sleeper.stage == want.stage for sleeper in sleepers)
        return Option(
            slot=slot.name,
            share=footprint.share_of(slot),
            occupants=[self._occupant(other, want, is_in_the_way(other)) for other in present],
            penalty=setback.count if setback else -is_asleep_here,
            rank=(not is_hosted,),
        )

    def _occupant(self, resident: Resident, want: Want, is_in_the_way: bool) -> Occupant:
        staying = Occupant(
            id=resident.id,
            share=resident.share,
            used_at=self._weighted_use(resident),
            is_going=resident.is_going,
            is_in_the_way=is_in_the_way,
        )
        if resident.stage == want.stage or resident.stage in self._donors:
            return staying
        if want.stage in resident.yields_to or (resident.is_idle and want.takes_idle):
            return replace(staying, is_idle=resident.is_idle, gives_way_at=self._now)
        if not want.takes_turn or resident.turn_s is None:
            return staying
        began_at = resident.turn_began_at
        begins_at = self._now + _SOON_S if began_at is None else max(began_at, want.since)
        return replace(staying, gives_way_at=begins_at + resident.turn_s)

    def _weighted_use(self, resident: Resident) -> float:
        """A slower start makes its idle time count for less, and by the square: more requests
        arrive during that start, and each of them waits for longer."""
        times_slower = max(1, resident.start_s / _QUICK_START_S)
        return self._now - (self._now - resident.used_at) / times_slower**2

    def choose(self, want: Want, slots: list[SlotFacts]) -> Choice | None:
        """A stage's only instance would soon want a slot back, so it is the last to give way."""
        options = [self.option(want, slot) for slot in slots if not self.refusal(want, slot)]
        choices = [giving_way.evaluate(option, self._now) for option in options]
        return min(filter(None, choices), key=self._order, default=None)

    def _order(self, choice: Choice) -> tuple[float, bool, Choice]:
        victims = [other for other in self.residents[choice.slot] if other.id in choice.victims]
        is_in_demand = any(victim.is_in_demand for victim in victims)
        return choice.cost.free_at, is_in_demand and choice.cost.penalty >= 0, choice

    def put(self, want: Want, slot: str, victims: tuple[str, ...] = ()) -> None:
        footprint = self._needs.footprints[want.stage]
        share = footprint.share_of(self._facts[slot])
        present = self.residents.setdefault(slot, [])
        for place, other in enumerate(present):
            if other.id in victims:
                present[place] = replace(other, is_going=True)
                self._donors.add(other.stage)
        present.append(
            Resident(want.id, want.stage, slot, footprint.slot_type, share, is_planned=True)
        )
        self.placements.append(Placement(want.id, slot, share, victims))

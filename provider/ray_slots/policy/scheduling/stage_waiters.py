"""The stages as waiters. Each want waits in the line for a slot, and each slot for its holder."""

from __future__ import annotations

import functools
from collections.abc import Sequence

from ray_slots.model.demand import Bundle, Condition, Demand, DemandKind
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import SLOT_LABEL, VERSION_LABEL, slot_label
from ray_slots.model.placing import (
    Shortage,
    SlotFacts,
    StageNeeds,
    StageOrders,
    Want,
    any_holder,
)
from ray_slots.policy.giving_way import Choice
from ray_slots.policy.scheduling import fitting, reasons
from ray_slots.policy.scheduling.decision import GpuHold
from ray_slots.policy.scheduling.observation import Observation
from ray_slots.policy.scheduling.serving import Server
from ray_slots.policy.scheduling.stage_slots import StageSlots
from ray_slots.policy.scheduling.tenants import OwnNode
from ray_slots.policy.scheduling.waiters import Waiter

_REASONS_SHOWN = 8
_OUT_OF_SERVICE = (State.BUSY, State.CORDONED, State.QUARANTINED, State.DRAINING)


class StageWaiters:
    def __init__(self, observed: Observation, server: Server, now: float) -> None:
        self._observed = observed
        self._needs = needs = observed.stages or StageNeeds()
        self._facts = observed.stage_slots
        self._server = server
        self._chooser = server.chooser
        self._now = now
        self._slots = StageSlots(needs, self._facts, now)
        self._wants = {want.id: want for want in needs.wants}
        self._turns: dict[str, Choice] = {}  # By want: the slot that it has after a turn.

    @functools.cached_property
    def _nodes(self) -> dict[str, OwnNode]:
        """By slot."""
        return {node.slot: node for node in self._server.nodes.values() if not node.lingers}

    def demands(self) -> list[Demand]:
        wanted = [
            Demand(DemandKind.STAGE, (self._bundle(want),), want.count, want.stage, id=want.id)
            for want in self._wants.values()
        ]
        return [*filter(None, map(self._holder_for, self._slots.residents)), *wanted]

    def _holder_for(self, slot: str) -> Demand | None:
        node, facts = self._nodes.get(slot), self._facts.get(slot)
        first = next((other for other in self._slots.residents[slot] if other.is_planned), None)
        has_holder = slot in self._needs.holders or (node is not None and node.has_holder)
        if has_holder or not (first and facts and first.slot_type in facts.kinds):
            return None
        return Demand(DemandKind.HOLDER, (facts.holder(first.slot_type),), 1, first.stage, id=slot)

    def _of_type(self, want: Want) -> list[SlotFacts]:
        slot_type = self._needs.footprints[want.stage].slot_type
        return [slot for slot in self._facts.values() if slot_type in slot.kinds]

    def _bundle(self, want: Want) -> Bundle:
        """A holder on any slot that the stage may use, and best on one where it has not failed."""
        footprint = self._needs.footprints[want.stage]
        slots = self._of_type(want)
        kinds = [slot.kinds[footprint.slot_type] for slot in slots]
        refused = {slot.name for slot in slots if self._slots.refusal(want, slot)}
        is_current = Condition(VERSION_LABEL, tuple(sorted({kind.version for kind in kinds})))
        selectors = (
            (is_current, Condition(SLOT_LABEL, tuple(sorted(map(slot_label, names))), False))
            for names in (refused | footprint.setbacks.keys(), refused)
        )
        holder = any_holder(footprint.slot_type, kinds[0].gpus if kinds else 0)
        return holder._replace(selectors=tuple(dict.fromkeys(selectors)))

    def line_up(self, waiters: Sequence[Waiter]) -> None:
        counts = self._slots.instance_counts()
        for waiter in waiters:
            if waiter.kind is DemandKind.STAGE:
                waiter.gpus_had = counts[waiter.demand.name] * max(1, int(waiter.gpus))
                waiter.history.served_at = min(waiter.history.since, self._want(waiter).since)

    def _want(self, waiter: Waiter) -> Want:
        return self._wants[waiter.demand.id]

    def serve_once(self, waiter: Waiter) -> bool:
        """Whether it has been given a slot, or GPUs that it will have."""
        is_served = self._place(waiter)
        waiter.lacking -= is_served
        return is_served

    def _place(self, waiter: Waiter) -> bool:
        """Beside other instances, or else on a slot of its own, or else in another's place."""
        want = self._want(waiter)
        shared = self._among_stages(waiter)
        if shared and _costs_nothing(shared):
            self._share(waiter, shared)
        elif node := self._node_with_room(waiter):
            self._chooser.draft.assign(waiter.whole, node.id)
            self._share(waiter, None, node.slot)
        elif pick := self._server.soon_free(waiter):
            self._server.give(waiter, pick)
            self._slots.put(want, pick.offer.slot.name)
        elif shared and shared.cost.free_at <= self._now:
            self._share(waiter, shared)
        else:
            return self._wait(waiter, shared)
        return True

    def _share(self, waiter: Waiter, choice: Choice | None, slot: str = "") -> None:
        slot = choice.slot if choice else slot
        self._hold(waiter, slot)
        self._slots.put(self._want(waiter), slot, choice.victims if choice else ())
        waiter.gpus_had += max(1, int(waiter.gpus))

    def _wait(self, waiter: Waiter, shared: Choice | None) -> bool:
        """For another stage's turn to end, and for Ray's work to give way. The first will do."""
        want = self._want(waiter)
        if shared and want.id not in self._turns:
            self._turns[want.id] = shared
            self._hold(waiter, shared.slot)
        may_ask = not waiter.has_taken_busy_gpus
        pick = self._chooser.choose(waiter, waiter.whole, may_ask) if want.is_patient else None
        if pick:
            self._server.give(waiter, pick)
        return pick is not None

    def _hold(self, waiter: Waiter, slot: str) -> None:
        gpus = self._observed.offers.gpu_keys[slot]
        self._chooser.draft.holds.update(dict.fromkeys(gpus, GpuHold(waiter.name)))
        self._chooser.forget()

    def _among_stages(self, waiter: Waiter) -> Choice | None:
        want = self._want(waiter)
        had = (slot for slot in self._of_type(want) if slot.name in self._slots.residents)
        allowed = [slot for slot in had if not self._obstacle(waiter, slot.name)]
        return self._slots.choose(want, allowed)

    def _obstacle(self, waiter: Waiter, slot: str) -> str | None:
        """Outside the stages, for a slot that they have."""
        slot_type = self._needs.footprints[waiter.demand.name].slot_type
        offer = self._observed.offers.by_slot_and_type[slot, slot_type]
        if self._observed.slot_map.statuses[slot].state is State.UNREACHABLE:
            return "cannot be reached"
        is_placed_on = any(placement.slot == slot for placement in self._slots.placements)
        is_awaited = any(choice.slot == slot for choice in self._turns.values())
        has_no_holder = slot not in self._needs.holders
        if (is_placed_on or has_no_holder) and not is_awaited:  # The stages hold its GPUs.
            return None
        if self._slots.is_hosted(slot, slot_type):
            return next(filter(None, map(self._chooser.promised_away, offer.gpu_keys)), None)
        return self._chooser.obstacle(offer)

    def _node_with_room(self, waiter: Waiter) -> OwnNode | None:
        draft = self._chooser.draft
        best = waiter.whole._replace(selectors=waiter.demand.bundles[0].selectors[:1])
        for slot, node in self._nodes.items():
            is_open = node.id in draft.unused and slot not in self._slots.residents
            is_ours = not (node.kept_by or any(map(self._chooser.promised_away, node.gpus)))
            if is_open and is_ours and fitting.fits(best, draft.unused[node.id]):
                return node
        return None

    def answer(self, waiters: Sequence[Waiter], giving_way: dict[str, str]) -> StageOrders:
        """`giving_way` has the slots that other work is to have, each with the reason."""
        residents = self._slots.residents
        wanting = [waiter for waiter in waiters if waiter.kind is DemandKind.STAGE]
        placed = [placement.want for placement in self._slots.placements]
        return StageOrders(
            basis=self._needs.basis,
            placements=tuple(self._slots.placements),
            shortages={
                waiter.demand.id: self._shortage(waiter)
                for waiter in wanting
                if waiter.demand.count and waiter.demand.id not in placed
            },
            have_room=tuple(waiter.demand.name for waiter in wanting if self._has_room(waiter)),
            retire={
                resident.id: why
                for slot, why in giving_way.items()
                for resident in residents.get(slot, ())
                if resident.yields_to_work(self._now)
            },
            has_rivals=any(waiter.rivals for waiter in waiters if waiter.is_for_a_stage),
            lost=self._lost(waiters),
            slots={slot: self._facts[slot] for slot in residents if slot in self._facts},
        )

    def _has_room(self, waiter: Waiter) -> bool:
        if waiter.lacking or waiter.delayed:
            return False
        return bool(
            self._among_stages(waiter)
            or self._node_with_room(waiter)
            or self._server.soon_free(waiter)
        )

    def _shortage(self, waiter: Waiter) -> Shortage:
        want = self._want(waiter)
        slots = self._of_type(want)
        statuses = self._observed.slot_map.statuses
        may_pass = any(
            slot.name not in self._slots.residents
            and statuses[slot.name].state not in _OUT_OF_SERVICE
            and not self._slots.refusal(want, slot)
            for slot in slots
        )
        if turn := self._turns.get(want.id):
            behind = self._slots.stages_of(turn)
            return Shortage(f"{turn.slot}: it is the turn of {', '.join(behind)}", behind, may_pass)
        causes = (f"{slot.name}: {self._why_not(waiter, slot)}" for slot in slots[:_REASONS_SHOWN])
        why = waiter.why if waiter.delayed else "; ".join(causes)
        is_hopeless = not waiter.delayed and all(self._is_closed(want, slot) for slot in slots)
        why = why or "its type has no slot just now"
        return Shortage(why, may_pass=may_pass, is_hopeless=is_hopeless)

    def _is_closed(self, want: Want, slot: SlotFacts) -> bool:
        """Whether no turn will bring it this slot."""
        state = self._observed.slot_map.statuses[slot.name].state
        node = self._nodes.get(slot.name)
        is_other_type = node and node.type != self._needs.footprints[want.stage].slot_type
        if node and is_other_type and not node.has_holder and self._chooser.draft.is_minimum(node):
            return True
        has_work = bool(self._chooser.tenants_of(slot.name))  # Ours, or another cluster's.
        is_out = state is State.UNREACHABLE or (state in _OUT_OF_SERVICE and not has_work)
        return is_out or self._slots.is_closed_to(want, slot)

    def _why_not(self, waiter: Waiter, slot: SlotFacts) -> str:
        if refusal := self._slots.refusal(self._want(waiter), slot):
            return refusal
        if stages := self._slots.stages_on(slot.name):
            return self._obstacle(waiter, slot.name) or f"has an instance of {', '.join(stages)}"
        slot_type = self._needs.footprints[waiter.demand.name].slot_type
        offer = self._observed.offers.by_slot_and_type[slot.name, slot_type]
        return self._chooser.obstacle(offer) or reasons.in_the_way(waiter, offer, self._chooser)

    def _lost(self, waiters: Sequence[Waiter]) -> dict[str, str]:
        lost = {}
        for slot, present in self._slots.residents.items():
            first = next((other for other in present if other.is_planned), None)
            facts = self._facts.get(slot)
            if first and not (facts and first.slot_type in facts.kinds):
                lost[slot] = "it has left the cluster file"
            elif first and self._observed.slot_map.statuses[slot].state is State.UNREACHABLE:
                lost[slot] = "it cannot be reached"
        for waiter in waiters:
            if waiter.kind is DemandKind.HOLDER and waiter.has_lost_its_slot(self._now):
                lost[waiter.demand.id] = reasons.blocked(
                    waiter, self._observed.offers, self._chooser
                )
        return lost


def _costs_nothing(choice: Choice) -> bool:
    return not (choice.victims or choice.cost.awaits_a_leaver or choice.cost.penalty > 0)

"""The best slot to promise to one bundle, given what earlier waiters have been promised."""

from __future__ import annotations

import collections
import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ray_slots.model.demand import Activity, Bundle, DemandKind
from ray_slots.model.nodes import Slot
from ray_slots.model.sharing import Notice, Use
from ray_slots.policy import giving_way, placement
from ray_slots.policy.giving_way import Occupant, Option
from ray_slots.policy.scheduling import fitting
from ray_slots.policy.scheduling.draft import Draft
from ray_slots.policy.scheduling.fairness import TURN_S, Neighbours
from ray_slots.policy.scheduling.observation import Observation, SchedulerMemory
from ray_slots.policy.scheduling.offers import SlotOffer
from ray_slots.policy.scheduling.tenants import ForeignNode, OwnNode, Tenant
from ray_slots.policy.scheduling.waiters import Waiter

_SOON_S = 1.0  # Stands for the end of another cluster's turn, which only that cluster knows.


class Stance(enum.Enum):
    """How a tenant stands to a waiter that wants its GPUs."""

    LEAVES = enum.auto()  # It is idle, or on its way out already.
    BUSY = enum.auto()  # It may have to leave when its turn is over.
    STAYS = enum.auto()


class Turn(NamedTuple):
    ends_at: float
    owners_gpus: float  # Of its type, or of its cluster by weight. Who has most gives first.


class PickCost(NamedTuple):
    """Picks are compared by these, in this order. Lower is better."""

    waits_for_work: bool
    is_unordered: bool  # No stage has asked for this very slot.
    width: int
    giving_way: giving_way.Cost


class Pick(NamedTuple):
    cost: PickCost
    offer: SlotOffer
    tenants: tuple[Tenant, ...]
    takes_busy_gpus: bool  # Some tenants are busy, and have not been asked before.

    @property
    def free_at(self) -> float:
        """When the last of the tenants is to give way."""
        return self.cost.giving_way.free_at


class Chooser:
    def __init__(
        self,
        observed: Observation,
        tenants: Mapping[str, Tenant],
        neighbours: Neighbours,
        draft: Draft,
        memory: SchedulerMemory,
        now: float,
    ) -> None:
        """`tenants` are by GPU."""
        self.draft = draft
        self._observed = observed
        self._gpu_keys = observed.offers.gpu_keys
        self._tenants = tenants
        self._neighbours = neighbours
        self._memory = memory
        self._now = now
        self._ordered_slots = {
            gpu: slot for slot in observed.stage_orders for gpu in self._gpu_keys.get(slot, ())
        }
        own = {gpu: tenant for gpu, tenant in tenants.items() if isinstance(tenant, OwnNode)}
        self._busy_gpus = {gpu for gpu, node in own.items() if node.use is Use.BUSY}
        self._movable_gpus_by_type = collections.Counter(
            node.type for node in own.values() if node.use is not Use.GOING and not node.kept_by
        )
        # A round would otherwise look at every slot again for each node that it promises.
        self._best_by_host: dict[str, dict[tuple[Bundle, DemandKind], Pick | None]] = {}

    def forget(self, host: str | None = None) -> None:
        """After a change to the draft, on one host or on any."""
        if host is None:
            self._best_by_host.clear()
        else:
            self._best_by_host.pop(host, None)

    def displace(self, tenant: Tenant) -> None:
        """It is to give way, so later waiters may look at its GPUs too."""
        self.draft.displace(tenant)
        self._busy_gpus.difference_update(tenant.gpus)

    def choose(self, waiter: Waiter, bundle: Bundle, may_take_busy_gpus: bool) -> Pick | None:
        """By the first of a `fallback_strategy`'s selectors for which no work is in the way."""
        for selector in bundle.selectors[:-1]:
            preferred = bundle._replace(selectors=(selector,))
            pick = self._cheapest(waiter, preferred, may_take_busy_gpus=False)
            if pick and not pick.cost.waits_for_work:
                return pick
        return self._cheapest(waiter, bundle, may_take_busy_gpus)

    def _cheapest(self, waiter: Waiter, bundle: Bundle, may_take_busy_gpus: bool) -> Pick | None:
        """Free GPUs, idle ones, those that are being freed, and only then busy ones."""
        offers_by_host = self._observed.offers.fitting_by_host(bundle)
        key = bundle, waiter.kind
        picks = []
        for host, offers in offers_by_host.items():
            known = self._best_by_host.setdefault(host, {})
            if key not in known:
                known[key] = self._best_of(waiter, offers, may_take_busy_gpus=False)
            picks.append(known[key])
        best = min(filter(None, picks), key=lambda pick: pick.cost, default=None)
        if best is None and may_take_busy_gpus:
            for offers in offers_by_host.values():
                best = self._best_of(waiter, offers, may_take_busy_gpus=True, best=best)
        return best

    def _best_of(
        self,
        waiter: Waiter,
        offers: Sequence[SlotOffer],
        may_take_busy_gpus: bool,
        best: Pick | None = None,
    ) -> Pick | None:
        """The offers are one host's, the narrowest first."""
        for offer in offers:
            is_wider = best is not None and offer.width > best.offer.width
            if best and is_wider and (may_take_busy_gpus or not best.cost.waits_for_work):
                break  # A wider one would be no sooner.
            is_busy = not self._busy_gpus.isdisjoint(self._gpu_keys[offer.slot.name])
            if is_busy and not may_take_busy_gpus:
                continue
            pick = self._pick(waiter, offer, may_take_busy_gpus)
            is_better = pick is not None and (best is None or pick.cost < best.cost)
            if is_better and not self.obstacle(waiter, offer):
                best = pick
        return best

    def tenants_on(self, slot: Slot) -> tuple[Tenant, ...]:
        found = (self._tenants.get(gpu) for gpu in self._gpu_keys[slot.name])
        return tuple({tenant.id: tenant for tenant in found if tenant}.values())

    def obstacle(self, waiter: Waiter, offer: SlotOffer) -> str | None:
        """What would keep the waiter off this slot even if its tenants gave way."""
        slot = offer.slot
        status = self._observed.slot_map.statuses[slot.name]
        if not status.usable or offer.type in status.blocked_types:
            return f"is {placement.refusal(status, offer.type)}"
        is_its_order = (
            waiter.kind is DemandKind.HOLDER
            and self._observed.stage_orders.get(slot.name) == offer.type
        )
        for gpu in self._gpu_keys[slot.name]:
            if claimant := self._neighbours.claimants.get(gpu):
                return f"is promised to {claimant.who}"
            if hold := self.draft.holds.get(gpu):
                return f"is promised to {hold.who}"
            ordered_slot = self._ordered_slots.get(gpu)
            if ordered_slot and not (is_its_order and ordered_slot == slot.name):
                return "is promised to a stage"
        return self.draft.limit_against(offer.type, self.tenants_on(slot))

    def is_overdue(self, tenant: Tenant) -> bool:
        """Whether it was asked to give way so long ago that nobody waits for it any more."""
        is_finishing = tenant.activity in (Activity.STORING, Activity.ENDING)
        if isinstance(tenant, OwnNode) and is_finishing:
            return False
        return self._now > self._memory.patience_ends.get(tenant.id, self._now)

    def _pick(self, waiter: Waiter, offer: SlotOffer, may_take_busy_gpus: bool) -> Pick | None:
        slot = offer.slot
        tenants = self.tenants_on(slot)
        occupants = []
        turns = []
        for tenant in tenants:
            stance = self._stance(tenant, waiter, offer)
            if stance is Stance.LEAVES:
                occupants.append(self._occupant(tenant, gives_way_at=self._now))
                continue
            if stance is Stance.STAYS or not may_take_busy_gpus:
                return None
            turn = self._turn(tenant, waiter, offer)
            if turn is None:
                return None
            turns.append(turn)
            occupants.append(self._occupant(tenant, gives_way_at=turn.ends_at))

        # Nobody knows when a task will end. The fewer there are to wait for, the sooner it is.
        working = sum(not (occupant.is_idle or occupant.is_going) for occupant in occupants)
        most_gpus = max((turn.owners_gpus for turn in turns), default=0)
        option = Option(
            slot=slot.name,
            share=1,
            occupants=occupants,
            penalty=working + len(turns) + 1 / (1 + most_gpus),
            rank=self._rank(offer, is_soon_free=not working),
        )
        choice = giving_way.evaluate(option, self._now)
        assert choice, "every occupant gives way"
        cost = PickCost(
            waits_for_work=working > 0,
            is_unordered=slot.name not in self._observed.stage_orders,
            width=offer.width,
            giving_way=choice.cost,
        )
        return Pick(cost, offer, tenants, takes_busy_gpus=bool(turns))

    def _occupant(self, tenant: Tenant, gives_way_at: float) -> Occupant:
        is_idle = self.draft.is_idle(tenant)
        return Occupant(
            id=tenant.id,
            share=1,
            used_at=tenant.used_at if is_idle else tenant.up_at,
            is_going=tenant.activity is Activity.ENDING,
            is_in_the_way=True,
            is_idle=is_idle,
            gives_way_at=gives_way_at,
        )

    def _rank(self, offer: SlotOffer, is_soon_free: bool) -> tuple[float, ...]:
        slot_map = self._observed.slot_map
        if not is_soon_free:  # What is warm or cooling now says nothing about then.
            return slot_map.host_positions[offer.slot.host], offer.slot.rank
        occupied_gpus = {
            gpu
            for name in offer.slot.overlaps
            for gpu in self._gpu_keys[name]
            if gpu in self._tenants or gpu in self.draft.holds
        }
        return placement.rank(slot_map, offer.slot, offer.type, occupied_gpus)

    def _stance(self, tenant: Tenant, waiter: Waiter, offer: SlotOffer) -> Stance:
        on_slot = tenant if isinstance(tenant, OwnNode) and tenant.slot == offer.slot.name else None
        if tenant.kept_by or self.is_overdue(tenant):
            return Stance.STAYS
        if on_slot and waiter.kind is DemandKind.STAGE:  # The stages' planner has seen that node.
            return Stance.STAYS
        if not self.draft.is_staying(tenant):
            return Stance.LEAVES
        if not self.draft.is_idle(tenant):
            is_claimed = isinstance(tenant, ForeignNode) and tenant.gpus[0] in self._memory.claims
            return Stance.LEAVES if is_claimed else Stance.BUSY
        if tenant.use is Use.SPARE and waiter.kind is DemandKind.RESERVE:
            return Stance.STAYS
        if on_slot and on_slot.has_only_idle_instances:
            return Stance.STAYS if waiter.is_for_a_stage else Stance.LEAVES
        if on_slot and on_slot.type == offer.type:  # A new node would be no different.
            return Stance.STAYS
        return Stance.LEAVES

    def _turn(self, tenant: Tenant, waiter: Waiter, offer: SlotOffer) -> Turn | None:
        """When a busy tenant gives way to this waiter. None if it does not."""
        moved_gpus = max(offer.width, tenant.width)
        if isinstance(tenant, OwnNode):
            return self._own_turn(tenant, waiter, offer, moved_gpus)
        assert isinstance(tenant, ForeignNode) and tenant.notice, "a silent one stays"
        return self._foreign_turn(tenant.notice, waiter, offer, moved_gpus)

    def _own_turn(
        self, node: OwnNode, waiter: Waiter, offer: SlotOffer, moved_gpus: int
    ) -> Turn | None:
        if not offer.slot.overlaps:
            return None
        # Ray decides what runs on a node, so in these two cases a restart would change nothing.
        if waiter.kind is DemandKind.TASKS and fitting.fits(waiter.demand.bundles[0], node.total):
            return None
        if waiter.would_lose(offer.capacity):
            return None
        owners_gpus = self._movable_gpus_by_type[node.type]
        would_have_more = waiter.gpus_had + moved_gpus > owners_gpus - moved_gpus
        if waiter.gpus_had and would_have_more:
            return None
        return Turn(node.up_at + TURN_S, owners_gpus)

    def _foreign_turn(
        self, other: Notice, waiter: Waiter, offer: SlotOffer, moved_gpus: int
    ) -> Turn | None:
        ours, theirs = self._neighbours.standings(other, self.draft.holds)
        for tenant in self.tenants_on(offer.slot):
            if isinstance(tenant, OwnNode) and tenant.use is not Use.GOING:
                ours = ours.plus(-tenant.width)
        owners_gpus = theirs.gpus / theirs.share
        if ours.plus(moved_gpus).is_at_most(theirs.plus(-moved_gpus)):
            return Turn(self._now, owners_gpus)
        is_unserved_wide_work = waiter.gpus > 1 and not waiter.gpus_had
        if (is_unserved_wide_work or not ours.gpus) and ours.is_at_most(theirs):
            return Turn(self._now + _SOON_S, owners_gpus)
        return None

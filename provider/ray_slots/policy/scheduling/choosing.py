"""The best slot to promise to one bundle, given what earlier waiters have been promised."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ray_slots.model.demand import Bundle, DemandKind
from ray_slots.model.nodes import Shape, gpu_key, slot_name_for
from ray_slots.model.placing import StageNeeds
from ray_slots.model.sharing import Use
from ray_slots.policy import giving_way, placement
from ray_slots.policy.giving_way import Occupant, Option
from ray_slots.policy.scheduling import fitting
from ray_slots.policy.scheduling.draft import Draft
from ray_slots.policy.scheduling.fairness import Neighbours
from ray_slots.policy.scheduling.observation import Observation, SchedulerMemory
from ray_slots.policy.scheduling.offers import SlotOffer
from ray_slots.policy.scheduling.tenants import OwnNode, Tenant
from ray_slots.policy.scheduling.turns import Ask, Stance, Turns
from ray_slots.policy.scheduling.waiters import Waiter


class PickCost(NamedTuple):
    """Picks are compared by these, in this order. Lower is better."""

    waits_for_work: bool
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


class _Delay(NamedTuple):
    """Of a GPU that work has yet to leave. Lower is better."""

    is_unasked: bool
    is_unclaimed: bool  # So that the choice stays the same from round to round.
    turn_ends_at: float
    tenant: str  # Keeps the GPUs of one node together.
    gpu: str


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
        self.turns = Turns(tenants, neighbours, memory, now)
        self._observed = observed
        self._statuses = observed.slot_map.statuses
        self._gpu_keys = observed.offers.gpu_keys
        self._tenants = tenants
        self._memory = memory
        self._now = now
        self.claimants = neighbours.claimants
        stages = observed.stages or StageNeeds()
        self._stages_slots = {*stages.holders, *(resident.slot for resident in stages.residents)}
        self._busy_gpus = {
            gpu
            for gpu, tenant in tenants.items()
            if isinstance(tenant, OwnNode) and tenant.use is Use.BUSY
        }
        # A round would otherwise look at every slot again for each node that it promises.
        self._best_by_host: dict[str, dict[tuple[Bundle, str], Pick | None]] = {}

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
            pick = self._cheapest(Ask(waiter, preferred, may_take_busy_gpus=False))
            if pick and not pick.cost.waits_for_work:
                return pick
        return self._cheapest(Ask(waiter, bundle, may_take_busy_gpus))

    def _cheapest(self, ask: Ask) -> Pick | None:
        """Free GPUs, idle ones, those that are being freed, and only then busy ones."""
        offers_by_host = self._offers_by_host(ask)
        key = ask.bundle, ask.waiter.demand.key
        gently = ask._replace(may_take_busy_gpus=False)
        picks = []
        for host, offers in offers_by_host.items():
            known = self._best_by_host.setdefault(host, {})
            if key not in known:
                known[key] = self._best_of(gently, offers)
            picks.append(known[key])
        best = min(filter(None, picks), key=lambda pick: pick.cost, default=None)
        if best is None and ask.may_take_busy_gpus:
            for offers in offers_by_host.values():
                best = self._best_of(ask, offers, best)
        return best

    def _offers_by_host(self, ask: Ask) -> Mapping[str, Sequence[SlotOffer]]:
        """Work without a GPU starts a node with one only if nothing else could serve it."""
        every = self._observed.offers.fitting_by_host(ask.bundle)
        is_spread = ask.waiter.demand.strategy == "STRICT_SPREAD"
        if ask.bundle.gpus or is_spread or fitting.is_limited_per_node(ask.bundle):
            return every
        without_gpus = {
            host: [narrowest]
            for host, (narrowest, *_) in every.items()
            if narrowest.slot.borrowed_type and self._statuses[narrowest.slot.name].usable
        }
        return without_gpus or every

    def _best_of(
        self, ask: Ask, offers: Sequence[SlotOffer], best: Pick | None = None
    ) -> Pick | None:
        """The offers are one host's, the narrowest first."""
        joined: dict[Shape, tuple[str, ...] | None] = {}  # Twin slots would choose the same GPUs.
        for listed in offers:
            is_wider = best is not None and listed.width > best.offer.width
            if best and is_wider and (ask.may_take_busy_gpus or not best.cost.waits_for_work):
                break  # A wider one would be no sooner.
            if ask.waiter.kind is DemandKind.STAGE and listed.slot.name in self._stages_slots:
                continue  # `stage_slots.py` knows better who gives way there.
            offer = listed
            if listed.slot.takes_any:
                if listed.shape not in joined:
                    joined[listed.shape] = self._best_gpus(ask, listed)
                if not (gpus := joined[listed.shape]):
                    continue
                offer = listed.on(gpus)
            if not (ask.may_take_busy_gpus or self._busy_gpus.isdisjoint(offer.gpu_keys)):
                continue
            pick = self._pick(ask, offer)
            is_better = pick is not None and (best is None or pick.cost < best.cost)
            if is_better and not self.obstacle(offer):
                best = pick
        return best

    def _best_gpus(self, ask: Ask, offer: SlotOffer) -> tuple[str, ...] | None:
        """The best connected of those that nobody works on, or else all those and the soonest."""
        slot = offer.slot
        empty: list[str] = []
        idle: list[str] = []
        delays: list[_Delay] = []
        for gpu in slot.gpus:
            key = gpu_key(slot.host, gpu)
            if key in self._busy_gpus and not ask.may_take_busy_gpus:
                continue
            if self.gpu_obstacle(slot.host, gpu):
                continue
            tenant = self._tenants.get(key)
            stance = tenant and self.turns.stance(tenant, ask, offer, self.draft)
            is_claimed = key in self._memory.claims
            if tenant is None or (stance is Stance.LEAVES and tenant.is_vacating):
                empty.append(gpu)
            elif stance is Stance.LEAVES and self.draft.is_idle(tenant):
                (empty if is_claimed else idle).append(gpu)
            elif stance is Stance.LEAVES:
                delays.append(_Delay(False, not is_claimed, self._now, tenant.id, gpu))
            elif stance is Stance.BUSY and ask.may_take_busy_gpus:
                delays += self._delay_of_turn(tenant, ask, offer, gpu, is_claimed)
        unused = tuple(gpu for gpu in slot.gpus if gpu in empty or gpu in idle)
        if len(unused) >= offer.width:
            return self._observed.offers.closest(slot.name, unused, offer.width, tuple(empty))
        chosen = [*unused, *(delay.gpu for delay in sorted(delays))][: offer.width]
        if len(chosen) < offer.width:
            return None
        return tuple(gpu for gpu in slot.gpus if gpu in chosen)

    def _delay_of_turn(
        self, tenant: Tenant, ask: Ask, offer: SlotOffer, gpu: str, is_claimed: bool
    ) -> list[_Delay]:
        turn = self.turns.turn(tenant, ask, offer, self.tenants_of(offer.slot.name), self.draft)
        if turn is None:
            return []
        return [_Delay(True, not is_claimed, max(turn.ends_at, self._now), tenant.id, gpu)]

    def tenants_of(self, slot: str) -> tuple[Tenant, ...]:
        """On any GPU that the slot could use."""
        return self.tenants_on(self._gpu_keys[slot])

    def tenants_on(self, gpus: Sequence[str]) -> tuple[Tenant, ...]:
        found = (self._tenants.get(gpu) for gpu in gpus)
        return tuple({tenant.id: tenant for tenant in found if tenant}.values())

    def gpu_obstacle(self, host: str, gpu: str) -> str | None:
        """What keeps one GPU from being joined, even if its tenant gave way."""
        status = self._statuses[slot_name_for(host, (gpu,))]
        if not status.usable:
            return f"is {placement.refusal(status, '')}"
        return self.promised_away(gpu_key(host, gpu))

    def promised_away(self, gpu: str) -> str | None:
        if claimant := self.claimants.get(gpu):
            return f"is promised to {claimant.who}"
        if hold := self.draft.holds.get(gpu):
            return f"is promised to {hold.who}"
        return None

    def obstacle(self, offer: SlotOffer) -> str | None:
        """What would keep a new node off this slot even if its tenants gave way."""
        slot = offer.slot
        status = self._statuses[slot.name]
        if not status.usable or offer.type in status.blocked_types:
            return f"is {placement.refusal(status, offer.type)}"
        for gpu in offer.gpu_keys:
            if promised := self.promised_away(gpu):
                return promised
        tenants = self.tenants_on(offer.gpu_keys)
        if slot.takes_any:
            leaving = [tenant.node_id for tenant in tenants if isinstance(tenant, OwnNode)]
            is_occupied = status.node and status.node.id not in leaving
            if is_occupied or slot.name in self.draft.unused:
                return "has another node"
        return self.draft.limit_against(offer.type, tenants) if offer.is_counted else None

    def _pick(self, ask: Ask, offer: SlotOffer) -> Pick | None:
        slot = offer.slot
        tenants = self.tenants_on(offer.gpu_keys)
        occupants = []
        turns = []
        for tenant in tenants:
            stance = self.turns.stance(tenant, ask, offer, self.draft)
            if stance is Stance.LEAVES:
                occupants.append(self._occupant(tenant, gives_way_at=self._now))
                continue
            if stance is Stance.STAYS or not ask.may_take_busy_gpus:
                return None
            turn = self.turns.turn(tenant, ask, offer, tenants, self.draft)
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
            is_going=tenant.is_vacating,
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

"""The best slot for one bundle, given what earlier waiters have been promised."""

from __future__ import annotations

import collections
import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ray_slots.model.demand import Activity, Bundle, Capacity, DemandKind
from ray_slots.model.nodes import Slot
from ray_slots.model.sharing import Use
from ray_slots.policy import giving_way, placement
from ray_slots.policy.giving_way import Occupant, Option
from ray_slots.policy.scheduling.fairness import TURN_S, Neighbours, is_fair
from ray_slots.policy.scheduling.observed import GpuHold, Observation, SchedulerMemory
from ray_slots.policy.scheduling.tenants import Tenant
from ray_slots.policy.scheduling.waiters import Waiter

# Ray's count of waiting tasks can be a second old, and a drain cannot be taken back.
SURE_S = 1.2
STAGES = (DemandKind.HOLDER, DemandKind.STAGE)


@dataclass
class Draft:
    """This round's promises. A group that does not get all of its GPUs has its own taken back."""

    rooms: dict[str, Capacity]  # What is left on each node, and on each slot that has been picked.
    counts: collections.Counter[str]  # By type: the nodes that stay, or are to come.
    holds: dict[str, GpuHold] = field(default_factory=dict)  # By GPU.
    needed: set[str] = field(default_factory=set)  # The nodes that have work coming,
    reserved: set[str] = field(default_factory=set)  # those that have only been asked for,
    leaving: set[str] = field(default_factory=set)  # and the tenants that are to give way.

    def copy(self) -> Draft:
        return Draft(**{name: copy.copy(value) for name, value in vars(self).items()})


class Pick(NamedTuple):
    cost: tuple[Any, ...]
    slot: Slot
    type: str
    tenants: tuple[Tenant, ...]
    at: float  # When the last of them is to give way.
    presses: bool  # Some are busy, and have not been asked before.


class Chooser:
    def __init__(
        self,
        observed: Observation,
        on: Mapping[str, Tenant],
        neighbours: Neighbours,
        draft: Draft,
        memory: SchedulerMemory,
        now: float,
    ) -> None:
        self.draft = draft
        self._observed, self._on, self._neighbours = observed, on, neighbours
        self._memory, self._now = memory, now
        self._places = {host: place for place, host in enumerate(observed.offers.gpus)}
        self._promised = {
            gpu: name for name in observed.promised for gpu in observed.offers.keys.get(name, ())
        }
        self._best: dict[str, dict[tuple[Bundle, DemandKind], Pick | None]] = {}  # By host.
        # In a full cluster, this is what most slots are passed over by.
        self._shut = {gpu for gpu, each in on.items() if each.slot and each.use is Use.BUSY}
        self._gpus_of: collections.Counter[str] = collections.Counter(
            each.type for each in on.values() if each.use is not Use.GOING and not each.kept_by
        )

    def forget(self, host: str | None = None) -> None:
        """After a change to the draft, on one host or on any."""
        if host is None:
            self._best.clear()
        else:
            self._best.pop(host, None)

    def open_up(self, tenant: Tenant) -> None:
        """It is to give way, so later waiters may look at its GPUs too."""
        self._shut.difference_update(tenant.gpus)

    def choose(self, waiter: Waiter, bundle: Bundle, may_press: bool) -> Pick | None:
        """Free GPUs, idle ones, those that are being freed, and only then busy ones."""
        by_host, key = self._observed.offers.fitting(bundle), (bundle, waiter.request.kind)
        picks = []
        for host, slots in by_host.items():
            known = self._best.setdefault(host, {})
            if key not in known:
                known[key] = self._best_of(waiter, slots, presses=False)
            picks.append(known[key])
        best = min(filter(None, picks), key=lambda each: each.cost, default=None)
        if may_press and not best:
            for slots in by_host.values():
                best = self._best_of(waiter, slots, presses=True, best=best)
        return best

    def _best_of(
        self,
        waiter: Waiter,
        slots: Sequence[tuple[Slot, str]],
        presses: bool,
        best: Pick | None = None,
    ) -> Pick | None:
        for slot, node_type in slots:
            if best and (presses or not best.cost[0]) and len(slot.gpus) > len(best.slot.gpus):
                break  # A wider one would be no sooner.
            if not (presses or self._shut.isdisjoint(self._observed.offers.keys[slot.name])):
                continue
            pick = self._pick(waiter, slot, node_type, presses)
            if not pick or (best and best.cost <= pick.cost):
                continue
            if not (self.obstacle(waiter, slot, node_type) or self.limit(node_type, pick.tenants)):
                best = pick
        return best

    def tenants_on(self, slot: Slot) -> tuple[Tenant, ...]:
        found = filter(None, map(self._on.get, self._observed.offers.keys[slot.name]))
        return tuple({each.id: each for each in found}.values())

    def obstacle(self, waiter: Waiter, slot: Slot, node_type: str) -> str | None:
        """What no node's giving way would mend."""
        observed = self._observed
        status = observed.statuses[slot.name]
        if not status.usable or node_type in status.blocked_types:
            return f"is {placement.refusal(status, node_type)}"
        for gpu in observed.offers.keys[slot.name]:
            if claimant := self._neighbours.claims.get(gpu):
                return f"is promised to {claimant.who}"
            if hold := self.draft.holds.get(gpu):
                return f"is promised to {hold.who}"
            promised = self._promised.get(gpu)
            is_for_it = promised == slot.name and observed.promised[slot.name] == node_type
            if promised and not (is_for_it and waiter.request.kind is DemandKind.HOLDER):
                return "is promised to a stage"
        return None

    def limit(self, node_type: str, tenants: Sequence[Tenant]) -> str | None:
        """Why the counts of nodes forbid a new one in the place of these."""
        limits, counts = self._observed.limits, self.draft.counts
        staying = (e for e in tenants if e.use is not Use.GOING and e.id not in self.draft.leaving)
        change = collections.Counter({node_type: 1})
        change.subtract(each.type for each in staying if each.type)
        for name, by in change.items():
            if by < 0 and counts[name] + by < limits.least.get(name, 0):
                return f"has a node that the `min_workers` of {name} keeps"
        if change[node_type] > 0 and counts[node_type] >= limits.most.get(node_type, math.inf):
            return f"is past the `max_workers` of {node_type}; raise it"
        after = sum(max(counts[n] + change[n], limits.least.get(n, 0)) for n in limits.most)
        return "is past `max_workers`; raise it" if after > limits.total else None

    def is_minimum(self, node: Tenant) -> bool:
        return self.draft.counts[node.type] <= self._observed.limits.least.get(node.type, 0)

    def is_overdue(self, tenant: Tenant) -> bool:
        due_by = self._memory.due_by.get(tenant.id, math.inf)
        is_ending = tenant.slot and tenant.activity in (Activity.STORING, Activity.ENDING)
        return self._now > due_by and not is_ending

    def is_idle(self, tenant: Tenant) -> bool:
        return tenant.use in (Use.IDLE, Use.SPARE) and tenant.id not in self.draft.needed

    def _unasked_at(self, tenant: Tenant, waiter: Waiter, slot: Slot, node_type: str) -> float:
        """When it gives way without being pressed. NaN if it has to be."""
        kind, now, is_here = waiter.request.kind, self._now, tenant.slot == slot.name
        if tenant.kept_by or self.is_overdue(tenant) or (is_here and kind is DemandKind.STAGE):
            return math.inf
        if tenant.use is Use.GOING or tenant.id in self.draft.leaving:
            return now
        if self.is_idle(tenant):
            is_alike = is_here and tenant.type == node_type and not tenant.is_stage
            is_stages = is_here and tenant.is_stage and kind in STAGES
            is_wanted = tenant.use is Use.SPARE and kind is DemandKind.RESERVE
            return math.inf if is_alike or is_stages or is_wanted else now
        return now if tenant.who and tenant.gpus[0] in self._memory.claims else math.nan

    def _pressed_at(
        self, tenant: Tenant, waiter: Waiter, slot: Slot, node_type: str
    ) -> tuple[float, float]:
        """When a busy one gives way, and how much its holder has."""
        moved = max(len(slot.gpus), tenant.width)
        if not tenant.notice:
            has = self._gpus_of[tenant.type]
            is_due = not waiter.served or waiter.served + moved <= has - moved
            if not (is_due and slot.overlaps) or tenant.id in waiter.servers:
                return math.inf, 0
            # Narrower work that has got onto the very slot that is wanted has no turn there.
            is_up = tenant.slot == slot.name and tenant.activity is not Activity.STARTING
            return tenant.up_at + (0 if is_up and tenant.type == node_type else TURN_S), has
        share, other = self._observed.share, tenant.notice
        ours, theirs = self._neighbours.counts(other, self.draft.holds)
        ours -= sum(e.width for e in self.tenants_on(slot) if e.slot and e.use is not Use.GOING)
        if is_fair(ours + moved, share, theirs - moved, other.share):
            return self._now, theirs / other.share
        is_whole = waiter.gpus > 1 and not waiter.served
        if (is_whole or not ours) and is_fair(ours, share, theirs, other.share):
            return self._now + 1, theirs / other.share  # Its own cluster knows when its turn ends.
        return math.inf, 0

    def _pick(self, waiter: Waiter, slot: Slot, node_type: str, presses: bool) -> Pick | None:
        tenants, now = self.tenants_on(slot), self._now
        occupants, richest, pressed = [], 0.0, 0
        for each in tenants:
            at = self._unasked_at(each, waiter, slot, node_type)
            if math.isnan(at) and presses:
                at, has = self._pressed_at(each, waiter, slot, node_type)
                richest, pressed = max(richest, has), pressed + 1
            if not at < math.inf:
                return None
            is_ending, is_idle = each.activity is Activity.ENDING, self.is_idle(each)
            used_at = each.used_at if is_idle else each.up_at
            occupants.append(Occupant(each.id, 1, used_at, is_ending, True, is_idle, at))
        # Nobody knows when a task will end. The fewer there are to wait for, the sooner it is.
        busy = sum(not (each.is_idle or each.is_going) for each in occupants)
        effort = busy + pressed + 1 / (1 + richest)
        order = (self._places[slot.host], slot.rank) if busy else self._preference(slot, node_type)
        option = Option(slot.name, 1, occupants, (effort, *order))
        found = giving_way.room_on(option, now)
        assert found
        is_promised = slot.name in self._observed.promised
        cost = bool(busy), not is_promised, len(slot.gpus), *found[0]
        return Pick(cost, slot, node_type, tenants, found[1].at, bool(pressed))

    def _preference(self, slot: Slot, node_type: str) -> placement.Preference:
        offers, statuses, holds = self._observed.offers, self._observed.statuses, self.draft.holds
        spoilt = sum(
            len(keys)
            for name in slot.overlaps
            if statuses[name].usable and (keys := offers.keys[name])
            if not any(gpu in self._on or gpu in holds for gpu in keys)
        )
        place, cloud = self._places[slot.host], slot.host in self._observed.clouds
        return placement.preference(slot, statuses[slot.name], node_type, place, cloud, spoilt)

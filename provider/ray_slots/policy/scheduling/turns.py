"""Whether a tenant gives way to a waiter, and when."""

from __future__ import annotations

import collections
import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ray_slots.model.demand import Activity, Bundle, DemandKind
from ray_slots.model.nodes import VERSION_LABEL
from ray_slots.model.sharing import Notice, Use
from ray_slots.policy.scheduling import fitting, patience
from ray_slots.policy.scheduling.draft import Draft
from ray_slots.policy.scheduling.fairness import Neighbours
from ray_slots.policy.scheduling.observation import SchedulerMemory
from ray_slots.policy.scheduling.offers import SlotOffer
from ray_slots.policy.scheduling.tenants import ForeignNode, OwnNode, Tenant
from ray_slots.policy.scheduling.waiters import Waiter

_SOON_S = 1.0  # Stands for the end of another cluster's turn, which only that cluster knows.


class Ask(NamedTuple):
    """For one new node."""

    waiter: Waiter
    bundle: Bundle
    may_take_busy_gpus: bool


class Stance(enum.Enum):
    """How a tenant stands to a waiter that wants its GPUs."""

    LEAVES = enum.auto()  # It is idle, or on its way out already.
    BUSY = enum.auto()  # It may have to leave when its turn is over.
    STAYS = enum.auto()


class Turn(NamedTuple):
    ends_at: float
    owners_gpus: float  # Of its type, or of its cluster by weight. Who has most gives first.


class Turns:
    def __init__(
        self,
        tenants: Mapping[str, Tenant],
        neighbours: Neighbours,
        memory: SchedulerMemory,
        now: float,
    ) -> None:
        """`tenants` are by GPU."""
        self._neighbours = neighbours
        self._memory = memory
        self._now = now
        own = [node for node in tenants.values() if isinstance(node, OwnNode) and node.is_counted]
        staying = [node for node in own if node.use is not Use.GOING]
        self._movable_gpus_by_type = collections.Counter(
            node.type for node in staying if not (node.kept_by or node.has_holder)
        )
        self._without_stages = [node for node in own if not (node.stages or node.kept_by)]
        self._gpus_by_stage = collections.Counter(name for node in staying for name in node.stages)

    def is_overdue(self, tenant: Tenant, waiter: Waiter) -> bool:
        patience_s = patience.of(waiter.history, waiter.gpus)
        return patience.is_overdue(tenant, patience_s, self._memory, self._now)

    def stance(self, tenant: Tenant, ask: Ask, offer: SlotOffer, draft: Draft) -> Stance:
        if tenant.kept_by or self.is_overdue(tenant, ask.waiter):
            return Stance.STAYS
        if not draft.is_staying(tenant):
            return Stance.LEAVES
        if not offer.is_counted:  # A host has one such node, with all of its CPUs.
            return Stance.STAYS
        if not draft.is_idle(tenant):
            is_claimed = isinstance(tenant, ForeignNode) and tenant.gpus[0] in self._memory.claims
            return Stance.LEAVES if is_claimed else Stance.BUSY
        if tenant.use is Use.SPARE and ask.waiter.kind is DemandKind.RESERVE:
            return Stance.STAYS
        if isinstance(tenant, OwnNode) and self._is_of_no_use_to_end(tenant, ask, offer):
            return Stance.STAYS
        return Stance.LEAVES

    def _is_of_no_use_to_end(self, idle: OwnNode, ask: Ask, offer: SlotOffer) -> bool:
        if idle.has_holder:
            return False
        if idle.activity is Activity.IDLE:  # A new node would be no different.
            is_alike = (idle.type, idle.shape) == (offer.type, offer.shape)
            return is_alike and not (ask.waiter.is_for_a_stage and _is_outdated(idle, offer))
        # Other work has just its CPUs, which is most often for a moment.
        would_fit = idle.width >= offer.width and fitting.fits(ask.bundle, idle.total)
        return would_fit and self._now < idle.used_at + idle.turn_s

    def turn(
        self, tenant: Tenant, ask: Ask, offer: SlotOffer, others: Sequence[Tenant], draft: Draft
    ) -> Turn | None:
        """When a busy tenant gives way. None if it does not. `others` are to go with it."""
        moved_gpus = max(offer.width, tenant.width)
        if isinstance(tenant, OwnNode):
            return self._own_turn(tenant, ask, offer, moved_gpus)
        assert isinstance(tenant, ForeignNode) and tenant.notice, "a silent one stays"
        own = (other for other in others if isinstance(other, OwnNode))
        given_up = sum(node.width for node in own if node.use is not Use.GOING)
        return self._foreign_turn(tenant.notice, ask.waiter, moved_gpus, given_up, draft)

    def _own_turn(self, node: OwnNode, ask: Ask, offer: SlotOffer, moved_gpus: int) -> Turn | None:
        waiter = ask.waiter
        if waiter.kind is DemandKind.JOBS and node.jobs:  # Among jobs, it is first come first.
            return None
        if node.has_holder:
            return self._stages_turn(node, waiter, max(1, moved_gpus))
        # Ray decides what runs on a node, so in these two cases a restart would change nothing.
        if fitting.fits(ask.bundle, node.total) and not waiter.gains_by_a_restart(node):
            return None
        if waiter.would_lose(offer.capacity):
            return None
        owners_gpus = self._movable_gpus_by_type[node.type]
        moved_gpus = max(1, moved_gpus)
        would_have_more = waiter.gpus_had + moved_gpus > owners_gpus - moved_gpus
        if waiter.gpus_had and would_have_more:
            return None
        return Turn(node.up_at + node.turn_s, owners_gpus)

    def _stages_turn(self, node: OwnNode, waiter: Waiter, moved_gpus: int) -> Turn | None:
        """A stage's last instance gives way only while Ray's work has no GPU of its own."""
        if waiter.is_for_a_stage or waiter.kind is DemandKind.RESERVE:
            return None
        stages_gpus = min((self._gpus_by_stage[name] for name in node.stages), default=0)
        # Those that a stage is just leaving count too.
        usable = sum(fitting.fits(waiter.whole, other.total) for other in self._without_stages)
        works_gpus = max(waiter.gpus_had, usable, self._movable_gpus_by_type.total())
        if works_gpus and works_gpus + moved_gpus > stages_gpus - moved_gpus:
            return None
        return Turn(waiter.history.since + node.turn_s, stages_gpus)

    def _foreign_turn(
        self, other: Notice, waiter: Waiter, moved_gpus: int, given_up: int, draft: Draft
    ) -> Turn | None:
        ours, theirs = self._neighbours.standings(other, draft.holds)
        ours = ours.plus(-given_up)
        owners_gpus = theirs.gpus / theirs.share
        if ours.plus(moved_gpus).is_at_most(theirs.plus(-moved_gpus)):
            return Turn(self._now, owners_gpus)
        is_unserved_wide_work = waiter.gpus > 1 and not waiter.gpus_had
        if (is_unserved_wide_work or not ours.gpus) and ours.is_at_most(theirs):
            return Turn(self._now + _SOON_S, owners_gpus)
        return None


def _is_outdated(node: OwnNode, offer: SlotOffer) -> bool:
    return node.total.labels.get(VERSION_LABEL) != offer.capacity.labels.get(VERSION_LABEL)

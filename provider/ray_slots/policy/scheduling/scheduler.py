"""One round of scheduling. It starts from what is observed, so any round can be the first."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Sequence

from ray_slots.model.demand import (
    Bundle,
    Capacity,
    Condition,
    Demand,
    DemandKind,
    Limits,
    RayState,
)
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import TYPE_LABEL, SlotStatus
from ray_slots.model.sharing import Use
from ray_slots.policy import placement
from ray_slots.policy.scheduling import (
    fitting,
    leaving,
    own_nodes,
    patience,
    reporting,
    tenants,
    waiters,
)
from ray_slots.policy.scheduling.choosing import Chooser
from ray_slots.policy.scheduling.decision import Decision
from ray_slots.policy.scheduling.draft import Draft
from ray_slots.policy.scheduling.fairness import Neighbours
from ray_slots.policy.scheduling.job_waiters import JobWaiters
from ray_slots.policy.scheduling.observation import Observation, SchedulerMemory
from ray_slots.policy.scheduling.offers import Offers
from ray_slots.policy.scheduling.serving import SURE_S, Server
from ray_slots.policy.scheduling.stage_waiters import StageWaiters
from ray_slots.policy.scheduling.tenants import ForeignNode, OwnNode
from ray_slots.policy.scheduling.waiters import Waiter

_BACKLOG = 4  # So many tasks do not all find a node from one moment to the next.
_GIVES_UP_S = 45.0  # A group that goes after this long may come again, as Ray Train's does.
_MOST_PICKS = 256  # In one round. The next goes on from there.


def decide(observed: Observation, memory: SchedulerMemory, now: float) -> Decision:
    """It also brings `memory` up to date."""
    return _Round(observed, memory, now, _MOST_PICKS).run()


def minimums_met(offers: Offers, least: dict[str, int]) -> collections.Counter[str]:
    """By type, how many of its `min_workers` would start if every slot were free."""
    statuses = {
        name: SlotStatus(name, State.FREE, available=True, usable=True) for name in offers.slots
    }
    observed = Observation(
        offers=offers,
        slot_map=placement.SlotMap(offers.slots, statuses),
        nodes={},
        ray=RayState(),
        limits=Limits(least=least, most=least),
    )
    decision = _Round(observed, SchedulerMemory(), now=0, most_picks=sum(least.values())).run()
    return collections.Counter(promise.type for promise in decision.promises)


class _Round:
    def __init__(
        self, observed: Observation, memory: SchedulerMemory, now: float, most_picks: int
    ) -> None:
        self._observed = observed
        self._offers = observed.offers
        self._memory = memory
        self._now = now
        self._most_picks = most_picks

        own = own_nodes.tenants(observed, memory, now)
        every_tenant = [*own, *tenants.foreign_nodes(observed, memory)]
        self._nodes = {node.id: node for node in own if not node.is_spare}
        self._tenants = {gpu: tenant for tenant in every_tenant for gpu in tenant.gpus}
        patience.measure(memory, every_tenant, now)
        open_nodes = [node for node in self._nodes.values() if node.use is not Use.GOING]
        self._open_nodes = sorted(open_nodes, key=lambda node: node.width)
        counts = collections.Counter(node.type for node in open_nodes if node.is_counted)
        self._neighbours = Neighbours(observed, self._tenants, memory, now)
        draft = Draft(observed.limits, self._unused_capacities(), counts)
        self._chooser = Chooser(observed, self._tenants, self._neighbours, draft, memory, now)
        self._server = Server(observed, self._nodes, self._chooser, memory, now)
        self._stages = StageWaiters(observed, self._server, now)
        self._jobs = JobWaiters(observed, self._server, now)
        self._decision = self._server.decision

    @property
    def _draft(self) -> Draft:
        return self._chooser.draft

    def _unused_capacities(self) -> dict[str, Capacity]:
        """First the nodes without a slot: the head, and those that were started by hand."""
        unused = {}
        for node_id, node in self._observed.ray.nodes.items():
            is_by_hand = node.type not in self._observed.limits.most
            is_live = node_id in self._observed.nodes or is_by_hand
            if is_live and node_id not in self._nodes and not node.is_draining:
                unused[node_id] = Capacity(node.available, node.total.labels)
        for own in self._open_nodes:
            unused[own.id] = own.unused
        return unused

    def run(self) -> Decision:
        decision = self._decision
        leaving.for_claims(decision, self._tenants, self._neighbours, self._chooser, self._now)
        leaving.for_limits(decision, self._open_nodes, self._offers, self._chooser)

        ours = [*self._minimums(), *self._stages.demands(), *self._jobs.demands()]
        demands = [*ours, *self._observed.ray.demands]
        everyone = waiters.gather(
            demands, self._open_nodes, self._offers.widths, self._memory, self._now
        )
        self._stages.line_up(everyone)
        self._jobs.line_up(everyone)
        work = [waiter for waiter in everyone if waiter.kind is not DemandKind.RESERVE]
        reservations = [waiter for waiter in everyone if waiter.kind is DemandKind.RESERVE]
        for waiter in sorted(work, key=lambda waiter: (waiter.is_optional, -waiter.gpus)):
            self._server.fit_on_nodes(waiter)
            is_backlog = waiter.kind is DemandKind.TASKS and waiter.lacking >= _BACKLOG
            waiter.history.backlog = waiter.demand if is_backlog else None
        does_work_wait = any(waiter.lacking for waiter in work)
        self._serve(work)
        if does_work_wait:
            self._stay_in_line()
        if reservations:
            self._reserve(reservations)
        leaving.when_done(decision, self._open_nodes, self._chooser)

        self._note_queues(work)
        if self._observed.stages:
            decision.stages = self._stages.answer(work, self._stage_slots_that_give_way())
        if self._observed.jobs:
            decision.jobs = self._jobs.answer(work)
        self._conclude()
        report = reporting.Report(
            self._observed, self._tenants, self._chooser, self._memory, self._now
        )
        report.fill_in(decision, everyone)
        return decision

    def _stage_slots_that_give_way(self) -> dict[str, str]:
        """Their nodes are not told. The stages end their instances, and then give them back."""
        orders, slots = [], {}
        for order in self._decision.give_way:
            node = self._nodes[order.node_id]
            if node.has_holder:
                slots[node.slot] = order.reason
            else:
                orders.append(order)
        self._decision.give_way = orders
        return slots

    def _note_queues(self, work: Sequence[Waiter]) -> None:
        self._memory.queued = []
        for waiter in work:
            history = waiter.history
            is_short = (waiter.lacking or waiter.delayed) and waiter.demand.count == 1
            if (
                waiter.kind is DemandKind.GROUP
                and is_short
                and self._now > history.since + _GIVES_UP_S
            ):
                history.backlog = waiter.demand
            if not waiter.lacking:
                history.short_since = None
            elif history.short_since is None:
                history.short_since = self._now
            elif self._now > history.short_since + SURE_S:
                self._memory.queued.append(waiter.demand)

    def _minimums(self) -> list[Demand]:
        demands = []
        for node_type, least in self._observed.limits.least.items():
            lacking = least - self._draft.counts[node_type]
            if lacking > 0:
                width = self._offers.least_width(node_type)
                resources = (("GPU", width), (node_type, 1)) if width else ((node_type, 1),)
                selector = (Condition(TYPE_LABEL, (node_type,)),)
                bundle = Bundle(resources, selectors=(selector,))
                demands.append(Demand(DemandKind.MINIMUM, (bundle,), lacking, name=node_type))
        return demands

    def _stay_in_line(self) -> None:
        """Keep our claim on a GPU whose task goes on and on. That leaves no other GPU empty."""
        for gpu in self._memory.claims:
            tenant = self._tenants.get(gpu)
            is_ours_next = gpu not in self._neighbours.claimants
            if (
                isinstance(tenant, ForeignNode)
                and is_ours_next
                and patience.is_overdue(tenant, patience.LEAST_S, self._memory, self._now)
            ):
                self._server.claimed_gpus.add(gpu)

    def _serve(self, everyone: Sequence[Waiter]) -> None:
        """One task or group at a time, each to whoever is then first in line."""
        line = [
            (waiter.place_in_line, index) for index, waiter in enumerate(everyone) if waiter.lacking
        ]
        heapq.heapify(line)
        while line and len(self._server.picked_slots) < self._most_picks:
            _, index = heapq.heappop(line)
            waiter = everyone[index]
            if waiter.lacking and self._serve_once(waiter) and waiter.lacking:
                heapq.heappush(line, (waiter.place_in_line, index))

    def _serve_once(self, waiter: Waiter) -> bool:
        if waiter.has_its_slot:
            return self._server.start_its_slot(waiter)
        if waiter.kind is DemandKind.STAGE:
            return self._stages.serve_once(waiter)
        if waiter.kind is DemandKind.JOBS:  # Whatever its size, the next job goes first.
            return self._jobs.serve_once()
        return self._server.serve_once(waiter, waiter.layouts)

    def _reserve(self, reservations: Sequence[Waiter]) -> None:
        """`request_resources` is about all that nodes have, whether or not it is in use."""
        totals = {node_id: node.total for node_id, node in self._observed.ray.nodes.items()}
        totals.update({node.id: node.total for node in self._nodes.values()})
        for promise in self._decision.promises:
            assert promise.shape
            offer = self._offers.by_slot_and_type[promise.slot, promise.type]
            totals[promise.slot] = offer.shaped(promise.shape).capacity
        draft = self._draft
        draft.unused = {node: totals.get(node, unused) for node, unused in draft.unused.items()}
        needed_by_work = set(draft.needed_for_gpus)

        for waiter in reservations:
            self._server.fit_on_nodes(waiter)
        self._chooser.forget()
        for waiter in reservations:
            # Ray Train asks in this way just before it makes its placement group.
            if waiter.gpus and 1 < waiter.lacking <= _MOST_PICKS:
                bundles = waiter.demand.bundles * waiter.lacking
                layouts = fitting.packed(bundles, self._offers.joined_widths)
                self._server.serve_once(waiter, layouts, count=waiter.lacking)
        self._serve(reservations)
        self._draft.only_reserved = self._draft.needed_for_gpus - needed_by_work

    def _nodes_of_minimums(self) -> set[str]:
        """The busy ones, and then the oldest. Ray would also count nodes that have no GPU."""
        lacking = collections.Counter(self._observed.limits.least)
        kept = set()
        nodes = self._open_nodes if lacking.total() else []
        for node in sorted(nodes, key=lambda node: (node.use is Use.IDLE, node.up_at)):
            if node.is_counted and lacking[node.type] > 0 and self._draft.is_staying(node):
                lacking[node.type] -= 1
                kept.add(node.id)
        return kept

    def _conclude(self) -> None:
        decision, memory, observed = self._decision, self._memory, self._observed
        stamp_ms = int(1000 * (self._now + observed.wall_offset))
        memory.claims = {
            gpu: memory.claims.get(gpu, stamp_ms) for gpu in sorted(self._server.claimed_gpus)
        }

        decision.holds.update(self._draft.holds)
        decision.owners = {node_id for node_id, owns in observed.has_owner.items() if owns}
        needed = self._draft.needed | self._nodes_of_minimums() | decision.owners
        decision.unneeded_nodes = observed.has_owner.keys() - needed
        decision.idle_gpus = {
            gpu
            for gpu, tenant in self._tenants.items()
            if isinstance(tenant, OwnNode) and tenant.use is Use.IDLE
        }
        behind_barrier = [
            node_id for node_id, view in observed.nodes.items() if view.node.is_behind_barrier
        ]
        more_are_coming = any(promise.has_barrier for promise in decision.promises)
        if observed.ray.nodes.keys() >= set(behind_barrier) and not more_are_coming:
            decision.barriers_to_lower = behind_barrier

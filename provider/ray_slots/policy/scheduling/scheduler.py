"""One round of scheduling. It starts from what is observed, so any round can be the first."""

from __future__ import annotations

import collections
import heapq
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ray_slots.model.demand import (
    Activity,
    Bundle,
    Capacity,
    Condition,
    Demand,
    DemandKind,
    RayState,
)
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import TYPE_LABEL, SlotStatus
from ray_slots.model.pool import Limits
from ray_slots.model.sharing import Use
from ray_slots.policy import placement
from ray_slots.policy.scheduling import (
    fitting,
    leaving,
    own_nodes,
    patience,
    reasons,
    reporting,
    tenants,
    waiters,
)
from ray_slots.policy.scheduling.choosing import Chooser, Pick
from ray_slots.policy.scheduling.decision import Decision, GpuHold, Promise
from ray_slots.policy.scheduling.draft import Draft
from ray_slots.policy.scheduling.fairness import Neighbours
from ray_slots.policy.scheduling.fitting import Layout
from ray_slots.policy.scheduling.observation import Observation, SchedulerMemory
from ray_slots.policy.scheduling.offers import Offers
from ray_slots.policy.scheduling.tenants import ForeignNode, OwnNode, Tenant
from ray_slots.policy.scheduling.waiters import Waiter

_BACKLOG = 4  # So many tasks do not all find a node from one moment to the next.
_SURE_S = 1.2  # Ray's count of waiting tasks can be a second old, and a drain cannot be taken back.
_GIVES_UP_S = 45.0  # A group that goes after this long may come again, as Ray Train's does.
_STAGE_ASKS_S = 10.0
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


class _Assignment(NamedTuple):
    """Where the parts of one layout go."""

    nodes: list[str]  # Keys of `Draft.unused`.
    picks: list[Pick]  # For those of them that have yet to be launched.


class _Round:
    def __init__(
        self, observed: Observation, memory: SchedulerMemory, now: float, most_picks: int
    ) -> None:
        self._observed = observed
        self._offers = observed.offers
        self._memory = memory
        self._now = now
        self._most_picks = most_picks
        self._decision = Decision()
        self._picked_slots: list[str] = []
        self._claimed_gpus: set[str] = set()

        own = own_nodes.tenants(observed, memory, now)
        every_tenant = [*own, *tenants.foreign_nodes(observed, memory)]
        self._nodes = {node.id: node for node in own if not node.is_spare}
        self._tenants = {gpu: tenant for tenant in every_tenant for gpu in tenant.gpus}
        patience.measure(memory, every_tenant, now)
        open_nodes = [node for node in self._nodes.values() if node.use is not Use.GOING]
        self._open_nodes = sorted(open_nodes, key=lambda node: node.width)
        # By type: the nodes that take work now, and those that this round promises.
        self._launched = collections.Counter(node.type for node in open_nodes if node.is_counted)
        self._neighbours = Neighbours(observed, self._tenants, memory, now)
        draft = Draft(observed.limits, self._unused_capacities(), self._launched.copy())
        self._chooser = Chooser(observed, self._tenants, self._neighbours, draft, memory, now)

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

        demands = [*self._minimums(), *self._observed.ray.demands]
        everyone = waiters.gather(
            demands, self._open_nodes, self._offers.widths, self._memory, self._now
        )
        work = [waiter for waiter in everyone if waiter.kind is not DemandKind.RESERVE]
        reservations = [waiter for waiter in everyone if waiter.kind is DemandKind.RESERVE]
        for waiter in sorted(work, key=lambda waiter: -waiter.gpus):
            self._fit_on_nodes(waiter)
            is_backlog = waiter.kind is DemandKind.TASKS and waiter.lacking >= _BACKLOG
            waiter.history.backlog = waiter.demand if is_backlog else None
        if any(waiter.lacking for waiter in work):
            self._stay_in_line()
        self._serve(work)
        if reservations:
            self._reserve(reservations)
        leaving.when_done(decision, self._open_nodes, self._chooser)

        self._note_queues(work)
        self._conclude()
        report = reporting.Report(
            self._observed, self._tenants, self._chooser, self._memory, self._now
        )
        report.fill_in(decision, everyone)
        return decision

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
            elif self._now > history.short_since + _SURE_S:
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
                self._draft.holds[gpu] = GpuHold("this cluster")
                self._draft.far_off.add(gpu)
                self._claimed_gpus.add(gpu)

    def _fit_on_nodes(self, waiter: Waiter) -> None:
        """Count off what Ray will put on the nodes that run or are starting."""
        if waiter.demand.needs_new_node:
            return
        used: list[str] = []
        if waiter.kind is DemandKind.GROUP:
            while waiter.lacking and (
                assignment := self._assign(waiter, waiter.layouts[-1], may_launch=False)
            ):
                waiter.lacking -= 1
                used += assignment.nodes
            self._claim_for_group(used)
        else:
            (bundle,) = waiter.demand.bundles
            for node_id, unused in list(self._draft.unused.items()):
                if waiter.lacking and (count := fitting.how_many(bundle, unused, waiter.lacking)):
                    self._draft.assign(bundle, node_id, count)
                    waiter.lacking -= count
                    used.append(node_id)
        starting = [node for node in self._own(used) if node.activity is Activity.STARTING]
        if starting:
            waiter.why = f"its node is starting on {starting[0].slot}"
        elif used:
            waiter.why = "a node has room, and Ray has yet to put it there"

    def _own(self, node_ids: Iterable[str]) -> list[OwnNode]:
        return [self._nodes[node_id] for node_id in node_ids if node_id in self._nodes]

    def _claim_for_group(self, node_ids: Sequence[str]) -> None:
        """A group's first nodes are idle until its last has come, and must not give way."""
        for node in self._own(node_ids):
            self._claimed_gpus.update(set(node.gpus) - self._neighbours.claimants.keys())

    def _serve(self, everyone: Sequence[Waiter]) -> None:
        """One task or group at a time, each to whoever is then first in line."""
        line = [
            (waiter.place_in_line, index) for index, waiter in enumerate(everyone) if waiter.lacking
        ]
        heapq.heapify(line)
        while line and len(self._picked_slots) < self._most_picks:
            _, index = heapq.heappop(line)
            waiter = everyone[index]
            if self._serve_once(waiter, waiter.layouts) and waiter.lacking:
                heapq.heappush(line, (waiter.place_in_line, index))

    def _serve_once(self, waiter: Waiter, layouts: Sequence[Layout], count: int = 1) -> bool:
        """Whether one of the layouts could be had. It stands for `count` of what is lacking."""
        for layout in layouts:
            if assignment := self._assign(waiter, layout, may_launch=True):
                waiter.lacking -= count
                if waiter.kind is DemandKind.GROUP:
                    self._claim_for_group(assignment.nodes)
                if assignment.picks:
                    self._commit(waiter, assignment.picks)
                return True
        return False

    def _assign(self, waiter: Waiter, layout: Layout, may_launch: bool) -> _Assignment | None:
        may_take_busy_gpus = not (waiter.has_taken_busy_gpus or waiter.kind is DemandKind.RESERVE)
        label = waiter.demand.same_label
        if not label:
            return self._assign_parts(waiter, layout, may_launch, may_take_busy_gpus)
        # Each value of the label in turn, and first without anyone's busy GPUs.
        for takes_busy_gpus in sorted({False, may_take_busy_gpus}):
            for value in self._offers.label_values(label):
                confined = fitting.confined(layout, label, value)
                if assignment := self._assign_parts(waiter, confined, may_launch, takes_busy_gpus):
                    return assignment
        return None

    def _assign_parts(
        self, waiter: Waiter, layout: Layout, may_launch: bool, may_take_busy_gpus: bool
    ) -> _Assignment | None:
        """All parts of the layout, or else none, with the draft as it was."""
        before = self._draft.copy() if len(layout.parts) > 1 else self._draft
        assignment = _Assignment(nodes=[], picks=[])
        for part in layout.parts:
            node = self._draft.first_fit(part, self._nodes_for(waiter, layout, assignment))
            if node is None and may_launch:
                pick = self._chooser.choose(waiter, part, may_take_busy_gpus)
                if pick:
                    self._take(waiter, pick)
                    assignment.picks.append(pick)
                    node = pick.offer.slot.name
            if node is None:
                self._chooser.draft = before
                if assignment.picks:
                    self._chooser.forget()
                return None
            self._draft.assign(part, node)
            assignment.nodes.append(node)
        return assignment

    def _nodes_for(self, waiter: Waiter, layout: Layout, so_far: _Assignment) -> Sequence[str]:
        """Those that the layout's next part may share with other work."""
        if waiter.demand.needs_new_node:
            return []
        # Tasks have been tried on the running nodes already.
        nodes = list(self._draft.unused) if waiter.kind is DemandKind.GROUP else self._picked_slots
        return [node for node in nodes if node not in so_far.nodes] if layout.is_spread else nodes

    def _take(self, waiter: Waiter, pick: Pick) -> None:
        draft = self._draft
        offer = pick.offer
        slot, node_type = offer.slot, offer.type
        for tenant in pick.tenants:
            self._chooser.displace(tenant)
        hold = GpuHold(waiter.name, stage_slot=slot.name if waiter.is_for_a_stage else "")
        draft.holds.update(dict.fromkeys(offer.gpu_keys, hold))
        draft.unused[slot.name] = offer.capacity
        draft.counts[node_type] += offer.is_counted
        self._picked_slots.append(slot.name)
        may_touch_a_minimum = bool(pick.tenants) and any(draft.limits.least.values())
        affects_other_hosts = may_touch_a_minimum or draft.is_near_limit(node_type)
        self._chooser.forget(None if affects_other_hosts else slot.host)

    def _commit(self, waiter: Waiter, picks: Sequence[Pick]) -> None:
        gpus = [gpu for pick in picks for gpu in pick.offer.gpu_keys]
        waiter.gpus_had += len(gpus)
        if not self._can_launch(picks):
            self._free_up(waiter, picks, gpus)
        elif waiter.kind is DemandKind.STAGE:
            self._leave_to_stage(waiter, picks[0], gpus)
        else:
            self._promise(waiter, picks, gpus)

    def _can_launch(self, picks: Sequence[Pick]) -> bool:
        limits = self._observed.limits
        counted = [pick.offer.type for pick in picks if pick.offer.is_counted]
        counts = self._launched + collections.Counter(counted)
        for pick in picks:
            offer = pick.offer
            is_empty = all(tenant.activity is Activity.ENDING for tenant in pick.tenants)
            slot = offer.slot.shaped(offer.shape)
            if not (is_empty and self._observed.slot_map.can_start(slot, offer.type)):
                return False
        if any(counts[node_type] > limits.of(node_type) for node_type in counted):
            return False
        return not counted or counts.total() <= limits.total

    def _promise(self, waiter: Waiter, picks: Sequence[Pick], gpus: Sequence[str]) -> None:
        offers = [pick.offer for pick in picks]
        has_rivals = any(
            fitting.fits(rival, offer.capacity) for rival in waiter.rivals for offer in offers
        )
        has_barrier = waiter.kind is DemandKind.GROUP and len(offers) > 1 and has_rivals
        for offer in offers:
            promise = Promise(offer.slot.name, offer.type, has_barrier, offer.shape)
            self._decision.promises.append(promise)
            self._launched[offer.type] += offer.is_counted
        # A group claims all of its GPUs. Any claim lasts until `create_node` has taken its GPU.
        self._claimed_gpus.update(gpus if len(offers) > 1 else self._memory.claims.keys() & gpus)
        waiter.history.launched_at = self._now
        waiter.why = waiter.why or f"its node is starting on {offers[0].slot.name}"

    def _free_up(self, waiter: Waiter, picks: Sequence[Pick], gpus: Sequence[str]) -> None:
        """Claim the GPUs, and ask their tenants to give way once all of their turns are over."""
        now = self._now
        if not waiter.delayed:
            waiter.why = reasons.held(waiter, picks, self._chooser, now)
        waiter.delayed += 1
        waiter.history.held_at = now
        if any(pick.takes_busy_gpus for pick in picks):
            waiter.has_taken_busy_gpus = True
            if now < waiter.history.since + _SURE_S:
                return
        self._claimed_gpus.update(gpus)

        awaits_own_turn = waiter.has_taken_busy_gpus and any(
            pick.free_at > now and any(map(_is_own_and_busy, pick.tenants)) for pick in picks
        )
        for tenant in (tenant for pick in picks for tenant in pick.tenants):
            if isinstance(tenant, OwnNode):
                self._decision.awaited_nodes.add(tenant.node_id)
                if awaits_own_turn or tenant.activity is Activity.STARTING:
                    continue
                if tenant.activity is not Activity.ENDING:
                    self._decision.give_way.append(leaving.order_for(tenant, waiter.name))
            self._memory.asked_at.setdefault(tenant.id, now)

    def _leave_to_stage(self, waiter: Waiter, pick: Pick, gpus: Sequence[str]) -> None:
        """It will ask for a holder by itself, and soon, unless the slot does not suit it."""
        held_at = waiter.history.held_at
        if held_at is not None and self._now < held_at + _STAGE_ASKS_S:
            self._claimed_gpus.update(gpus)
            return
        draft = self._draft
        for gpu in gpus:
            del draft.holds[gpu]
        del draft.unused[pick.offer.slot.name]
        draft.counts[pick.offer.type] -= 1
        self._chooser.forget()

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
            self._fit_on_nodes(waiter)
        self._chooser.forget()
        for waiter in reservations:
            # Ray Train asks in this way just before it makes its placement group.
            if waiter.gpus and 1 < waiter.lacking <= _MOST_PICKS:
                bundles = waiter.demand.bundles * waiter.lacking
                layouts = fitting.packed(bundles, self._offers.joined_widths)
                self._serve_once(waiter, layouts, count=waiter.lacking)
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
        for slot in observed.stage_orders:
            self._claimed_gpus.update(memory.claims.keys() & self._offers.gpu_keys.get(slot, ()))
        stamp_ms = int(1000 * (self._now + observed.wall_offset))
        memory.claims = {
            gpu: memory.claims.get(gpu, stamp_ms) for gpu in sorted(self._claimed_gpus)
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


def _is_own_and_busy(tenant: Tenant) -> bool:
    return isinstance(tenant, OwnNode) and tenant.use is Use.BUSY

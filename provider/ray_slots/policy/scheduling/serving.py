"""Giving one waiter its GPUs: on the nodes that there are, or on new ones."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from ray_slots.model.demand import Activity, DemandKind
from ray_slots.model.nodes import gpu_keys
from ray_slots.model.sharing import Use
from ray_slots.policy.scheduling import fitting, leaving, reasons
from ray_slots.policy.scheduling.choosing import Chooser, Pick
from ray_slots.policy.scheduling.decision import Decision, GpuHold, Promise
from ray_slots.policy.scheduling.draft import Draft
from ray_slots.policy.scheduling.fitting import Layout
from ray_slots.policy.scheduling.observation import Observation, SchedulerMemory
from ray_slots.policy.scheduling.tenants import OwnNode, Tenant
from ray_slots.policy.scheduling.waiters import Waiter

SURE_S = 1.2  # Ray's count of waiting tasks can be a second old, and a drain cannot be taken back.


class _Assignment(NamedTuple):
    """Where the parts of one layout go."""

    nodes: list[str]  # Keys of `Draft.unused`.
    picks: list[Pick]  # For those of them that have yet to be launched.


class Server:
    """It fills in the decision's promises, and who gives way."""

    def __init__(
        self,
        observed: Observation,
        nodes: Mapping[str, OwnNode],
        chooser: Chooser,
        memory: SchedulerMemory,
        now: float,
    ) -> None:
        """`nodes` are by id."""
        self.decision = Decision()
        self.nodes = nodes
        self.chooser = chooser
        self.picked_slots: list[str] = []
        self.awaited_slots: set[str] = set()  # Those of them on which work has yet to end.
        self.claimed_gpus: set[str] = set()
        self._observed = observed
        self._offers = observed.offers
        self._memory = memory
        self._now = now
        # By type: the nodes that take work now, and those that this round promises.
        self._launched = chooser.draft.counts.copy()

    @property
    def _draft(self) -> Draft:
        return self.chooser.draft

    def fit_on_nodes(self, waiter: Waiter) -> None:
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
        return [self.nodes[node_id] for node_id in node_ids if node_id in self.nodes]

    def _claim_for_group(self, node_ids: Sequence[str]) -> None:
        """A group's first nodes are idle until its last has come, and must not give way."""
        for node in self._own(node_ids):
            self.claimed_gpus.update(set(node.gpus) - self.chooser.claimants.keys())

    def serve_once(self, waiter: Waiter, layouts: Sequence[Layout], count: int = 1) -> bool:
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

    def soon_free(self, waiter: Waiter) -> Pick | None:
        """A slot on which no work is in the way."""
        pick = self.chooser.choose(waiter, waiter.whole, may_take_busy_gpus=False)
        return pick if pick and not pick.cost.waits_for_work else None

    def start_its_slot(self, waiter: Waiter) -> bool:
        """For a waiter that has been given one."""
        if pick := self.soon_free(waiter):
            self.give(waiter, pick)
            waiter.lacking -= 1
        return pick is not None

    def all_gpus_of(self, node: OwnNode) -> tuple[str, ...]:
        """With those that its work does not use."""
        slot = self._offers.slots[node.slot]
        return gpu_keys(slot, node.shape.gpus) if node.shape and not node.lingers else node.gpus

    def give(self, waiter: Waiter, pick: Pick) -> None:
        """A node of its own, for a waiter that has chosen it."""
        self._take(waiter, pick)
        self._draft.assign(waiter.whole, pick.offer.slot.name)
        self._commit(waiter, [pick])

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
                pick = self.chooser.choose(waiter, part, may_take_busy_gpus)
                if pick:
                    self._take(waiter, pick)
                    assignment.picks.append(pick)
                    node = pick.offer.slot.name
            if node is None:
                self.chooser.draft = before
                if assignment.picks:
                    self.chooser.forget()
                return None
            self._draft.assign(part, node)
            assignment.nodes.append(node)
        return assignment

    def _nodes_for(self, waiter: Waiter, layout: Layout, so_far: _Assignment) -> Sequence[str]:
        """Those that the layout's next part may share with other work."""
        if waiter.demand.needs_new_node:
            return []
        # Tasks have been tried on the running nodes already.
        nodes = list(self._draft.unused) if waiter.kind is DemandKind.GROUP else self.picked_slots
        return [node for node in nodes if node not in so_far.nodes] if layout.is_spread else nodes

    def _take(self, waiter: Waiter, pick: Pick) -> None:
        draft = self._draft
        offer = pick.offer
        slot, node_type = offer.slot, offer.type
        for tenant in pick.tenants:
            self.chooser.displace(tenant)
        draft.holds.update(dict.fromkeys(offer.gpu_keys, GpuHold(waiter.name)))
        draft.unused[slot.name] = offer.capacity
        draft.counts[node_type] += offer.is_counted
        self.picked_slots.append(slot.name)
        if pick.cost.waits_for_work:
            self.awaited_slots.add(slot.name)
        may_touch_a_minimum = bool(pick.tenants) and any(draft.limits.least.values())
        affects_other_hosts = may_touch_a_minimum or draft.is_near_limit(node_type)
        self.chooser.forget(None if affects_other_hosts else slot.host)

    def _commit(self, waiter: Waiter, picks: Sequence[Pick]) -> None:
        gpus = [gpu for pick in picks for gpu in pick.offer.gpu_keys]
        waiter.gpus_had += len(gpus)
        if self._can_launch(picks):
            self._promise(waiter, picks, gpus)
        else:
            self._free_up(waiter, picks, gpus)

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
            self.decision.promises.append(promise)
            self._launched[offer.type] += offer.is_counted
        # A group claims all of its GPUs. Any claim lasts until `create_node` has taken its GPU.
        self.claimed_gpus.update(gpus if len(offers) > 1 else self._memory.claims.keys() & gpus)
        waiter.history.launched_at = self._now
        waiter.why = waiter.why or f"its node is starting on {offers[0].slot.name}"

    def _free_up(self, waiter: Waiter, picks: Sequence[Pick], gpus: Sequence[str]) -> None:
        """Claim the GPUs, and ask their tenants to give way once all of their turns are over."""
        now = self._now
        if not waiter.delayed:
            waiter.why = reasons.held(waiter, picks, self.chooser, now)
        waiter.delayed += 1
        if any(pick.takes_busy_gpus for pick in picks):
            waiter.has_taken_busy_gpus = True
            if now < waiter.history.since + SURE_S:
                return
        self.claimed_gpus.update(gpus)

        awaits_own_turn = waiter.has_taken_busy_gpus and any(
            pick.free_at > now and any(map(_is_own_and_busy, pick.tenants)) for pick in picks
        )
        for tenant in (tenant for pick in picks for tenant in pick.tenants):
            if isinstance(tenant, OwnNode):
                self.decision.awaited_nodes.add(tenant.node_id)
                if awaits_own_turn or tenant.activity is Activity.STARTING:
                    continue
                if tenant.activity is not Activity.ENDING:
                    self.decision.give_way.append(leaving.order_for(tenant, waiter.name))
            self._memory.asked_at.setdefault(tenant.id, now)


def _is_own_and_busy(tenant: Tenant) -> bool:
    return isinstance(tenant, OwnNode) and tenant.use is Use.BUSY

"""One round of scheduling. It starts from what is observed, so any round can be the first."""

from __future__ import annotations

import collections
import heapq
import math
from collections.abc import Iterator, Sequence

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
from ray_slots.policy.scheduling import fitting, reasons, tenants, waiters
from ray_slots.policy.scheduling.choosing import STAGES, SURE_S, Chooser, Draft, Pick
from ray_slots.policy.scheduling.fairness import PATIENCE_S, Neighbours
from ray_slots.policy.scheduling.fitting import Layout
from ray_slots.policy.scheduling.observed import (
    Decision,
    GiveWay,
    GpuHold,
    Guard,
    Observation,
    Offers,
    Promise,
    SchedulerMemory,
)
from ray_slots.policy.scheduling.reporting import Report
from ray_slots.policy.scheduling.tenants import Tenant
from ray_slots.policy.scheduling.waiters import Waiter

_BACKLOG = 4  # So many tasks do not all find room from one moment to the next.
_STAGE_ASKS_S = 10.0
_MOST_PICKS = 256  # In one round. The next goes on from there.


def decide(observed: Observation, memory: SchedulerMemory, now: float) -> Decision:
    """It also brings `memory` up to date."""
    return _Round(observed, memory, now, _MOST_PICKS).run()


def minimums_met(offers: Offers, least: dict[str, int]) -> collections.Counter[str]:
    """By type, how many of its `min_workers` would start if every slot were free."""
    free = {
        name: SlotStatus(name, State.FREE, available=True, usable=True) for name in offers.slots
    }
    observed = Observation(offers, free, {}, RayState(), Limits(least, least))
    starts = _Round(observed, SchedulerMemory(), 0, sum(least.values())).run().starts
    return collections.Counter(each.type for each in starts)


class _Round:
    def __init__(
        self, observed: Observation, memory: SchedulerMemory, now: float, most_picks: int
    ) -> None:
        self._observed, self._offers, self._most_picks = observed, observed.offers, most_picks
        self._memory, self._now = memory, now
        self._decision = Decision()
        self._nodes = {each.id: each for each in tenants.own(observed, memory, now)}
        shared = observed.shared.items()
        foreign = [each for pair in shared for each in tenants.others(*pair, observed, memory)]
        every = [*self._nodes.values(), *foreign]
        self._on = {gpu: each for each in every for gpu in each.gpus}
        self._open = sorted(
            (each for each in self._nodes.values() if each.use is not Use.GOING),
            key=lambda each: each.width,
        )
        # The head, nodes that were started by hand, and those whose slots have left the file.
        self._slotless = {
            node_id: node
            for node_id, node in observed.ray.nodes.items()
            if node_id in observed.nodes or node.type not in observed.limits.most
            if node_id not in self._nodes and not node.is_draining
        }
        rooms = {i: Capacity(n.available, n.total.labels) for i, n in self._slotless.items()}
        rooms.update({each.id: each.room for each in self._open})
        draft = Draft(rooms, collections.Counter(each.type for each in self._open))
        self._neighbours = Neighbours(observed, self._on, memory, now)
        self._chooser = Chooser(observed, self._on, self._neighbours, draft, memory, now)
        self._counted = tenants.as_ray_counts(observed, memory, now)
        self._picked: list[str] = []  # Slots.
        self._claimed: set[str] = set()  # GPUs.
        self._tasks: list[Bundle] = []  # One of each kind that waits.
        memory.due_by = {
            each.id: at
            for each in every
            if (at := memory.due_by.get(each.id))
            if each.use is Use.GOING or now < at + PATIENCE_S
        }

    @property
    def _draft(self) -> Draft:
        return self._chooser.draft

    def run(self) -> Decision:
        self._yield_to_claims()
        requests = [*self._minimums(), *self._observed.ray.requests]
        every = waiters.gather(requests, self._open, self._offers.widths, self._memory, self._now)
        self._tasks = [e.request.bundles[0] for e in every if e.request.kind is DemandKind.TASKS]
        reserves = [each for each in every if each.request.kind is DemandKind.RESERVE]
        real = [each for each in every if each.request.kind is not DemandKind.RESERVE]
        for waiter in sorted(real, key=lambda each: -each.gpus):
            if waiter.request.kind not in (DemandKind.MINIMUM, DemandKind.STAGE):
                self._fit_on_nodes(waiter)
            is_backlog = waiter.request.kind is DemandKind.TASKS and waiter.lacking >= _BACKLOG
            waiter.times.backlog = waiter.request if is_backlog else None
        if any(each.lacking for each in real):
            self._stand_by()
        self._serve(real)
        if reserves:
            self._reserve(reserves)
        self._conclude()
        report = Report(self._observed, self._on, self._chooser, self._memory)
        report.fill_in(self._decision, every)
        return self._decision

    def _minimums(self) -> Iterator[Demand]:
        for name, least in self._observed.limits.least.items():
            if least > self._draft.counts[name]:
                width = self._offers.width_of.get(name, 0)
                resources = (("GPU", width), (name, 1)) if width else ((name, 1),)
                bundle = Bundle(resources, ((Condition(TYPE_LABEL, (name,)),),))
                yield Demand(DemandKind.MINIMUM, (bundle,), least - self._draft.counts[name], name)

    def _yield_to_claims(self) -> None:
        for gpu, claimant in self._neighbours.claims.items():
            self._decision.holds[gpu] = GpuHold(claimant.who)
            node = self._on.get(gpu)
            if not (node and node.slot) or node.kept_by or node.id in self._draft.leaving:
                continue
            if node.use is not Use.GOING:
                if self._chooser.is_minimum(node) or node.activity is Activity.STARTING:
                    continue
                turn_ends = self._neighbours.gives_way_at(node, claimant, self._now)
                if node.use is Use.BUSY and turn_ends > self._now:
                    continue
            self._displace(node)
            self._decision.give_way.append(GiveWay(node.id, claimant.who))

    def _displace(self, tenant: Tenant) -> None:
        draft = self._draft
        if tenant.type and tenant.use is not Use.GOING and tenant.id not in draft.leaving:
            draft.counts[tenant.type] -= 1
        draft.leaving.add(tenant.id)
        self._chooser.open_up(tenant)
        draft.rooms.pop(tenant.id, None)

    def _stand_by(self) -> None:
        """Stay in line for a GPU whose task goes on and on. That leaves no other GPU empty."""
        for gpu in self._memory.claims:
            tenant = self._on.get(gpu)
            is_next = gpu not in self._neighbours.claims
            if tenant and tenant.who and is_next and self._chooser.is_overdue(tenant):
                self._draft.holds[gpu] = GpuHold("this cluster")
                self._claimed.add(gpu)

    def _use_room(self, name: str, bundle: Bundle, count: int = 1) -> None:
        self._draft.rooms[name] = fitting.after(bundle, self._draft.rooms[name], count)
        self._draft.needed.add(name)

    def _find_room(self, bundle: Bundle, among: Sequence[str]) -> str | None:
        rooms = self._draft.rooms
        return next((e for e in among if e in rooms and fitting.fits(bundle, rooms[e])), None)

    def _fit_on_nodes(self, waiter: Waiter) -> None:
        """Ray will put it there by itself."""
        used: list[str] = []
        if waiter.request.kind is DemandKind.GROUP:
            if found := self._lay_out(waiter, waiter.layouts[-1], may_pick=False):
                waiter.lacking, used = 0, found[0]
                self._keep(used)
        else:
            (bundle,) = waiter.request.bundles
            for name, room in list(self._draft.rooms.items()):
                if waiter.lacking and (count := fitting.how_many(bundle, room, waiter.lacking)):
                    self._use_room(name, bundle, count)
                    waiter.lacking -= count
                    used.append(name)
        nodes = (self._nodes[each] for each in used if each in self._nodes)
        if starting := [each.slot for each in nodes if each.activity is Activity.STARTING]:
            waiter.why = f"its node is starting on {starting[0]}"
        elif used:
            waiter.why = "a node has room, and Ray has yet to put it there"

    def _keep(self, rooms: Sequence[str]) -> None:
        """A group's first nodes are idle until its last has come."""
        nodes = (self._nodes[each] for each in rooms if each in self._nodes)
        gpus = (gpu for node in nodes for gpu in node.gpus)
        self._claimed.update(gpu for gpu in gpus if gpu not in self._neighbours.claims)

    def _serve(self, every: Sequence[Waiter]) -> None:
        line = [(each.order, place) for place, each in enumerate(every) if each.lacking]
        heapq.heapify(line)
        while line and len(self._picked) < self._most_picks:
            waiter = every[place := heapq.heappop(line)[1]]
            if self._serve_one(waiter, waiter.layouts) and waiter.lacking:
                heapq.heappush(line, (waiter.order, place))

    def _serve_one(self, waiter: Waiter, layouts: Sequence[Layout], count: int = 1) -> bool:
        tried = (self._lay_out(waiter, each, may_pick=True) for each in layouts)
        if not (found := next(filter(None, tried), None)):
            return False
        waiter.lacking -= count
        if waiter.request.kind is DemandKind.GROUP:
            self._keep(found[0])
        if found[1]:
            self._commit(waiter, found[1])
        return True

    def _lay_out(
        self, waiter: Waiter, layout: Layout, may_pick: bool
    ) -> tuple[list[str], list[Pick]] | None:
        """The rooms and the slots that its parts get, or None with nothing changed."""
        kind, is_single = waiter.request.kind, len(layout.parts) == 1
        before = self._draft if is_single else self._draft.copy()
        rooms: list[str] = []
        picks: list[Pick] = []
        for part in layout.parts:
            among = list(self._draft.rooms) if kind is DemandKind.GROUP else self._picked
            among = [each for each in among if each not in rooms] if layout.is_spread else among
            name = (
                None
                if kind in (DemandKind.MINIMUM, DemandKind.STAGE)
                else self._find_room(part, among)
            )
            may_press = not waiter.has_pressed and kind is not DemandKind.RESERVE
            if not name and may_pick and (pick := self._chooser.choose(waiter, part, may_press)):
                picks.append(pick)
                name = self._take(waiter, pick)
            if not name:
                self._chooser.draft = before
                if picks:
                    self._chooser.forget()
                return None
            self._use_room(name, part)
            rooms.append(name)
        return rooms, picks

    def _take(self, waiter: Waiter, pick: Pick) -> str:
        draft, name, limits = self._draft, pick.slot.name, self._observed.limits
        for each in pick.tenants:
            self._displace(each)
        hold = GpuHold(waiter.name, name if waiter.request.kind in STAGES else "")
        draft.holds.update(dict.fromkeys(self._offers.keys[name], hold))
        draft.rooms[name] = self._offers.of[name, pick.type]
        draft.counts[pick.type] += 1
        self._picked.append(name)
        kept = sum(limits.least.values())
        is_near_limit = draft.counts.total() + kept >= limits.total or (pick.tenants and kept)
        is_near_limit = is_near_limit or draft.counts[pick.type] >= limits.most.get(pick.type, 0)
        self._chooser.forget(None if is_near_limit else pick.slot.host)
        return name

    def _can_start(self, picks: Sequence[Pick]) -> bool:
        limits, statuses = self._observed.limits, self._observed.statuses
        after = self._counted + collections.Counter(each.type for each in picks)
        return after.total() <= limits.total and all(
            placement.serves(statuses[each.slot.name], each.type)
            and all(tenant.activity is Activity.ENDING for tenant in each.tenants)
            and after[each.type] <= limits.most.get(each.type, math.inf)
            for each in picks
        )

    def _commit(self, waiter: Waiter, picks: Sequence[Pick]) -> None:
        now, gpus = self._now, [gpu for e in picks for gpu in self._offers.keys[e.slot.name]]
        waiter.served += len(gpus)
        if self._can_start(picks):
            if waiter.request.kind is DemandKind.STAGE:
                return self._leave_to_stage(waiter, picks[0])
            guard = self._guard(waiter, picks)
            self._decision.starts += [Promise(each.slot.name, each.type, guard) for each in picks]
            self._counted.update(each.type for each in picks)
            self._claimed.update(gpus if len(picks) > 1 or guard else ())
            waiter.times.started_at = now
            waiter.why = waiter.why or f"its node is starting on {picks[0].slot.name}"
            return
        if not waiter.unplaced:
            waiter.why = reasons.held(picks, self._chooser, now)
        waiter.unplaced, waiter.times.held_at = waiter.unplaced + 1, now
        if any(each.presses for each in picks):
            waiter.has_pressed = True
            if now < waiter.times.since + SURE_S:
                return
        self._claimed.update(gpus)
        in_the_way = [tenant for each in picks for tenant in each.tenants]
        own_turns = (e.at for e in picks if any(t.slot and t.use is Use.BUSY for t in e.tenants))
        is_due = max(own_turns, default=now) <= now or not waiter.has_pressed
        for tenant in in_the_way if is_due else (each for each in in_the_way if each.who):
            patience_s = max(PATIENCE_S, now - waiter.times.served_at)
            self._memory.due_by.setdefault(tenant.id, now + patience_s)
            if tenant.slot and tenant.activity not in (Activity.STARTING, Activity.ENDING):
                self._decision.give_way.append(GiveWay(tenant.id, waiter.name))

    def _leave_to_stage(self, waiter: Waiter, pick: Pick) -> None:
        """It will ask for a holder by itself, and soon, unless the slot does not suit it."""
        gpus, draft = self._offers.keys[pick.slot.name], self._draft
        if self._now < waiter.times.held_at + _STAGE_ASKS_S:
            return self._claimed.update(gpus)
        draft.holds = {gpu: hold for gpu, hold in draft.holds.items() if gpu not in gpus}
        draft.counts[pick.type] -= 1
        del draft.rooms[pick.slot.name]
        self._chooser.forget()

    def _reserve(self, reserves: Sequence[Waiter]) -> None:
        """`request_resources` is about all that nodes have, whether or not it is in use."""
        draft = self._draft
        totals = {i: each.total for i, each in self._nodes.items()}
        totals.update({i: each.total for i, each in self._slotless.items()})
        planned = {s.slot: self._offers.of[s.slot, s.type] for s in self._decision.starts}
        draft.rooms = {e: totals.get(e) or planned.get(e, room) for e, room in draft.rooms.items()}
        with_work = set(draft.needed)
        for waiter in reserves:
            self._fit_on_nodes(waiter)
        self._chooser.forget()
        for waiter in (each for each in reserves if each.gpus and 1 < each.lacking <= _MOST_PICKS):
            # Ray Train asks in this way just before it makes its placement group.
            bundles = waiter.request.bundles * waiter.lacking
            widths = (len(each.gpus) for each in self._offers.slots.values() if each.is_joined)
            self._serve_one(waiter, list(fitting.packed(bundles, set(widths))), waiter.lacking)
        self._serve(reserves)
        self._draft.reserved = self._draft.needed - with_work

    def _guard(self, waiter: Waiter, picks: Sequence[Pick]) -> Guard | None:
        """Against waiting tasks that would take the new nodes first."""
        offers = [self._offers.of[each.slot.name, each.type] for each in picks]
        rivals = [each for each in self._tasks if any(fitting.fits(each, e) for e in offers)]
        if waiter.request.kind is DemandKind.GROUP and len(picks) > 1 and rivals:
            return Guard.BARRIER
        if waiter.request.kind is not DemandKind.TASKS or waiter.gpus <= 1:
            return None
        # Those that a running node could take are queued there, and come too late.
        running = [each.total for each in self._open if each.activity is not Activity.STARTING]
        narrower = (each for each in rivals if each.gpus < waiter.gpus)
        is_race = any(not any(fitting.fits(each, total) for total in running) for each in narrower)
        return Guard.LOTTERY if is_race else None

    def _conclude(self) -> None:
        decision, memory, observed = self._decision, self._memory, self._observed
        promised = (gpu for slot in observed.promised for gpu in self._offers.keys.get(slot, ()))
        self._claimed.update(memory.claims.keys() & promised)
        stamp = int(1000 * (self._now + observed.wall_offset))
        memory.claims = {gpu: memory.claims.get(gpu, stamp) for gpu in sorted(self._claimed)}
        decision.holds.update(self._draft.holds)
        decision.needed, nodes = self._draft.needed, self._nodes.values()
        decision.idle = {each.id for each in nodes if each.use is Use.IDLE}
        behind = [i for i, view in observed.nodes.items() if view.node.is_behind_barrier]
        if all(each in observed.ray.nodes for each in behind):
            decision.lower_barriers = behind

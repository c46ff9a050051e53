"""Starts nodes for waiting work and has others give way, as `policy.scheduling` decides."""

from __future__ import annotations

import logging
import math
from dataclasses import replace

from ray.autoscaler import tags

from ray_slots.config.reading.offers import offers_of
from ray_slots.controllers.context import Context
from ray_slots.controllers.giving_way import GivingWay, Helpers
from ray_slots.controllers.notices import Notices
from ray_slots.controllers.usage import UsageController
from ray_slots.controllers.waits import Waits
from ray_slots.fleet import addresses
from ray_slots.model.demand import Bundle, Demand, DemandKind, RayState
from ray_slots.policy.scheduling import scheduler
from ray_slots.policy.scheduling.observed import (
    Decision,
    Guard,
    Observation,
    Offers,
    SchedulerMemory,
)
from ray_slots.protocol import calls, paths, stages
from ray_slots.protocol.plan import Plan
from ray_slots.ray_compat import adaptations
from ray_slots.ray_compat.cluster_state import ClusterState
from ray_slots.system import store

logger = logging.getLogger(__name__)
_QUICK_ROUND_S, _ROUND_S = 0.1, 1.0
_ACTORS_S = 0.3  # How old the list of actors may be. It is read afresh before a drain.


class SchedulingController:
    def __init__(self, context: Context, ray: ClusterState, helpers: Helpers) -> None:
        self._waits = Waits(context)
        self._last: Decision | None = None
        self._context, self._ray = context, ray
        self._giving_way = GivingWay(context, ray, helpers)
        self._notices = Notices(context)
        self._usage = UsageController(context)
        self._memory = SchedulerMemory()
        self._is_blind = self._has_unmet = False
        self._offers: tuple[object, Offers] = None, Offers(())
        self._actors: tuple[float, set[str]] = -math.inf, set()
        self._wall_offset = context.runtime.wall_time() - context.runtime.now()

    @property
    def round_s(self) -> float:
        is_quick = adaptations.EARLY_TICK.name in self._context.plan.speedups
        return _QUICK_ROUND_S if is_quick else _ROUND_S

    def is_needed(self, node_id: str) -> bool:
        return self._last is None or node_id in self._last.needed

    def is_hopeless(self, resources: dict[str, float]) -> bool:
        waits = (wait for _, wait in self._last.waits) if self._last else ()
        return any(each.resources == resources and not each.can_be_served for each in waits)

    def step(self) -> None:
        context = self._context
        try:
            ray = self._ray.read()
            actors = self._nodes_with_actors(ray)
        except Exception as error:  # The head's supervisor sees to a GCS that has died.
            if not self._is_blind:
                logger.warning("No node can start until Ray says what waits: %r", error)
            self._is_blind = True
            return
        observed, self._is_blind = self._observe(ray, actors), False
        decision = scheduler.decide(observed, self._memory, context.runtime.now())
        self._last = decision
        self._start(decision)
        for view in map(observed.nodes.__getitem__, decision.lower_barriers):
            context.ask(view.host, calls.LowerNodesBarrier(view.slot, view.node.id))
        self._giving_way.follow(decision, observed)
        self._notices.post(decision.notices)
        context.holds = decision.holds
        self._waits.show(decision.waits, len(decision.wanted))
        self._usage.count(decision, observed)

    def _nodes_with_actors(self, ray: RayState) -> set[str]:
        """They matter only while somebody waits."""
        now, shared = self._context.runtime.now(), self._context.cache.shared_hosts().values()
        is_short = ray.requests or self._context.holds or any(each.notices for each in shared)
        if (is_short or self._has_unmet) and now > self._actors[0] + _ACTORS_S:
            self._actors = now, self._ray.nodes_with_actors() if len(ray.nodes) > 1 else set()
        return self._actors[1]

    def _observe(self, ray: RayState, actors: set[str]) -> Observation:
        context, cache, plan = self._context, self._context.cache, self._context.plan
        with cache.changed:
            pairs, nodes, shared = cache.slots(), cache.live.copy(), cache.shared_hosts()
        slots = [slot for slot, _ in pairs]
        ips = {name: addresses.node_ip(context.fleet, name) for name in plan.fleet.hosts}
        if self._offers[0] != (basis := (plan.edition, slots, ips)):
            self._offers = basis, offers_of(slots, plan.types, ips)
        has_stages = bool(plan.fleet.stages)
        view = stages.read(store.text(context.path(paths.STAGES_FILE)) if has_stages else "")
        ray = replace(ray, requests=_with_stages(ray.requests, view, plan))
        self._has_unmet = bool(view.unmet)
        return Observation(
            self._offers[1],
            {slot.name: status for slot, status in pairs},
            *(nodes, ray, plan.limits, actors, self._giving_way.unmovable, shared),
            party=plan.epoch,
            share=plan.fleet.share,
            wall_offset=self._wall_offset,
            clouds={name for name, host in plan.fleet.hosts.items() if host.vm},
            in_lottery=self._giving_way.in_lottery,
            promised=view.orders,
            idle_stages=view.idle_slots,
        )

    def _start(self, decision: Decision) -> None:
        slots, claims = self._offers[1].slots, self._context.claims
        for slot, node_type, guard in decision.starts:
            if guard is Guard.LOTTERY and not self._giving_way.enter_lottery(slots[slot]):
                continue
            given = {
                tags.TAG_RAY_CLUSTER_NAME: self._context.plan.fleet.cluster,
                tags.TAG_RAY_NODE_KIND: tags.NODE_KIND_WORKER,
                tags.TAG_RAY_USER_NODE_TYPE: node_type,
                tags.TAG_RAY_NODE_STATUS: tags.STATUS_UNINITIALIZED,
            }
            if node_id := claims.start(slot, node_type, given, guard is Guard.BARRIER):
                logger.info("Starting node %s on %s.", node_id, slot)


def _with_stages(
    requests: tuple[Demand, ...], view: stages.StagesView, plan: Plan
) -> tuple[Demand, ...]:
    """Holders are told from other actors by what they ask for."""
    if not plan.fleet.stages:
        return requests
    holders = {
        name: Bundle(tuple(sorted(stages.holders_resources(plan, stage.slot_type).items())))
        for name, stage in plan.fleet.stages.items()
    }
    found = [
        replace(each, kind=DemandKind.HOLDER)
        if each.kind is DemandKind.TASKS and each.bundles[0] in holders.values()
        else each
        for each in requests
    ]
    unmet = (name for name in view.unmet if name in holders)
    return (*found, *(Demand(DemandKind.STAGE, (holders[name],), 1, name) for name in unmet))

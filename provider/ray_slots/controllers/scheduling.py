"""Shows `policy.scheduling` the cluster, and passes on what it decides."""

from __future__ import annotations

import logging
from dataclasses import replace

from ray_slots.config.reading.offers import offers_of
from ray_slots.controllers.context import Context
from ray_slots.controllers.drivers import Drivers
from ray_slots.controllers.giving_way import GivingWay
from ray_slots.controllers.lines import Line
from ray_slots.controllers.notices import Notices
from ray_slots.controllers.usage import UsageController
from ray_slots.controllers.waits import Waits
from ray_slots.controllers.workers import WorkerWatch
from ray_slots.fleet import addresses
from ray_slots.model.demand import Actor, RayState
from ray_slots.model.jobs import JobNeeds, JobOrders
from ray_slots.model.nodes import gpu_key
from ray_slots.model.placing import SlotFacts, StageNeeds, StageOrders
from ray_slots.policy.placement import SlotMap
from ray_slots.policy.scheduling import scheduler
from ray_slots.policy.scheduling.decision import Decision
from ray_slots.policy.scheduling.observation import Observation, SchedulerMemory
from ray_slots.policy.scheduling.offers import Offers
from ray_slots.protocol import calls
from ray_slots.protocol.plan import Plan
from ray_slots.ray_compat import adaptations
from ray_slots.ray_compat.cluster_state import ClusterState
from ray_slots.system.errors import describe

logger = logging.getLogger(__name__)
_QUICK_ROUND_S = 0.1
_ROUND_S = 1.0
_ACTORS_S = 0.3  # How old the list of actors may be.


class SchedulingController:
    def __init__(
        self, context: Context, ray: ClusterState, drivers: Drivers, is_followed: bool = True
    ) -> None:
        """Unless Ray's autoscaler follows it, it looks after stages and jobs alone."""
        self.is_followed = is_followed
        self.stages: Line[StageOrders, StageNeeds] = Line(StageNeeds, context.cache.touch)
        self.jobs: Line[JobOrders, JobNeeds] = Line(JobNeeds, context.cache.touch)
        self._stage_slots: dict[str, SlotFacts] = {}
        self._context = context
        self._runtime = context.runtime
        self._ray = ray
        self._giving_way = GivingWay(context, ray, drivers)
        self._workers = WorkerWatch(context, ray)
        self._notices = Notices(context)
        self._waits = Waits(context)
        self._usage = UsageController(context)
        self._memory = SchedulerMemory()
        self._wall_offset = self._runtime.wall_time() - self._runtime.now()
        self._is_blind = False
        self._offers = Offers((), {})
        self._offers_basis: object = None
        self._actors: list[Actor] = []
        self._actors_due_at = self._runtime.now()

    @property
    def round_s(self) -> float:
        is_quick = adaptations.EARLY_TICK.name in self._context.plan.speedups
        return _QUICK_ROUND_S if is_quick else _ROUND_S

    def step(self) -> None:
        context = self._context
        plan = context.recipes.plan  # Both are replaced when `ray up` changes the file.
        if not (self.is_followed or self.stages.needs or self.jobs.is_waiting):
            context.launches.promise(Decision())
            return
        try:
            ray = self._ray.read()
            ray = ray if self.is_followed else replace(ray, demands=())
            self._read_actors(ray)
        except Exception as error:  # The head's supervisor sees to a GCS that has died.
            if not self._is_blind:
                logger.warning("No node can start until Ray says what waits: %s", describe(error))
            self._is_blind = True
            return
        self._is_blind = False

        with context.launches.lock:
            observed = self._observe(plan, ray)
            decision = scheduler.decide(observed, self._memory, self._runtime.now())
            context.launches.promise(decision)

        if decision.stages:
            self.stages.send(replace(decision.stages, edition=plan.edition))
        if decision.jobs:
            self.jobs.send(decision.jobs)
        for node_id in decision.barriers_to_lower:
            view = observed.nodes[node_id]
            context.ask(view.host, calls.LowerNodesBarrier(view.slot, node_id))
        self._giving_way.follow(decision, observed)
        self._workers.follow(decision, observed)
        self._notices.post(decision.notices)
        self._waits.show(decision, _remarks(decision, observed) | self._giving_way.remarks)
        self._usage.count(decision, observed)

    def _read_actors(self, ray: RayState) -> None:
        """They matter only while somebody waits."""
        shared_hosts = self._context.cache.shared_hosts().values()
        others_wait = any(snapshot.notices for snapshot in shared_hosts)
        somebody_waits = ray.demands or self._context.launches.holds or others_wait
        now = self._runtime.now()
        do_ours_wait = self.stages.is_waiting or self.jobs.is_waiting
        if (somebody_waits or do_ours_wait) and now >= self._actors_due_at:
            has_workers = len(ray.nodes) > 1
            self._actors = self._ray.actors() if has_workers else []
            self._actors_due_at = now + _ACTORS_S

    def _observe(self, plan: Plan, ray: RayState) -> Observation:
        cache = self._context.cache
        with cache.changed:
            slot_map = cache.slot_map()
            nodes = cache.live.copy()
            shared_hosts = cache.shared_hosts()
        self._follow_file(plan, slot_map)
        return Observation(
            offers=self._offers,
            slot_map=slot_map,
            nodes=nodes,
            ray=ray,
            limits=plan.limits,
            actors=self._actors,
            blocked_nodes=self._workers.blocked_nodes,
            has_owner=self._workers.has_owner(ray),
            shared_hosts=shared_hosts,
            party=plan.epoch,
            share=plan.fleet.share,
            wall_offset=self._wall_offset,
            stages=self.stages.needs,
            jobs=self.jobs.needs,
            stage_slots=self._stage_slots,
        )

    def _follow_file(self, plan: Plan, slot_map: SlotMap) -> None:
        node_ips = {host: addresses.node_ip(self._context.fleet, host) for host in plan.fleet.hosts}
        basis = plan.edition, slot_map.slots, node_ips
        if basis != self._offers_basis:
            slots, recipes = slot_map.slots.values(), self._context.recipes
            self._offers = offers_of(
                slots,
                plan.types,
                plan.facts,
                node_ips,
                recipes.stated_shares,
                recipes.version,
                recipes.gives_way_to_groups,
            )
            fixed = (slot for slot in slots if not slot.is_on_demand)
            self._stage_slots = {slot.name: recipes.for_stages(slot) for slot in fixed}
            self._offers_basis = basis


def _remarks(decision: Decision, observed: Observation) -> dict[str, str]:
    """By node, where its state does not say it all."""
    remarks = {}
    for node_id, view in observed.nodes.items() if decision.idle_gpus else ():
        gpus = view.node.gpus
        idle = sum(gpu_key(view.host, gpu) in decision.idle_gpus for gpu in gpus)
        if node_id in decision.owners:
            remarks[node_id] = "it is idle, and stays for what one of its workers owns"
        elif 0 < idle < len(gpus):
            remarks[node_id] = f"{idle} of its {len(gpus)} GPUs are idle"
    return remarks

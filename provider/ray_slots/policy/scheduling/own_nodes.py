"""This cluster's nodes as tenants: which of their GPUs are at work, and what keeps them there."""

from __future__ import annotations

import collections
import math
from dataclasses import replace

from ray_slots.model.demand import Activity, ActorRole, Capacity, DemandKind, RayNode
from ray_slots.model.jobs import JobNeeds
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Node, Slot, SlotStatus, gpu_keys, home_slot
from ray_slots.model.placing import Resident, StageNeeds
from ray_slots.model.sharing import Use
from ray_slots.policy.scheduling import fitting
from ray_slots.policy.scheduling.observation import GpuPeak, Observation, SchedulerMemory
from ray_slots.policy.scheduling.tenants import OwnNode

# Ray reports a node's use and the demand one after the other, so a new node's first task may be in
# both or in neither. Until this has passed, the node counts as starting.
_YOUNG_S = 0.4
_BETWEEN_TASKS_S = 0.25  # A GPU that has been empty for less is still busy.
_LEAST_TURN_S = 10.0
_STARTS_A_TURN = 3
_RAYS_ROUNDING = 1e-5


def tenants(observed: Observation, memory: SchedulerMemory, now: float) -> list[OwnNode]:
    """It also brings `memory` up to date."""
    in_ray = observed.ray.nodes
    memory.up_at = {
        node_id: memory.up_at.get(node_id, now)
        for node_id in (*memory.up_at.keys() & observed.nodes.keys(), *in_ray)
    }
    for by_node in (memory.peaks, memory.used_at, memory.full_at):
        for ended in by_node.keys() - in_ray.keys():
            del by_node[ended]
    slots = observed.offers.slots
    statuses = [*observed.slot_map.statuses.values(), *observed.slot_map.lingering]
    # A node that has just begun to linger may still be listed on its slot too.
    latest = {status.node.id: (status, status.node) for status in statuses if status.node}
    survey = _Survey(observed, memory, now)
    return [
        tenant
        for status, node in latest.values()
        if (slot := slots.get(home_slot(status.name)))
        for tenant in survey.tenants(slot, status, node)
    ]


class _Survey:
    def __init__(self, observed: Observation, memory: SchedulerMemory, now: float) -> None:
        self._observed = observed
        self._memory = memory
        self._now = now
        stages = observed.stages or StageNeeds()
        self._holders_nodes = {holder.node_id for holder in stages.holders.values()}
        self._residents: dict[str, list[Resident]] = collections.defaultdict(list)  # By slot.
        for resident in stages.residents:
            self._residents[resident.slot].append(resident)
        # A coordinator on a node does not keep its GPUs, but a running actor that has some does.
        self._roles = {
            (actor.node, actor.role)
            for actor in observed.actors
            if actor.is_alive and actor.uses_the_slot
        }
        do_actors_wait = any(
            actor.role is ActorRole.WORK and actor.uses_the_slot and not actor.is_alive
            for actor in observed.actors
        )
        kinds = [DemandKind.GROUP, DemandKind.JOBS, *([DemandKind.TASKS] if do_actors_wait else [])]
        self._job_ids = {job.number: job.id for job in (observed.jobs or JobNeeds()).admitted}
        self._queued_bundles = {
            bundle
            for demand in memory.queued
            if demand.kind in kinds
            for bundle in demand.bundles
            if bundle.uses_the_slot
        }

    def tenants(self, slot: Slot, status: SlotStatus, node: Node) -> list[OwnNode]:
        in_ray = self._observed.ray.nodes.get(node.id)
        gpus = gpu_keys(slot, node.gpus if node.shape else None)
        activity = self._activity(node, in_ray)
        working = self._working_gpus(node, in_ray, len(gpus)) if in_ray else 0
        if activity is Activity.STARTING:
            working = len(gpus)
        has_holder = node.id in self._holders_nodes or bool(in_ray and in_ray.has_holder)
        residents = self._residents[slot.name] if has_holder else []
        is_unused = all(resident.is_unused or resident.is_going for resident in residents)
        has_only_idle_instances = has_holder and is_unused and self._observed.stages is not None
        is_closed = status.state is State.DRAINING or bool(in_ray and in_ray.is_draining)

        use = Use.BUSY if working else Use.IDLE
        if is_closed or activity is Activity.ENDING:
            use = Use.GOING
        elif activity is Activity.BUSY and has_only_idle_instances:  # To Ray, their holder is work.
            use = Use.IDLE
        total, unused = self._capacities(slot, node, in_ray, activity)
        up_at = self._memory.up_at.get(node.id, self._now)
        used_at = self._memory.used_at.get(node.id, up_at)
        turns_s = [resident.turn_s or 0 for resident in residents]
        turn_s = max(_LEAST_TURN_S, _STARTS_A_TURN * (node.up_at - node.claimed_at))
        whole = OwnNode(
            id=node.id,
            gpus=gpus,
            width=len(gpus) if slot.gpus else 0,
            use=use,
            up_at=up_at,
            used_at=max((resident.used_at for resident in residents), default=used_at),
            activity=activity,
            is_vacating=activity is Activity.ENDING or (node.gives_way and not working),
            node_id=node.id,
            slot=slot.name,
            type=node.type,
            shape=node.shape,
            total=total,
            unused=unused,
            turn_s=max(turns_s, default=turn_s),
            is_counted=not slot.borrowed_type,
            has_group=bool(in_ray and in_ray.has_group),
            has_placeholders=node.keeps is not None,
            has_holder=has_holder,
            stages=tuple(sorted({other.stage for other in residents if not other.is_going})),
            jobs=in_ray.jobs if in_ray else (),
            is_unreachable=status.state is State.UNREACHABLE,
            lingers=status.name != slot.name,
        )
        if activity is not Activity.ENDING:
            whole = replace(whole, kept_by=self._kept_by(whole, status, in_ray, working > 0))
        if use is Use.BUSY and working < len(gpus) and status.state is not State.UNREACHABLE:
            return self._split(whole, working, node.keeps)
        return [whole]

    def _split(self, whole: OwnNode, working: int, keeps: int | None) -> list[OwnNode]:
        """Ray gives out a node's first GPUs first. Which are really free shows when they go."""
        is_handing_on = keeps is not None and keeps < whole.width
        spare = replace(
            whole,
            id=f"{whole.id} beyond {working}",
            gpus=whole.gpus[working:],
            width=whole.width - working,
            use=Use.GOING if is_handing_on else Use.IDLE,
            used_at=self._memory.full_at.get(whole.id, whole.up_at),
            kept_by="",
            is_vacating=is_handing_on,
            is_spare=True,
            jobs=(),
            keeps_without=working,
        )
        return [replace(whole, gpus=whole.gpus[:working], width=working), spare]

    def _activity(self, node: Node, in_ray: RayNode | None) -> Activity:
        if node.id not in self._observed.nodes:
            return Activity.ENDING
        if in_ray is None:
            has_left_ray = node.id in self._memory.up_at
            return Activity.ENDING if has_left_ray else Activity.STARTING
        if in_ray.is_draining and in_ray.activity is Activity.IDLE:
            return Activity.ENDING
        is_young = self._now < self._memory.up_at[node.id] + _YOUNG_S and not in_ray.is_draining
        return Activity.STARTING if is_young or node.is_behind_barrier else in_ray.activity

    def _working_gpus(self, node: Node, in_ray: RayNode, gpus: int) -> int:
        """Work that has asked for the node's type has all of them."""
        if not in_ray.total.resources.get("GPU"):
            count = gpus if in_ray.activity is Activity.BUSY else 0
        elif in_ray.used(node.type) > _RAYS_ROUNDING or in_ray.is_fetching:
            count = gpus
        else:
            count = math.ceil(in_ray.used("GPU") - len(node.handed_on) - _RAYS_ROUNDING)
        count = max(0, min(count, node.keeps or gpus, gpus))

        memory, now = self._memory, self._now
        peak = memory.peaks.get(node.id)
        if (
            node.gives_way and peak and not peak.gpus
        ):  # What Ray shows from here on is placeholders.
            return 0
        if peak is None or count >= peak.gpus or now > peak.at + _BETWEEN_TASKS_S:
            peak = memory.peaks[node.id] = GpuPeak(count, now)
        if count:
            memory.used_at[node.id] = now
        if count == gpus:
            memory.full_at[node.id] = now
        return min(peak.gpus, gpus)

    def _capacities(
        self, slot: Slot, node: Node, in_ray: RayNode | None, activity: Activity
    ) -> tuple[Capacity, Capacity]:
        """All that it has for work, and what of that is unused."""
        if in_ray is None:
            offer = self._observed.offers.by_slot_and_type.get((slot.name, node.type))
            if offer and node.shape and node.shape != offer.shape:
                offer = offer.shaped(node.shape)
            total = offer.capacity if offer else Capacity({}, {})
            return total, total
        total = in_ray.total
        is_untouched = activity is Activity.STARTING and not in_ray.jobs
        unused = total if is_untouched else total._replace(resources=in_ray.available)
        if node.keeps is None:
            return total, unused
        return total._replace(resources={**total.resources, "GPU": node.keeps}), unused

    def _kept_by(
        self, node: OwnNode, status: SlotStatus, in_ray: RayNode | None, is_working: bool
    ) -> str:
        if status.state is State.UNREACHABLE:
            return "is on a host that cannot be reached"
        if node.has_holder:
            staying = [other for other in self._residents[node.slot] if not other.is_going]
            takes_turns = staying and all(other.yields_to_work(self._now) for other in staying)
            if node.use is Use.IDLE or takes_turns:
                return ""
            return f"has an instance of {', '.join(node.stages) or 'a stage'}"
        if in_ray is None or not is_working:
            return ""
        if node.id in self._observed.blocked_nodes:
            return "has work that waits for work of its own"
        if (in_ray.id, ActorRole.SERVICE) in self._roles:
            return "has an actor"
        # Such work may last a week. Its GPUs will be seen idle, unless the next is waiting.
        has_queue = any(fitting.fits(bundle, node.total) for bundle in self._queued_bundles)
        if has_queue or (status.node and status.node.gives_way):
            return ""
        if node.jobs:
            return f"has job {self._job_ids.get(node.jobs[0], node.jobs[0])}"
        if in_ray.has_group:
            return "has a placement group"
        return "has an actor" if (in_ray.id, ActorRole.WORK) in self._roles else ""

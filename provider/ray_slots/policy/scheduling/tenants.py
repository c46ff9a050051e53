"""Who is on each GPU: this cluster's nodes, and those of other clusters."""

from __future__ import annotations

import collections
import math
from collections.abc import Iterator
from dataclasses import dataclass

from ray_slots.model.demand import Activity, Capacity, RayNode
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Node, SlotStatus, Snapshot
from ray_slots.model.sharing import Notice, Use, who
from ray_slots.policy.scheduling.observed import Observation, SchedulerMemory

# Ray reports a node's use and the demand one after the other, so a new node's first task may be in
# both or in neither. Until this has passed, the node counts as starting.
_YOUNG_S = 0.4
_GAP_S = 0.25  # A node that is empty for less is between two tasks.
_RAY_LEARNS_S = 2.0  # Until its autoscaler has stopped counting a node that is draining.
_QUIET = (Activity.IDLE, Activity.STORING)
_USES = {Activity.IDLE: Use.IDLE, Activity.STORING: Use.IDLE, Activity.ENDING: Use.GOING}


@dataclass(frozen=True)
class Tenant:
    id: str
    gpus: tuple[str, ...]
    width: int
    use: Use
    up_at: float = 0
    used_at: float = 0
    kept_by: str = ""  # What keeps it from giving way.
    activity: Activity = Activity.BUSY
    # Of this cluster's:
    slot: str = ""
    type: str = ""
    total: Capacity = Capacity({}, {})
    room: Capacity = Capacity({}, {})
    is_stage: bool = False
    # Of another's:
    who: str = ""
    notice: Notice | None = None


def _activity(is_listed: bool, ray: RayNode | None, up_at: float | None, now: float) -> Activity:
    is_empty = ray.is_draining and ray.activity is Activity.IDLE if ray else up_at is not None
    if is_empty or not is_listed:
        return Activity.ENDING
    is_young = up_at is None or now < up_at + _YOUNG_S
    return ray.activity if ray and (ray.is_draining or not is_young) else Activity.STARTING


def _kept_by(observed: Observation, status: SlotStatus, node: Node, ray: RayNode | None) -> str:
    if status.state is State.UNREACHABLE:
        return "is on a host that cannot be reached"
    if ray and ray.has_group:
        return "has a placement group"
    if ray and ray.id in observed.with_actors:
        return "" if status.name in observed.idle_stages else "has an actor"
    return "has objects that cannot be moved" if node.id in observed.unmovable else ""


def own(observed: Observation, memory: SchedulerMemory, now: float) -> Iterator[Tenant]:
    offers, in_ray = observed.offers, observed.ray.nodes
    known = (each for each in memory.up_at if each in observed.nodes)
    memory.up_at = {each: memory.up_at.get(each, now) for each in [*known, *in_ray]}
    memory.busy_at = {each: at for each, at in memory.busy_at.items() if each in in_ray}
    for name, status in observed.statuses.items():
        if not ((node := status.node) and name in offers.slots):
            continue
        ray, up_at = in_ray.get(node.id), memory.up_at.get(node.id)
        activity = _activity(node.id in observed.nodes, ray, up_at, now)
        is_guarded = name in observed.in_lottery or node.is_behind_barrier
        if is_guarded and activity is not Activity.ENDING:
            activity = Activity.STARTING
        elif ray and ray.activity is Activity.BUSY:
            memory.busy_at[node.id] = now
        elif activity in _QUIET and now < memory.busy_at.get(node.id, -math.inf) + _GAP_S:
            activity = Activity.BUSY
        is_stage = name in observed.idle_stages
        use = Use.IDLE if is_stage and activity is Activity.BUSY else _USES.get(activity, Use.BUSY)
        if status.state is State.DRAINING or (ray and ray.is_draining):
            use = Use.GOING
        kept_by = "" if activity is Activity.ENDING else _kept_by(observed, status, node, ray)
        total = ray.total if ray else offers.of.get((name, node.type), Capacity({}, {}))
        is_new = not ray or activity is Activity.STARTING
        yield Tenant(
            *(node.id, offers.keys[name], len(offers.slots[name].gpus), use),
            up_at=now if up_at is None else up_at,
            used_at=now - (ray.idle_s if ray else 0),
            kept_by=kept_by,
            activity=activity,
            slot=name,
            type=node.type,
            total=total,
            room=Capacity(ray.available, total.labels) if ray and not is_new else total,
            is_stage=is_stage,
        )


def others(
    host: str, snapshot: Snapshot, observed: Observation, memory: SchedulerMemory
) -> Iterator[Tenant]:
    """Only a GPU's lock makes a tenant. What is said of it counts if its holder says it."""
    said = {
        (note.gpu, notice.who): (notice, note)
        for notice in snapshot.notices
        for note in notice.gpus
        if note.use is not Use.NONE and notice.party != observed.party
    }
    for each in (each for each in snapshot.holdings if not each.is_ours):
        key, name = f"{host}/{each.gpu}", who(each.cluster, each.user)
        tenancy = f"{key} {each.since}"
        notice, note = said.get((each.gpu, name), (None, None))
        # A holder's note may go a moment before its lock does.
        if note.use is Use.ENDING if note else key in memory.claims:
            yield Tenant(tenancy, (key,), 1, Use.GOING, activity=Activity.ENDING, who=name)
        elif note:
            used_at = -math.inf if key in memory.claims else note.used_at or note.up_at
            yield Tenant(
                *(tenancy, (key,), max(1, note.width), note.use),
                up_at=note.up_at - observed.wall_offset,
                used_at=used_at - observed.wall_offset,
                kept_by="has work there that does not give way" if note.use is Use.KEPT else "",
                who=name,
                notice=notice,
            )
        else:
            yield Tenant(tenancy, (key,), 1, Use.KEPT, kept_by="does not give way", who=name)


def as_ray_counts(
    observed: Observation, memory: SchedulerMemory, now: float
) -> collections.Counter[str]:
    """By type. Ray kills nodes if it finds too many, and it may not know yet that one has ended."""
    in_ray = observed.ray.nodes
    draining = (node_id for node_id, node in in_ray.items() if node.is_draining)
    memory.draining_at = {each: memory.draining_at.get(each, now) for each in draining}
    types = {i: node.type for i, node in in_ray.items() if not node.is_draining}
    for node_id, view in observed.nodes.items():
        if now < memory.draining_at.get(node_id, now) + _RAY_LEARNS_S:
            types[node_id] = view.node.type
    return collections.Counter(each for each in types.values() if each in observed.limits.most)

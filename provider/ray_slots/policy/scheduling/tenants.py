"""Who is on each GPU: this cluster's nodes, and those of other clusters."""

from __future__ import annotations

from dataclasses import dataclass

from ray_slots.model.demand import Activity, Capacity, RayNode
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Node, SlotStatus, gpu_key
from ray_slots.model.sharing import GpuNote, Holding, Notice, Use, who
from ray_slots.policy.scheduling.observation import Observation, SchedulerMemory

# Ray reports a node's use and the demand one after the other, so a new node's first task may be in
# both or in neither. Until this has passed, the node counts as starting.
_YOUNG_S = 0.4
_BETWEEN_TASKS_S = 0.25  # A node that has been empty for less is still busy.
_NOTHING = Capacity({}, {})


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


@dataclass(frozen=True)
class OwnNode(Tenant):
    slot: str = ""
    type: str = ""
    total: Capacity = _NOTHING
    unused: Capacity = _NOTHING
    has_only_idle_instances: bool = False


@dataclass(frozen=True)
class ForeignNode(Tenant):
    """One GPU of another cluster's node."""

    who: str = ""
    notice: Notice | None = None  # Of its cluster, if that says what the node is doing.


def own_nodes(observed: Observation, memory: SchedulerMemory, now: float) -> list[OwnNode]:
    _remember_times(observed, memory, now)
    return [
        _own_node(status, status.node, observed, memory, now)
        for name, status in observed.slot_map.statuses.items()
        if status.node and name in observed.offers.slots
    ]


def _remember_times(observed: Observation, memory: SchedulerMemory, now: float) -> None:
    in_ray = observed.ray.nodes
    up_at = {node_id: at for node_id, at in memory.up_at.items() if node_id in observed.nodes}
    busy_at = {node_id: at for node_id, at in memory.busy_at.items() if node_id in in_ray}
    for node_id, node in in_ray.items():
        up_at[node_id] = memory.up_at.get(node_id, now)
        if node.activity is Activity.BUSY:
            busy_at[node_id] = now
    memory.up_at = up_at
    memory.busy_at = busy_at


def _own_node(
    status: SlotStatus, node: Node, observed: Observation, memory: SchedulerMemory, now: float
) -> OwnNode:
    offers = observed.offers
    in_ray = observed.ray.nodes.get(node.id)
    activity = _activity(node, observed, memory, now)
    has_only_idle_instances = status.name in observed.idle_stage_slots
    is_draining = status.state is State.DRAINING or bool(in_ray and in_ray.is_draining)

    total = unused = offers.capacities.get((status.name, node.type), _NOTHING)
    if in_ray:
        total = unused = in_ray.total
        if activity is not Activity.STARTING:
            unused = Capacity(in_ray.available, total.labels)

    return OwnNode(
        id=node.id,
        gpus=offers.gpu_keys[status.name],
        width=len(offers.slots[status.name].gpus),
        use=Use.GOING if is_draining else _use(activity, has_only_idle_instances),
        up_at=memory.up_at.get(node.id, now),
        used_at=now - in_ray.idle_s if in_ray else now,
        kept_by="" if activity is Activity.ENDING else _kept_by(status, node, in_ray, observed),
        activity=activity,
        slot=status.name,
        type=node.type,
        total=total,
        unused=unused,
        has_only_idle_instances=has_only_idle_instances,
    )


def _activity(node: Node, observed: Observation, memory: SchedulerMemory, now: float) -> Activity:
    in_ray = observed.ray.nodes.get(node.id)
    if node.id not in observed.nodes:
        return Activity.ENDING
    if in_ray is None:
        has_left_ray = node.id in memory.up_at
        return Activity.ENDING if has_left_ray else Activity.STARTING
    if in_ray.is_draining and in_ray.activity is Activity.IDLE:
        return Activity.ENDING
    is_young = now < memory.up_at[node.id] + _YOUNG_S and not in_ray.is_draining
    if is_young or node.is_behind_barrier:
        return Activity.STARTING
    if node.id in memory.busy_at and now < memory.busy_at[node.id] + _BETWEEN_TASKS_S:
        return Activity.BUSY
    return in_ray.activity


def _use(activity: Activity, has_only_idle_instances: bool) -> Use:
    if activity is Activity.ENDING:
        return Use.GOING
    if activity in (Activity.IDLE, Activity.STORING):
        return Use.IDLE
    if activity is Activity.BUSY and has_only_idle_instances:  # To Ray, their holder is work.
        return Use.IDLE
    return Use.BUSY


def _kept_by(status: SlotStatus, node: Node, in_ray: RayNode | None, observed: Observation) -> str:
    if status.state is State.UNREACHABLE:
        return "is on a host that cannot be reached"
    if in_ray and in_ray.has_group:
        return "has a placement group"
    if in_ray and in_ray.id in observed.nodes_with_actors:
        return "" if status.name in observed.idle_stage_slots else "has an actor"
    if node.id in observed.unmovable_nodes:
        return "has objects that cannot be moved"
    return ""


def foreign_nodes(observed: Observation, memory: SchedulerMemory) -> list[ForeignNode]:
    """Only a GPU's lock makes a tenant. What is said of it counts if its holder says it."""
    found = []
    for host, snapshot in observed.shared_hosts.items():
        statements = {
            (note.gpu, notice.who): (notice, note)
            for notice in snapshot.notices
            for note in notice.gpus
            if note.use is not Use.NONE and notice.party != observed.party
        }
        for holding in snapshot.holdings:
            if not holding.is_ours:
                statement = statements.get((holding.gpu, who(holding.cluster, holding.user)))
                found.append(_foreign_node(host, holding, statement, observed, memory))
    return found


def _foreign_node(
    host: str,
    holding: Holding,
    statement: tuple[Notice, GpuNote] | None,
    observed: Observation,
    memory: SchedulerMemory,
) -> ForeignNode:
    gpu = gpu_key(host, holding.gpu)
    tenancy = f"{gpu} {holding.since}"
    holder = who(holding.cluster, holding.user)
    is_claimed = gpu in memory.claims
    # A holder's note may go a moment before its lock does.
    is_ending = statement[1].use is Use.ENDING if statement else is_claimed
    if is_ending:
        return ForeignNode(
            id=tenancy, gpus=(gpu,), width=1, use=Use.GOING, activity=Activity.ENDING, who=holder
        )
    if not statement:
        return ForeignNode(
            id=tenancy, gpus=(gpu,), width=1, use=Use.KEPT, kept_by="does not give way", who=holder
        )
    notice, note = statement
    # One that we have already claimed counts as the least recently used, so the choice stays.
    used_at = 0 if is_claimed else note.used_at or note.up_at
    return ForeignNode(
        id=tenancy,
        gpus=(gpu,),
        width=max(1, note.width),
        use=note.use,
        up_at=note.up_at - observed.wall_offset,
        used_at=used_at - observed.wall_offset,
        kept_by="has work there that does not give way" if note.use is Use.KEPT else "",
        who=holder,
        notice=notice,
    )

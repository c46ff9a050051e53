"""Who is on each GPU. `own_nodes.py` finds this cluster's, and this file those of the others."""

from __future__ import annotations

from dataclasses import dataclass

from ray_slots.model.demand import Activity, Capacity
from ray_slots.model.nodes import Shape, gpu_key
from ray_slots.model.sharing import GpuNote, Holding, Notice, Use, who
from ray_slots.policy.scheduling.observation import Observation, SchedulerMemory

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
    is_vacating: bool = False  # It is on its way out, and no work has its GPUs.


@dataclass(frozen=True)
class OwnNode(Tenant):
    """A node whose work uses only some of its GPUs is two tenants. The second is the spare one."""

    node_id: str = ""
    slot: str = ""
    type: str = ""
    shape: Shape | None = None
    total: Capacity = _NOTHING
    unused: Capacity = _NOTHING
    turn_s: float = 0
    is_counted: bool = True  # Against `max_workers` and `min_workers`.
    is_spare: bool = False
    keeps_without: int = 0  # How many GPUs its node has left when this tenant has given way.
    has_group: bool = False
    has_placeholders: bool = False
    has_holder: bool = False  # Of the stages.
    stages: tuple[str, ...] = ()  # Those that have an instance there.
    jobs: tuple[int, ...] = ()  # By number.
    lingers: bool = False
    is_unreachable: bool = False


@dataclass(frozen=True)
class ForeignNode(Tenant):
    """One GPU of another cluster's node."""

    who: str = ""
    notice: Notice | None = None  # Of its cluster, if that says what the node is doing.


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
            id=tenancy,
            gpus=(gpu,),
            width=1,
            use=Use.GOING,
            activity=Activity.ENDING,
            is_vacating=True,
            who=holder,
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

"""The next step of one instance, and of one slot's holder."""

from __future__ import annotations

import enum
from collections.abc import Sequence
from typing import NamedTuple

from ray_slots.model.instances import GOING, RUNNING, HolderReport, Instance, Step
from ray_slots.model.pool import PoolState, Setback, SlotFacts, Surroundings
from ray_slots.model.spec import Stage
from ray_slots.policy import giving_way

LONGEST_REQUEST_S = 3600.0
_STEADY_S = 60.0  # A crash after this long is not one of a row.
PICKERS_CACHE_S = 0.25
_RESTART_S = 1.0
_LONGEST_PAUSE_S = 60.0
_RETURN_S = 3.0  # For a node that was given back to be seen ending. Ray declines if it has work.
_VIEW_LAGS_S = 2.0  # The autoscaler's view runs a moment behind.
_PLACEMENT_S = 3600.0 + 600.0  # A first launch may boot a VM and run setup commands.
_OLD_NODES = 4


class Move(NamedTuple):
    step: Step
    failure: str = ""


def next_setback(last: Setback | None, cause: str, now: float) -> Setback:
    """The pause doubles with each failure in a row."""
    count = last.count + 1 if last and now < last.until + 2 * _STEADY_S else 1
    pause_s = min(_LONGEST_PAUSE_S, 2.0 ** min(count - 1, 6))
    return Setback(cause, until=now + pause_s, count=count)


def start_timeout_s(stage: Stage, world: Surroundings) -> float:
    return stage.start_timeout_s or world.timing.start_timeout_s


def can_host(holder: HolderReport, facts: SlotFacts | None, slot_type: str) -> bool:
    """Whether its node is as good as a new one of that type."""
    if facts is None or facts.node_id != holder.node_id:  # The view has yet to catch up.
        is_alike = slot_type == holder.node_type
    else:
        is_alike = slot_type in (holder.node_type, *facts.alike)
    wanted = facts.versions.get(slot_type, holder.version) if facts else holder.version
    return is_alike and wanted == holder.version and holder.drain_s is None


def clash(one: Stage | None, other: Stage | None) -> bool:
    """Whether two services could not have their ports on one slot."""
    return bool(one and other and set(one.ports(0)) & set(other.ports(0)))


def works_unasked(instance: Instance, is_alone: bool) -> bool:
    """Whether it shows work that no open request waits for, as with a queue of jobs."""
    service = instance.service
    policy = instance.wish.stage.policy if instance.wish else None
    if not (service and policy) or service.failure:
        return False
    uses_gpu = is_alone and (service.utilisation_now or 0) >= policy.down_utilisation
    return uses_gpu or bool(service.queue)


def next_move(
    instance: Instance, beside: Sequence[Instance], pool: PoolState, world: Surroundings, now: float
) -> Move | None:
    """`beside` are the others on its slot."""
    holder = pool.holders.get(instance.slot)
    step = instance.step
    service = instance.service
    if step is Step.PLANNED:
        return Move(Step.STARTING) if _may_start(instance, beside, holder, world) else None
    assert holder and instance.wish
    if step is Step.STOPPING:
        return Move(Step.GONE) if holder.serial >= instance.serial and not service else None
    if step is Step.LEAVING:
        is_done = now >= instance.leave_by or _has_finished(instance, not beside, pool, now)
        return Move(Step.STOPPING) if is_done else None
    if step is Step.CRASHED:
        return Move(Step.STARTING) if now >= instance.since + _RESTART_S else None
    if not service:
        return None
    if failure := service.failure or _hang(instance, world, now):
        is_first = instance.crashed_at is None or now - instance.crashed_at > _STEADY_S
        return Move(Step.CRASHED if step in RUNNING and is_first else Step.LEAVING, failure)
    target = Step.SILENT if service.silence and step in RUNNING else Step.READY
    return Move(target) if service.address and target is not step else None


def _may_start(
    instance: Instance, beside: Sequence[Instance], holder: HolderReport | None, world: Surroundings
) -> bool:
    stage = world.stages.get(instance.stage)
    slot = world.slots.get(instance.slot)
    if not (stage and holder and can_host(holder, slot, instance.slot_type)):
        return False
    present = [other for other in beside if other.step is not Step.PLANNED]
    for other in present:
        if other.stage == instance.stage or clash(stage, other.wish.stage if other.wish else None):
            return False
    return giving_way.fits_one_slot([instance.share, *(other.share for other in present)])


def _hang(instance: Instance, world: Surroundings, now: float) -> str:
    """A service that has one thread cannot answer while it works, so busy is not hung."""
    if not (instance.step is Step.SILENT and instance.service and instance.wish):
        return ""
    limit_s = start_timeout_s(instance.wish.stage, world)
    if now - instance.since > max(limit_s, LONGEST_REQUEST_S):
        return f"it has hung: {instance.service.silence} for an hour"
    is_hung = now - max(instance.since, instance.used_at) > limit_s
    return f"it has hung: {instance.service.silence} for {limit_s:g} s" if is_hung else ""


def _has_finished(instance: Instance, is_alone: bool, pool: PoolState, now: float) -> bool:
    assert instance.wish
    listed_at = pool.record(instance.stage).listed_at
    if listed_at is not None and now < min(listed_at, instance.since) + 2 * PICKERS_CACHE_S:
        return False  # Callers' pickers have to forget it before it stops listening.
    if not instance.wish.stage.is_served:
        return True
    has_heard = pool.door is not None and pool.door.serial >= instance.serial
    is_busy = instance.id in pool.lane(instance.stage).busy or works_unasked(instance, is_alone)
    return has_heard and not is_busy


class Need(enum.Enum):
    """What a slot needs for the instances that are on it."""

    NOTHING = enum.auto()
    HOLDER = enum.auto()
    RELEASE = enum.auto()  # Of its holder, and with that its node.
    END_OF_NODE = enum.auto()  # Which is idle, and of another type.
    ANOTHER_SLOT = enum.auto()  # It will not do after all.


def is_returning(slot: SlotFacts, pool: PoolState, now: float) -> bool:
    back = pool.given_back.get(slot.name)
    return slot.is_ending or bool(
        back and back.node_id == slot.node_id and now < back.at + _RETURN_S
    )


def takes_holder(slot: SlotFacts, slot_type: str) -> bool:
    has_node = slot.node_type == slot_type and slot.fits_a_holder
    return has_node or slot.refusals.get(slot_type, "") is None


def need(
    name: str, occupants: Sequence[Instance], pool: PoolState, world: Surroundings, now: float
) -> Need:
    holder = pool.holders.get(name)
    slot = world.slots.get(name)
    if holder:
        waiting = [instance for instance in occupants if instance.step is Step.PLANNED]
        is_of_use = any(can_host(holder, slot, instance.slot_type) for instance in waiting)
        is_empty = len(waiting) == len(occupants) and not holder.services
        if waiting and holder.drain_s is not None:
            return Need.ANOTHER_SLOT
        return Need.RELEASE if is_empty and not is_of_use else Need.NOTHING
    first = occupants[0]
    if not slot or first.nodes_tried >= _OLD_NODES or now > first.since + _PLACEMENT_S:
        return Need.ANOTHER_SLOT
    if is_returning(slot, pool, now):
        return Need.NOTHING
    if takes_holder(slot, first.slot_type):
        return Need.HOLDER
    if slot.is_idle:
        return Need.END_OF_NODE
    # A holder is asked for by type. Ours may have taken a node, on this slot or on another.
    unheld = (other.node_type for other in world.slots.values() if other.name not in pool.holders)
    patience_s = world.timing.start_timeout_s if first.slot_type in unheld else _VIEW_LAGS_S
    is_late = first.blocked_since is not None and now > first.blocked_since + patience_s
    return Need.ANOTHER_SLOT if is_late else Need.HOLDER


def why_not(slot: SlotFacts | None, first: Instance) -> str:
    """Why a planned instance has to leave this slot."""
    if first.nodes_tried >= _OLD_NODES:
        return (
            "its node has the old files or environment, or another type, and other work keeps it"
            " running; wait for that, or drain the slot"
        )
    refusal = slot.refusals.get(first.slot_type) if slot else "it has left the cluster file"
    return refusal or "no node has started"


def staying(instances: Sequence[Instance]) -> list[Instance]:
    return [instance for instance in instances if instance.step not in GOING]

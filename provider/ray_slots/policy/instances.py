"""The next step of one instance, and of one slot's holder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ray_slots.model.instances import GOING, RUNNING, HolderReport, Instance, Step
from ray_slots.model.placing import Setback, SlotFacts
from ray_slots.model.pool import PoolState, Surroundings
from ray_slots.model.spec import Stage
from ray_slots.policy import giving_way

LONGEST_REQUEST_S = 3600.0
STEADY_S = 60.0  # A crash after this long is not one of a row.
PICKERS_CACHE_S = 0.25
_LONGEST_START_S = 1200.0
_RESTART_S = 1.0
_LONGEST_PAUSE_S = 60.0
_PLACEMENT_S = 3600.0 + 600.0  # A first launch may boot a VM and run setup commands.


class Move(NamedTuple):
    step: Step
    failure: str = ""


def next_setback(last: Setback | None, cause: str, now: float) -> Setback:
    """The pause doubles with each failure in a row."""
    count = last.count + 1 if last and now < last.until + 2 * STEADY_S else 1
    pause_s = min(_LONGEST_PAUSE_S, 2.0 ** min(count - 1, 6))
    return Setback(cause, until=now + pause_s, count=count)


def start_timeout_s(stage: Stage) -> float:
    return stage.start_timeout_s or _LONGEST_START_S


def silence_timeout_s(stage: Stage, world: Surroundings) -> float:
    """For what shows no sign of being on its way: a hung service, or a stage that has no slot."""
    return stage.start_timeout_s or world.timing.start_timeout_s


def can_host(holder: HolderReport, facts: SlotFacts | None, slot_type: str) -> bool:
    """Whether its node is as good as a new one of that type."""
    kinds = facts.kinds if facts else {}
    own, wanted = kinds.get(holder.node_type), kinds.get(slot_type)
    is_alike = slot_type == holder.node_type or (own is not None and slot_type in own.alike)
    is_current = wanted is None or wanted.version == holder.version
    return is_alike and is_current and holder.drain_s is None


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
        is_first = instance.crashed_at is None or now - instance.crashed_at > STEADY_S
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
    limit_s = silence_timeout_s(instance.wish.stage, world)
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


def has_no_use(holder: HolderReport, present: Sequence[Instance], slot: SlotFacts | None) -> bool:
    """Whether a holder is to go, and with that its node."""
    waiting = [instance for instance in present if instance.step is Step.PLANNED]
    is_empty = len(waiting) == len(present) and not (holder.services or holder.sleepers)
    return is_empty and not any(can_host(holder, slot, instance.slot_type) for instance in waiting)


def why_elsewhere(planned: Instance, holder: HolderReport | None, lost: str, now: float) -> str:
    """Why it needs another slot, if it does. `lost` is what the scheduler says of this one."""
    if holder and holder.drain_s is not None:
        return "it is draining"
    if not holder and now > planned.since + _PLACEMENT_S:
        return "no node has started"
    return lost


def staying(instances: Sequence[Instance]) -> list[Instance]:
    return [instance for instance in instances if instance.step not in GOING]

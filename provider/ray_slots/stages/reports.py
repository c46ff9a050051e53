"""The pool, as the front door and as people are told of it."""

from __future__ import annotations

import math

from ray_slots.model.door import Backend, DoorStage, DoorTable
from ray_slots.model.instances import COMING, RUNNING, Instance, Step
from ray_slots.model.spec import Http, Stage
from ray_slots.policy import instances
from ray_slots.protocol.stages import ListedInstance, ListedStage, StagesView
from ray_slots.stages.pool import Pool


def why_waiting(pool: Pool, name: str) -> str:
    members = pool.members(name)
    if reason := next((why for want, why in pool.plan.unmet if want.stage == name), ""):
        return reason
    for each in (each for each in members if each.step is Step.PLANNED):
        beside = (o for o in pool.state.instances.values() if o.slot == each.slot)
        going = ", ".join(sorted({o.stage for o in beside if o.step is Step.LEAVING}))
        return f"{each.slot}: {going} is finishing its work" if going else "its node is starting"
    if any(each.step in COMING for each in members):
        return "one is still starting"
    return "its instances are not answering" if any(e.step is Step.SILENT for e in members) else ""


def door_table(pool: Pool, http: Http, token: str, now: float) -> DoorTable:
    stages = pool.world.stages.items()
    served = (_door_stage(pool, name, stage, now) for name, stage in stages if stage.is_served)
    return DoorTable(pool.state.serial, http, token, tuple(served))


def _door_stage(pool: Pool, name: str, stage: Stage, now: float) -> DoorStage:
    assert stage.policy
    backends = tuple(
        Backend(e.id, e.slot, e.service.address, e.service.secret, e.step is Step.READY)
        for e in pool.state.instances.values()
        if e.stage == name and e.step in (*RUNNING, Step.LEAVING)
        if e.service and e.service.address and not e.service.failure
    )
    setback = pool.state.record(name).setback
    has_failed = setback and now < setback.until and not pool.members(name)
    return DoorStage(
        *(name, stage.route, stage.models, stage.job_id, backends, stage.policy.max_requests),
        queue_above=math.ceil(stage.policy.target_requests) if name in pool.plan.queueing else 0,
        hold_s=instances.start_timeout_s(stage, pool.world),
        why_waiting=why_waiting(pool, name),
        refusal=setback.cause if setback and has_failed else "",
    )


def listed(pool: Pool, instance: Instance, now: float) -> ListedInstance:
    service, wish, holder = instance.service, instance.wish, pool.state.holders.get(instance.slot)
    in_flight = pool.state.lane(instance.stage).busy.get(instance.id, 0)
    return ListedInstance(
        *(instance.id, instance.stage, service.address if service else "", instance.slot),
        version=wish.version if wish else "",
        is_ready=instance.step is Step.READY,
        requests=in_flight if wish and wish.stage.is_served else None,
        by_hand=instance.by_hand,
        why_fresh=service.why_fresh if service and service.address else "it has yet to start",
        step=instance.step.value,
        age_s=0 if instance.ready_at is None else int(now - instance.ready_at),
        rank=holder.rank if holder else 0,
    )


def oldest_first(pool: Pool, stage: str | None) -> list[Instance]:
    found = (each for each in pool.state.instances.values() if stage in (None, each.stage))
    return sorted(found, key=lambda each: math.inf if each.ready_at is None else each.ready_at)


def is_rolling_out(pool: Pool, name: str) -> bool:
    return any(each.is_rollout and each.ready_at is None for each in pool.members(name))


def headline(cause: str) -> str:
    """A failed start's cause, without the service's own output."""
    return cause.partition("\n")[0].removesuffix(". Its log ends:")


def notices(pool: Pool, http: Http) -> list[str]:
    door, outdated = pool.state.door, pool.outdated()
    found = [f"The stages cannot be reached: {door.trouble}"] if door and door.trouble else []
    for name, stage in pool.world.stages.items():
        record, members = pool.state.record(name), pool.members(name)
        old = sum(each.id in outdated for each in members)
        if record.rollout_failure:
            found.append(f"The rollout of {name} has stopped: {headline(record.rollout_failure)}")
        elif old or is_rolling_out(pool, name):
            found.append(f"The stage {name} is being rolled out; {old} old instances remain")
        elif record.setback and not members:
            found.append(f"The stage {name} has no instance: {record.setback.cause}")
        found += [
            f"The {name} on {each.slot} listens on {each.service.exposed_at}, where anyone on the"
            " network can call it without the token; have it listen on 127.0.0.1"
            for each in members
            if each.service and each.service.exposed_at and stage.is_served and http.token_file
        ]
    return found


def view(pool: Pool, http: Http, now: float) -> StagesView:
    def stage(name: str) -> ListedStage:
        record = pool.state.record(name)
        planned = [each.since for each in pool.members(name) if each.step is Step.PLANNED]
        since = min(planned, default=record.waiting_since)
        waiting = (None, "") if since is None else (int(now - since), why_waiting(pool, name))
        return ListedStage(name, record.crashes, record.last_error, *waiting)

    def lacks_a_slot(name: str) -> bool:
        record = pool.state.record(name)
        setbacks = filter(None, [record.setback, *record.slot_setbacks.values()])
        wants = (want for want, _ in pool.plan.unmet if not want.is_rollout)
        return name in (each.stage for each in wants) and all(now > e.until for e in setbacks)

    return StagesView(
        tuple(listed(pool, each, now) for each in oldest_first(pool, None)),
        tuple(notices(pool, http)),
        tuple(map(stage, pool.world.stages)),
        pool.orders,
        tuple(pool.plan.idle_slots),
        tuple(name for name in pool.world.stages if lacks_a_slot(name)),
    )

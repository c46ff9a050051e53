"""The pool, as the front door and as people are told of it."""

from __future__ import annotations

from ray_slots.model.door import Backend, DoorStage, DoorTable
from ray_slots.model.instances import COMING, RUNNING, Instance, Step
from ray_slots.model.spec import Http, Stage
from ray_slots.policy import durations, flow, instances
from ray_slots.protocol.stages import ListedInstance, ListedStage, ListedStep, StagesView
from ray_slots.stages.door.routing import plain_path
from ray_slots.stages.pool import Pool


def why_waiting(pool: Pool, name: str) -> str:
    if any(want.stage == name for want in pool.plan.paused):
        return "it waits after a failure"
    for want in pool.plan.wants:
        if want.stage == name and want.count:
            shortage = pool.orders.shortages.get(want.id)
            return shortage.why if shortage else "the scheduler has yet to answer"
    members = pool.members(name)
    if planned := next((member for member in members if member.step is Step.PLANNED), None):
        leaving = {other.stage for other in pool.on(planned.slot) if other.step is Step.LEAVING}
        if leaving:
            return f"{planned.slot}: {', '.join(sorted(leaving))} is finishing its work"
        return "its node is starting"
    if any(member.step in COMING for member in members):
        return "one is still starting"
    if any(member.step is Step.SILENT for member in members):
        return "its instances are not answering"
    return ""


def door_table(pool: Pool, http: Http, token: str, now: float) -> DoorTable:
    stages = pool.world.stages.items()
    served = [_door_stage(pool, name, stage, now) for name, stage in stages if stage.is_served]
    return DoorTable(
        serial=pool.state.serial,
        http=http,
        token=token,
        stages=tuple(served),
        pipelines=pool.world.pipelines,
        couriers=tuple(holder.courier for holder in pool.state.holders.values() if holder.courier),
    )


def _door_stage(pool: Pool, name: str, stage: Stage, now: float) -> DoorStage:
    assert stage.policy
    own = [instance for instance in pool.state.instances.values() if instance.stage == name]
    measures = pool.state.record(name).measures
    return DoorStage(
        name=name,
        route=stage.route,
        models=stage.models,
        served_model=stage.served_model,
        job_id=stage.job_id,
        private_paths=tuple(map(plain_path, filter(None, [stage.sleep_path, stage.wake_path]))),
        backends=tuple(filter(None, map(_backend, own))),
        max_requests=stage.policy.max_requests,
        queue_above=pool.plan.queue_above.get(name, 0),
        concurrency=measures.concurrency,
        service_s=_rounded(measures.service_s),
        quiet_s=durations.quiet_s(measures),
        refusal=_refusal(pool, name, stage, now),
    )


def _refusal(pool: Pool, name: str, stage: Stage, now: float) -> str:
    """Why it cannot be served, if it cannot. That its turn has not come is no reason."""
    record = pool.state.record(name)
    if record.setback and now < record.setback.until and not pool.members(name):
        return record.last_error or record.setback.cause
    since = record.hopeless_since
    if since is not None and now > since + instances.silence_timeout_s(stage, pool.world):
        return f"no slot will come free for it: {why_waiting(pool, name)}"
    return ""


def _backend(instance: Instance) -> Backend | None:
    service = instance.service
    if instance.step not in (*RUNNING, Step.LEAVING):
        return None
    if not (service and service.address) or service.failure:
        return None
    return Backend(
        id=instance.id,
        slot=instance.slot,
        address=service.address,
        secret=service.secret,
        is_open=instance.step is Step.READY,
    )


def listed(pool: Pool, instance: Instance, now: float) -> ListedInstance:
    service = instance.service
    wish = instance.wish
    holder = pool.state.holders.get(instance.slot)
    in_flight = pool.state.lane(instance.stage).busy.get(instance.id, 0)
    return ListedInstance(
        id=instance.id,
        type=instance.stage,
        address=service.address if service else "",
        slot=instance.slot,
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
    """Of one stage, or of all. Those that have never been ready come last."""
    found = [
        instance for instance in pool.state.instances.values() if stage in (None, instance.stage)
    ]
    return sorted(found, key=lambda instance: (instance.ready_at is None, instance.ready_at or 0))


def is_rolling_out(pool: Pool, name: str) -> bool:
    return any(member.is_rollout and member.ready_at is None for member in pool.members(name))


def headline(cause: str) -> str:
    """A failed start's cause, without the service's own output."""
    return cause.partition("\n")[0].removesuffix(". Its log ends:")


def notices(pool: Pool, http: Http) -> list[str]:
    found = []
    if pool.state.door and pool.state.door.trouble:
        found.append(f"The stages cannot be reached: {pool.state.door.trouble}")
    outdated = pool.outdated()
    for name, stage in pool.world.stages.items():
        record = pool.state.record(name)
        members = pool.members(name)
        old = sum(member.id in outdated for member in members)
        if record.rollout_failure:
            found.append(f"The rollout of {name} has stopped: {headline(record.rollout_failure)}")
        elif old or is_rolling_out(pool, name):
            found.append(f"The stage {name} is being rolled out; {old} old instances remain")
        elif record.setback and not members:
            found.append(f"The stage {name} has no instance: {record.setback.cause}")
        if stage.is_served:
            without = "the token" if http.token_file else "passing the front door"
            found += [
                f"The {name} on {member.slot} listens on {member.service.exposed_at}, where anyone"
                f" on the network can call it without {without}; have it listen on 127.0.0.1"
                for member in members
                if member.service and member.service.exposed_at
            ]
    return found


def view(pool: Pool, http: Http, now: float) -> StagesView:
    return StagesView(
        instances=tuple(listed(pool, instance, now) for instance in oldest_first(pool, None)),
        notices=tuple(notices(pool, http)),
        stages=tuple(_listed_stage(pool, name, now) for name in pool.world.stages),
        pipelines={name: _listed_steps(pool, name, now) for name in pool.world.pipelines},
    )


def _listed_steps(pool: Pool, pipeline: str, now: float) -> tuple[ListedStep, ...]:
    names = pool.world.pipelines[pipeline].steps
    stages = [_door_stage(pool, name, pool.world.stages[name], now) for name in names]
    return tuple(
        ListedStep(
            stage=stage.name,
            service_s=stage.service_s,
            queue=pool.state.lane(stage.name).held + pool.state.lane(stage.name).held_back,
            instances=sum(backend.is_open for backend in stage.backends),
            is_bottleneck=stage.name == flow.bottleneck(stages),
        )
        for stage in stages
    )


def _listed_stage(pool: Pool, name: str, now: float) -> ListedStage:
    record = pool.state.record(name)
    planned_at = [member.since for member in pool.members(name) if member.step is Step.PLANNED]
    since = min(planned_at, default=record.waiting_since)
    measures, holders = record.measures, pool.state.holders.items()
    asleep = [slot for slot, holder in holders for found in holder.sleepers if found.stage == name]
    return ListedStage(
        name=name,
        crashes=record.crashes,
        last_error=record.last_error,
        waiting_s=None if since is None else int(now - since),
        why_waiting="" if since is None else why_waiting(pool, name),
        start_s=_rounded(measures.start_s),
        wake_s=_rounded(measures.wake_s),
        service_s=_rounded(measures.service_s),
        concurrency=measures.concurrency if measures.service_s else None,
        asleep_on=tuple(sorted(asleep)),
    )


def _rounded(seconds: float | None) -> float | None:
    """So that the view is not written anew for each request."""
    if seconds is None:
        return None
    return round(seconds) if seconds >= 10 else float(f"{seconds:.2g}")

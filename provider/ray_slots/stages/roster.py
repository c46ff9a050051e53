"""The stages' instances and holders, and each step that one of them takes."""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import replace

from ray_slots.model.instances import (
    GOING,
    TRANSITIONS,
    HolderReport,
    Instance,
    Sleeper,
    Step,
    Wish,
    Wishes,
)
from ray_slots.model.measures import Measures
from ray_slots.model.placing import Setback, Want
from ray_slots.model.pool import InstanceRequest, PoolState, StageRecord, Surroundings
from ray_slots.model.spec import Stage
from ray_slots.policy import instances, replacement
from ray_slots.policy.instances import Move
from ray_slots.protocol.codec import digest

_SLOT_PAUSE_S = 10.0  # Before a stage tries a slot again that would not do.
_RELEASES_REMEMBERED = 1000
_LAST_LINES, _LAST_CHARACTERS = 5, 1000  # Of a failed service's output, for clients and `status`.


def version(stage: Stage, nodes_version: str) -> str:
    """Whatever would change a running service changes this."""
    ports = stage.base_port, stage.ready_base_port, stage.ready_path
    place = stage.slot_type, stage.gpu_share, stage.gpu_bytes, stage.workdir, stage.route
    commands = stage.command, stage.sidecar, stage.env, stage.activate, stage.is_step
    return digest(commands, place, ports, nodes_version)[:8]


class Roster:
    def __init__(
        self, state: PoolState, new_id: Callable[[], str], log: Callable[[str], None]
    ) -> None:
        self.state = state
        self.world = Surroundings()
        self.basis = new_id()  # See `StageNeeds`.
        # For the caller to take:
        self.releases: list[HolderReport] = []
        self.failed_requests: dict[str, str] = {}  # By id: why.
        self.renamed: dict[str, str] = {}  # Requests that are tried again, under a new id.
        self._new_id = new_id
        self._log = log
        self._restarted: set[str] = set()  # Sleepers that are to end.
        self._released: collections.deque[str] = collections.deque(maxlen=_RELEASES_REMEMBERED)

    def record(self, stage: str) -> StageRecord:
        return self.state.records.setdefault(stage, StageRecord())

    def on(self, slot: str) -> list[Instance]:
        return [instance for instance in self.state.instances.values() if instance.slot == slot]

    def members(self, stage: str | None) -> list[Instance]:
        return self.state.members(stage)

    def outdated(self) -> set[str]:
        return {member.id for member in self.members(None) if self._is_outdated(member)}

    def _is_outdated(self, instance: Instance) -> bool:
        stage = self.world.stages.get(instance.stage)
        slot = self.world.slots.get(instance.slot)
        kind = slot.kinds.get(stage.slot_type) if stage and slot else None
        if not (stage and slot and instance.wish):
            return False
        wanted = version(stage, kind.version if kind else "")
        return instance.must_restart or wanted != instance.wish.version

    def wishes(self, slot: str) -> Wishes:
        present, holder = self.on(slot), self.state.holders[slot]
        wanted = [instance for instance in present if instance.step is not Step.STOPPING]
        services = tuple(instance.wish for instance in wanted if instance.wish)
        facts = self.world.slots.get(slot)
        staying = instances.staying(present)
        if not any(instances.can_host(holder, facts, other.slot_type) for other in staying):
            return Wishes(services)  # Its node is about to go.
        tired = [other.id for other in present if other.may_sleep and other.step is Step.STOPPING]
        sleeping = [sleeper.id for sleeper in holder.sleepers if self._is_current(sleeper, holder)]
        return Wishes(services, asleep=tuple(sorted({*tired, *sleeping})))

    def _is_current(self, sleeper: Sleeper, holder: HolderReport) -> bool:
        stage = self.world.stages.get(sleeper.stage)
        if not (stage and stage.wake_path) or sleeper.id in self._restarted:
            return False
        return sleeper.version == version(stage, holder.version)

    def awaited_serial(self, slot: str) -> int:
        """Its holder has to answer this one, even if the wishes are as they were."""
        stopping = [instance for instance in self.on(slot) if instance.step is Step.STOPPING]
        return max((instance.serial for instance in stopping), default=0)

    def hear_holder(self, report: HolderReport, now: float) -> None:
        if report.id in self._released:
            return
        known = self.state.holders.get(report.slot)
        is_new = known is None or known.id != report.id
        if known and is_new:
            self.lose_holder(known.id, "another has taken its slot", now)
        self.state.holders[report.slot] = report
        if is_new:
            self._welcome(report, now)
        services = {service.wish.id: service for service in report.services}
        for instance in self.on(report.slot):
            service = services.get(instance.id)
            wish = instance.wish
            is_current = service and wish and service.wish.attempt == wish.attempt
            instance.service = service if is_current or instance.step in GOING else None

    def _welcome(self, holder: HolderReport, now: float) -> None:
        self.state.serial = max(self.state.serial, holder.serial) + 1
        for service in holder.services:  # It has some only if our own record was lost.
            wish = service.wish
            self.state.instances[wish.id] = Instance(
                id=wish.id,
                stage=wish.name,
                slot=holder.slot,
                slot_type=wish.stage.slot_type,
                share=wish.share,
                by_hand=wish.by_hand,
                since=now,
                step=Step.STARTING,
                wish=wish,
            )
            self.basis = self._new_id()

    def lose_holder(self, holder_id: str, cause: str, now: float) -> None:
        for holder in list(self.state.holders.values()):
            if holder.id != holder_id:
                continue
            self._release(holder)
            for instance in self.on(holder.slot):
                if instance.step is Step.PLANNED:
                    continue
                if instance.step not in GOING:
                    self._log(f"lost the {instance.stage} on {holder.slot}: {cause}")
                    self._abandon(instance, f"the {instance.stage}'s node failed: {cause}", now)
                self._move(instance, Step.GONE, now)

    def _release(self, holder: HolderReport) -> None:
        del self.state.holders[holder.slot]
        self._released.append(holder.id)
        self.releases.append(holder)

    def create(self, stage: str, now: float) -> str:
        """The id that the instance will have."""
        self.forgive(stage)
        request = InstanceRequest(self._new_id(), stage, since=now)
        self.state.requests += (request,)
        self.state.serial += 1
        return request.id

    def give_up_requests(self, stage: str) -> None:
        """For instances that were lost, and have found no slot since."""
        self.state.requests = tuple(
            request
            for request in self.state.requests
            if request.stage != stage or request.is_awaited
        )
        self.state.serial += 1

    def restart(self, stage: str) -> set[str]:
        """The ids of the instances that will be replaced."""
        self.forgive(stage)
        self.state.serial += 1
        sleepers = (found for holder in self.state.holders.values() for found in holder.sleepers)
        self._restarted |= {sleeper.id for sleeper in sleepers if sleeper.stage == stage}
        for member in self.members(stage):
            member.must_restart = member.wish is not None
        return {member.id for member in self.members(stage) if member.must_restart}

    def forgive(self, stage: str) -> None:
        record = self.record(stage)
        record.setback = None
        record.slot_setbacks = {}
        record.rollout_failure = ""

    def retire(self, instance: Instance, patience_s: float, now: float) -> None:
        """Its requests in flight get that long."""
        self.record(instance.stage).changed_at = now
        instance.leave_by = now + patience_s
        self._move(instance, Step.GONE if instance.step is Step.PLANNED else Step.LEAVING, now)

    def _advance(self, now: float) -> None:
        for present in self.state.by_slot().values():
            for instance in present:
                if instance.service and instance.service.has_callers:
                    instance.used_at = now
                beside = [
                    other
                    for other in present
                    if other is not instance and other.step is not Step.GONE
                ]
                if move := instances.next_move(instance, beside, self.state, self.world, now):
                    self._take(instance, move, now)
                if instance.step is Step.READY and now > instance.since + instances.STEADY_S:
                    self._forget_error(self.record(instance.stage), now)

    def _forget_error(self, record: StageRecord, now: float) -> None:
        if not record.rollout_failure and now > record.failed_at + instances.STEADY_S:
            record.last_error = ""

    def _take(self, instance: Instance, move: Move, now: float) -> None:
        if move.failure:
            self._fail(instance, move, now)
        elif move.step is Step.STARTING:
            self._wish_for(instance)
        elif move.step is Step.READY and instance.ready_at is None:
            self._note_first_ready(instance, now)
        elif move.step is Step.GONE:
            self._log(f"reclaimed the {instance.stage} on {instance.slot}")
        self._move(instance, move.step, now)

    def _wish_for(self, instance: Instance) -> None:
        instance.service = None
        if instance.wish:
            instance.wish = replace(instance.wish, attempt=instance.wish.attempt + 1)
        elif stage := self.world.stages.get(instance.stage):
            instance.wish = Wish(
                id=instance.id,
                name=instance.stage,
                stage=stage,
                share=instance.share,
                by_hand=instance.by_hand,
                version=version(stage, self.state.holders[instance.slot].version),
            )

    def _note_first_ready(self, instance: Instance, now: float) -> None:
        assert instance.service
        instance.ready_at = instance.used_at = now
        record = self.record(instance.stage)
        self._note_start(instance, record, now - instance.since)
        if record.has_failed_to_start:
            record.last_error = ""
        record.changed_at = now
        record.rollout_failure = ""
        if instance.slot not in record.slot_setbacks:
            record.setback = None
        self._log(f"created a {instance.stage} at {instance.service.address}, on {instance.slot}")

    def _note_start(self, instance: Instance, record: StageRecord, seconds: float) -> None:
        assert instance.service and instance.wish
        stage = instance.wish.stage
        if record.measures.of != (service := digest(stage.command, stage.env)):
            record.measures = Measures(of=service)
        if instance.service.was_asleep:
            record.measures = replace(record.measures, wake_s=seconds)
        elif instance.serial:  # Otherwise it was found running.
            record.measures = replace(record.measures, start_s=seconds, wake_s=None)

    def _fail(self, instance: Instance, move: Move, now: float) -> None:
        record = self.record(instance.stage)
        service = instance.service
        if service and service.is_port_taken:
            record.slot_setbacks[instance.slot] = Setback(move.failure, until=now + _SLOT_PAUSE_S)
            return self._request_again(instance, now, is_awaited=instance.ready_at is None)
        cause = f"on {instance.slot}, {move.failure}"
        output = service.output if service else ""
        with_output = f"{cause}. Its log ends:\n{output}"
        record.crashes += 1
        last_lines = "\n".join(output.splitlines()[-_LAST_LINES:])[-_LAST_CHARACTERS:]
        record.last_error = f"{cause}. Its log ends:\n{last_lines}" if last_lines else cause
        record.failed_at, record.has_failed_to_start = now, instance.ready_at is None
        self._log(f"a {instance.stage} has failed: {with_output if output else cause}")
        if move.step is Step.CRASHED:
            instance.crashed_at = now
            return
        instance.leave_by = now + self.world.timing.grace_s
        record.setback = instances.next_setback(record.setback, cause, now)
        last_here = record.slot_setbacks.get(instance.slot)
        record.slot_setbacks[instance.slot] = instances.next_setback(last_here, cause, now)
        self._abandon(instance, with_output, now)

    def _abandon(self, instance: Instance, cause: str, now: float) -> None:
        """It ends without having been asked to."""
        is_new = instance.ready_at is None
        if is_new and instance.is_rollout:
            self.record(instance.stage).rollout_failure = cause
            self._log(f"the rollout of {instance.stage} has stopped")
        if is_new and instance.is_awaited:
            self.failed_requests[instance.id] = cause
        else:
            self._request_again(instance, now, is_awaited=False)

    def _request_again(self, instance: Instance, now: float, is_awaited: bool) -> None:
        others = [member for member in self.members(instance.stage) if member is not instance]
        if any(instance.id == other.replaces or instance.replaces == other.id for other in others):
            return
        stage = self.world.stages.get(instance.stage)
        scalers_instances = sum(not other.by_hand for other in others)
        if not replacement.is_made_again(stage, instance.by_hand, scalers_instances):
            return
        request = InstanceRequest(
            id=self._new_id(),
            stage=instance.stage,
            since=now,
            by_hand=instance.by_hand,
            is_awaited=is_awaited and instance.is_awaited,
        )
        if request.is_awaited:
            self.renamed[instance.id] = request.id
        self.state.requests += (request,)

    def _move(self, instance: Instance, step: Step, now: float) -> None:
        assert (instance.step, step) in TRANSITIONS, (instance, step)
        self.state.serial += 1
        instance.step = step
        instance.since = now
        instance.serial = self.state.serial
        if step is Step.GONE:
            del self.state.instances[instance.id]

    def _drop_request(self, request_id: str) -> None:
        state = self.state
        state.requests = tuple(request for request in state.requests if request.id != request_id)
        state.serial += 1

    def _add(self, want: Want, slot: str, share: float, now: float) -> None:
        self._log(want.why)
        requests = (request for request in self.state.requests if request.id == want.request)
        instance = Instance(
            id=want.request or self._new_id(),
            stage=want.stage,
            slot=slot,
            slot_type=self.world.stages[want.stage].slot_type,
            share=share,
            by_hand=want.by_hand,
            since=now,
            replaces=want.replaces,
            is_rollout=want.is_rollout,
            is_awaited=any(request.is_awaited for request in requests),
        )
        self.state.instances[instance.id] = instance
        self.basis = self._new_id()
        self._drop_request(want.request)

    def _remove(self, instance_id: str, why: str, now: float) -> None:
        instance = self.state.instances.get(instance_id)
        if instance and instance.step not in GOING:
            self._log(f"remove {instance.stage} on {instance.slot}: {why}")
            self.retire(instance, instances.LONGEST_REQUEST_S, now)

    def _try_elsewhere(self, instance: Instance, cause: str, now: float) -> None:
        self._log(f"{instance.slot} will not do for {instance.stage}: {cause}")
        setback = Setback(cause, until=now + _SLOT_PAUSE_S)
        self.record(instance.stage).slot_setbacks[instance.slot] = setback
        instance.is_rollout = False  # That says nothing about the new version.
        self._request_again(instance, now, is_awaited=True)
        self._move(instance, Step.GONE, now)
        self.basis = self._new_id()

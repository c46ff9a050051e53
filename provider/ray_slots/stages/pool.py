"""The stages' instances. Events and decisions are applied here, and nowhere else.

It has no clock, thread or link: its caller passes the time in, and carries out what it says.
"""

from __future__ import annotations

import collections
from collections.abc import Callable
from dataclasses import replace

from ray_slots.model.door import DoorReport
from ray_slots.model.instances import (
    GOING,
    TRANSITIONS,
    HolderReport,
    Instance,
    Step,
    Wish,
)
from ray_slots.model.pool import (
    GivenBack,
    InstanceRequest,
    PoolState,
    Setback,
    StageRecord,
    Surroundings,
)
from ray_slots.model.spec import Stage
from ray_slots.policy import demand, instances, replacement, stage_plan
from ray_slots.policy.instances import Move, Need
from ray_slots.protocol.codec import digest

_PORT_PAUSE_S = 10.0
_MOST_ROUNDS = 8  # In one step. What is left waits for the next.


def version(stage: Stage, nodes_version: str) -> str:
    """Whatever would change a running service changes this."""
    ports = stage.base_port, stage.ready_base_port, stage.ready_path
    place = stage.slot_type, stage.gpu_share, stage.gpu_bytes, stage.workdir, stage.route
    return digest(stage.command, stage.sidecar, place, ports, nodes_version)[:8]


class Pool:
    def __init__(
        self, state: PoolState, new_id: Callable[[], str], log: Callable[[str], None]
    ) -> None:
        self.state = state
        self.world = Surroundings()
        self.plan = stage_plan.StagePlan()  # The last, for its reasons.
        self.orders: dict[str, str] = {}  # By slot: the type of the holder that it needs.
        # For the caller to take:
        self.releases: list[HolderReport] = []
        self.idle_nodes: list[str] = []  # The ids of those that are to end.
        self.failed_requests: dict[str, str] = {}  # By id: why.
        self.renamed: dict[str, str] = {}  # Requests that are tried again, under a new id.
        self._new_id, self._log = new_id, log
        self._samples: dict[str, list[demand.Sample]] = collections.defaultdict(list)
        self._peaks: collections.Counter[str] = collections.Counter()
        self._released: collections.deque[str] = collections.deque(maxlen=1000)
        state.door = None

    def record(self, stage: str) -> StageRecord:
        return self.state.records.setdefault(stage, StageRecord())

    def members(self, stage: str | None) -> list[Instance]:
        found = (each for each in self.state.instances.values() if stage in (None, each.stage))
        return [each for each in found if each.step not in GOING]

    def outdated(self) -> set[str]:
        def is_outdated(each: Instance) -> bool:
            stage, slot = self.world.stages.get(each.stage), self.world.slots.get(each.slot)
            if not (stage and slot and each.wish and slot.versions):
                return False
            wanted = version(stage, slot.versions.get(stage.slot_type, ""))
            return each.must_restart or wanted != each.wish.version

        return {each.id for each in self.members(None) if is_outdated(each)}

    def wishes(self, slot: str) -> tuple[Wish, ...]:
        present = (each for each in self.state.instances.values() if each.slot == slot)
        return tuple(e.wish for e in present if e.wish and e.step is not Step.STOPPING)

    def awaited_serial(self, slot: str) -> int:
        """Its holder has to answer this one, even if the wishes are as they were."""
        present = (each for each in self.state.instances.values() if each.slot == slot)
        return max((each.serial for each in present if each.step is Step.STOPPING), default=0)

    # Events.

    def see(self, world: Surroundings) -> None:
        if world.stages != self.world.stages:
            for each in self.state.instances.values():  # A new `scale` needs no new instance.
                if each.wish and (stage := world.stages.get(each.stage)):
                    each.wish = replace(each.wish, stage=each.wish.stage.scaled_like(stage))
            self.state.requests = tuple(r for r in self.state.requests if r.stage in world.stages)
        self.world = world

    def hear_door(self, report: DoorReport | None, now: float) -> None:
        self.state.door = report
        for name, lane in report.lanes.items() if report else ():
            self._peaks[name] = max(self._peaks[name], lane.peak)
            for each in self.state.instances.keys() & {*lane.used, *lane.busy}:
                self.state.instances[each].used_at = now

    def hear_holder(self, report: HolderReport, now: float) -> None:
        state, known = self.state, self.state.holders.get(report.slot)
        if report.id in self._released:
            return
        if known and known.id != report.id:
            self.lose_holder(known.id, "another has taken its slot", now)
        state.holders[report.slot] = report
        if not (known and known.id == report.id):
            self._welcome(report, now)
        services = {each.wish.id: each for each in report.services}
        for each in (each for each in state.instances.values() if each.slot == report.slot):
            service = services.get(each.id)
            is_current = service and each.wish and service.wish.attempt == each.wish.attempt
            each.service = service if is_current or each.step in GOING else None

    def _welcome(self, report: HolderReport, now: float) -> None:
        state = self.state
        state.serial = max(state.serial, report.serial) + 1
        for wish in (each.wish for each in report.services):  # Only if our own record was lost.
            place = wish.name, report.slot, wish.stage.slot_type, wish.share, wish.by_hand
            state.instances[wish.id] = Instance(wish.id, *place, now, Step.STARTING, wish=wish)
        if not any(each.slot == report.slot for each in state.instances.values()):
            # Ray has put it on another slot of its type than the one that it was meant for.
            meant = (s for s, t in self.orders.items() if t == report.node_type)
            slot = next((each for each in meant if each not in state.holders), None)
            for each in (each for each in state.instances.values() if each.slot == slot):
                stage, facts = self.world.stages.get(each.stage), self.world.slots.get(report.slot)
                each.slot = report.slot
                each.share = stage_plan.share_of(stage, facts) if stage and facts else each.share

    def lose_holder(self, holder_id: str, cause: str, now: float) -> None:
        for slot in [slot for slot, each in self.state.holders.items() if each.id == holder_id]:
            self._released.append(holder_id)
            self.releases.append(self.state.holders.pop(slot))
            for each in [each for each in self.state.instances.values() if each.slot == slot]:
                if each.step is Step.PLANNED:
                    continue
                if each.step not in GOING:
                    self._log(f"lost the {each.stage} on {slot}: {cause}")
                    self._abandon(each, f"the {each.stage}'s node failed: {cause}", now)
                self._move(each, Step.GONE, now)

    def create(self, stage: str, now: float) -> str:
        """The id that the instance will have."""
        self.forgive(stage)
        self.state.requests += (request := InstanceRequest(self._new_id(), stage, now),)
        self.state.serial += 1
        return request.id

    def give_up_requests(self, stage: str) -> None:
        """For instances that were lost, and have found no slot since."""
        kept = (each for each in self.state.requests if each.stage != stage or each.is_awaited)
        self.state.requests, self.state.serial = tuple(kept), self.state.serial + 1

    def restart(self, stage: str) -> set[str]:
        self.forgive(stage)
        self.state.serial += 1
        for each in self.members(stage):
            each.must_restart = each.wish is not None
        return {each.id for each in self.members(stage) if each.must_restart}

    def forgive(self, stage: str) -> None:
        record = self.record(stage)
        record.setback, record.slot_setbacks, record.rollout_failure = None, {}, ""

    def retire(self, instance: Instance, patience_s: float, now: float) -> None:
        """Its requests in flight get that long."""
        self.record(instance.stage).changed_at, instance.leave_by = now, now + patience_s
        self._move(instance, Step.GONE if instance.step is Step.PLANNED else Step.LEAVING, now)

    # Decisions.

    def step(self, now: float) -> None:
        for name, stage in self.world.stages.items():
            if stage.is_served and stage.policy:
                requests = self.state.lane(name).requests
                latest = demand.Sample(now, requests, max(requests, self._peaks.pop(name, 0)))
                samples = demand.remembered(self._samples[name], latest, stage.policy.cooldown_s)
                self._samples[name] = samples
        for _ in range(_MOST_ROUNDS):
            before = self.state.serial
            self._advance(now)
            has_door = any(stage.is_served for stage in self.world.stages.values())
            if self.world.slots and (self.state.door or not has_door):
                self._follow_plan(now)
            if self.state.serial == before:
                break
        self._tend_slots(now)

    def _by_slot(self) -> dict[str, list[Instance]]:
        found: dict[str, list[Instance]] = {slot: [] for slot in self.state.holders}
        for each in self.state.instances.values():
            found.setdefault(each.slot, []).append(each)
        return found

    def _advance(self, now: float) -> None:
        for present in self._by_slot().values():
            for each in present:
                if each.service and each.service.has_callers:
                    each.used_at = now
                beside = [o for o in present if o is not each and o.step is not Step.GONE]
                if move := instances.next_move(each, beside, self.state, self.world, now):
                    self._take(each, move, now)

    def _take(self, instance: Instance, move: Move, now: float) -> None:
        record, where = self.record(instance.stage), f"{instance.stage} on {instance.slot}"
        if move.failure:
            self._fail(instance, move, now)
        elif move.step is Step.STARTING:
            stage, holder = self.world.stages.get(instance.stage), self.state.holders[instance.slot]
            if instance.wish:
                instance.wish = replace(instance.wish, attempt=instance.wish.attempt + 1)
            elif stage:
                given = instance.share, instance.by_hand, version(stage, holder.version)
                instance.wish = Wish(instance.id, instance.stage, stage, *given)
            instance.service = None
        elif move.step is Step.READY and instance.ready_at is None and instance.service:
            instance.ready_at = instance.used_at = record.changed_at = now
            instance.start_s, record.rollout_failure = now - instance.since, ""
            record.setback = record.setback if instance.slot in record.slot_setbacks else None
            self._log(
                f"created a {instance.stage} at {instance.service.address}, on {instance.slot}"
            )
        elif move.step is Step.GONE:
            self._log(f"reclaimed the {where}")
        self._move(instance, move.step, now)

    def _fail(self, instance: Instance, move: Move, now: float) -> None:
        record, service = self.record(instance.stage), instance.service
        cause, output = f"on {instance.slot}, {move.failure}", service.output if service else ""
        if service and service.is_port_taken:
            record.slot_setbacks[instance.slot] = Setback(move.failure, now + _PORT_PAUSE_S)
            return self._request_again(instance, now, is_awaited=instance.ready_at is None)
        record.crashes, record.last_error = record.crashes + 1, cause
        self._log(f"a {instance.stage} has failed: {cause}{output and '. Its log ends:'}\n{output}")
        if move.step is Step.CRASHED:
            instance.crashed_at = now
            return
        instance.leave_by = now + self.world.timing.grace_s
        self._set_back(instance, cause, now)
        self._abandon(instance, f"{cause}. Its log ends:\n{output}", now)

    def _set_back(self, instance: Instance, cause: str, now: float) -> None:
        def after(last: Setback | None) -> Setback:
            count = last.count + 1 if last and now < last.until + 2 * instances.STEADY_S else 1
            return Setback(cause, now + instances.backoff_s(count), count)

        record = self.record(instance.stage)
        record.setback = after(record.setback)
        record.slot_setbacks[instance.slot] = after(record.slot_setbacks.get(instance.slot))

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
        others = [each for each in self.members(instance.stage) if each is not instance]
        if any(instance.id == e.replaces or instance.replaces == e.id for e in others):
            return
        is_awaited, own = is_awaited and instance.is_awaited, sum(not e.by_hand for e in others)
        if replacement.is_made_again(self.world.stages.get(instance.stage), instance.by_hand, own):
            key = self._new_id()
            if is_awaited:
                self.renamed[instance.id] = key
            self.state.requests += (
                InstanceRequest(key, instance.stage, now, instance.by_hand, is_awaited),
            )

    def _move(self, instance: Instance, step: Step, now: float) -> None:
        assert (instance.step, step) in TRANSITIONS, (instance, step)
        self.state.serial += 1
        instance.step, instance.since, instance.serial = step, now, self.state.serial
        if step is Step.GONE:
            del self.state.instances[instance.id]

    def _follow_plan(self, now: float) -> None:
        state, stages = self.state, self.world.stages
        demands = {n: demand.summary(s) for n, s in self._samples.items() if n in stages and s}
        self.plan = plan = stage_plan.decide(state, self.world, demands, self.outdated(), now)
        for key, why in plan.retire.items():
            each = state.instances[key]
            self._log(f"remove {each.stage} on {each.slot}: {why}")
            if key in plan.still_wanted:
                self._request_again(each, now, is_awaited=False)
            self.retire(each, instances.LONGEST_REQUEST_S, now)
        requests = {each.id: each for each in state.requests}
        for want, slot, share in plan.places:
            self._log(want.why)
            key, request = want.request or self._new_id(), requests.pop(want.request, None)
            each = Instance(
                key, want.stage, slot, stages[want.stage].slot_type, share, want.by_hand, now
            )
            each.replaces, each.is_rollout = want.replaces, want.is_rollout
            each.is_awaited = bool(request and request.is_awaited)
            state.instances[key], state.serial = each, state.serial + 1
        for want, reason in plan.unmet:
            if want.request in requests and requests[want.request].is_awaited:
                del requests[want.request]
                slot_type = stages[want.stage].slot_type
                self.failed_requests[want.request] = f"no {slot_type} slot is idle. {reason}"
        state.requests = tuple(requests.values())
        waiting = {want.stage for want, _ in plan.unmet if want.takes_turn or want.is_rollout}
        for name in stages:
            record = self.record(name)
            since = now if record.waiting_since is None else record.waiting_since
            record.waiting_since = since if name in waiting else None

    def _tend_slots(self, now: float) -> None:
        state, orders = self.state, {}
        for name, present in self._by_slot().items():
            slot = self.world.slots.get(name)
            planned = [each for each in present if each.step is Step.PLANNED]
            is_blocked = slot and planned and not instances.takes_holder(slot, planned[0].slot_type)
            for each in planned:
                since = now if each.blocked_since is None else each.blocked_since
                each.blocked_since = since if is_blocked and name in self.orders else None
            need = (
                instances.need(name, present, state, self.world, now) if self.world.slots else None
            )
            if need is Need.HOLDER:
                orders[name] = planned[0].slot_type
            elif need is Need.RELEASE:
                self.releases.append(holder := state.holders.pop(name))
                self._released.append(holder.id)
                self._give_back(name, holder.node_id, planned, now)
            elif need is Need.END_OF_NODE and slot and slot.node_id:
                self.idle_nodes.append(slot.node_id)
                self._give_back(name, slot.node_id, planned, now)
            elif need is Need.ANOTHER_SLOT:
                for each in planned:
                    cause = instances.why_not(slot, each)
                    self._log(f"{name} will not do for {each.stage}: {cause}")
                    self.record(each.stage).slot_setbacks[name] = Setback(
                        cause, now + _PORT_PAUSE_S
                    )
                    each.is_rollout = False  # That says nothing about the new version.
                    self._request_again(each, now, is_awaited=True)
                    self._move(each, Step.GONE, now)
        self.orders = orders

    def _give_back(self, slot: str, node_id: str, planned: list[Instance], now: float) -> None:
        self.state.given_back[slot] = GivenBack(node_id, now)
        self.state.serial += 1
        for each in planned:
            each.nodes_tried += 1

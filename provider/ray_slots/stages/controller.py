"""The one actor, on the head, that owns the stages' instances. One loop runs its pool."""

from __future__ import annotations

import json
import os
import secrets
import threading
import time
import traceback
from collections.abc import Callable

from ray_slots.model.door import DoorReport
from ray_slots.model.instances import RUNNING, HolderReport, Step
from ray_slots.model.placing import StageNeeds, StageOrders
from ray_slots.model.pool import PoolState, StageRecord, Surroundings
from ray_slots.protocol import latest, paths, records
from ray_slots.protocol.codec import encode
from ray_slots.protocol.node_shell import own_spec
from ray_slots.protocol.plan import Plan
from ray_slots.protocol.stages import ListedInstance
from ray_slots.stages import holders, reports
from ray_slots.stages.api import InstanceInfo
from ray_slots.stages.door.link import DoorLink
from ray_slots.stages.door.routing import serve_notice
from ray_slots.stages.pool import Pool
from ray_slots.stages.surroundings import Observer
from ray_slots.system import log, ports, procs, store
from ray_slots.system.runtime import REAL

_ROUND_S = 0.2
_BOOT_S = 60.0  # For the autoscaler to take on a plan, and for the door to listen.


def _milestones(report: HolderReport) -> object:
    services = [(service.address, service.failure, service.silence) for service in report.services]
    return report.serial, services, report.sleepers


def _info(instance: ListedInstance) -> InstanceInfo:
    return InstanceInfo(
        type=instance.type,
        address=instance.address,
        slot=instance.slot,
        rank=instance.rank,
        version=instance.version,
        age_s=instance.age_s,
        requests=instance.requests,
        forked=not instance.why_fresh,
        why_fresh=instance.why_fresh,
    )


class Controller:
    def __init__(self) -> None:
        self._spec = spec = own_spec()
        log.begin(paths.host_dir(spec.settings), "stage controller")
        procs.end_at_once_on_sigterm()  # All is written down, and Ray would wait for its GCS.
        self._observer = Observer()
        self._plan = self._observer.plan
        state = None
        with log.failure("read the last controller's pool", records.Damaged):
            state = records.load(PoolState, self._observer.path(paths.POOL_FILE))
        if not (state and state.epoch == self._plan.epoch):
            earlier = state.records if state else {}
            known = {name: StageRecord(measures=old.measures) for name, old in earlier.items()}
            state = PoolState(self._plan.epoch, records=known)
        self._pool = Pool(state, lambda: secrets.token_hex(4), self._log)
        self._stepped = threading.Condition()  # It guards the pool.
        self._news = threading.Event()
        self._written: dict[str, object] = {}
        self._reclaimed: dict[str, str] = {}  # By address: the stage.
        self._token = ""
        self._trouble = ""
        with self._stepped:
            self._holders = holders.Holders(self._hear_holder, self._lose_holder)
            on_record = {holder.id for holder in state.holders.values()}
            for holder_id in on_record - self._holders.actors.keys():
                cause = "it ended while there was no controller"
                self._pool.lose_holder(holder_id, cause, time.monotonic())
            self._door = DoorLink(spec.scope, paths.host_dir(spec.settings), self._hear_door)
            token = store.text(self._observer.path(paths.HTTP_TOKEN_FILE))
            self._see(self._observer.look(()), self._plan, token)
        self._scheduler = latest.Latest[StageNeeds, StageOrders](StageOrders, self._hear_scheduler)
        line = paths.stages_line(self._plan.epoch)
        REAL.spawn("following the scheduler", self._scheduler.call, line)
        REAL.spawn("watching the cluster", self._repeat, self._look, self._sleep)
        REAL.spawn("running the stages", self._repeat, self._step, self._await_news)

    def _log(self, text: str) -> None:
        store.append(self._spec.log_path, f"{time.ctime()}: stages: {text.rstrip()}\n".encode())

    # Events, from any thread.

    def _apply(self, event: Callable[[float], object]) -> None:
        with self._stepped:
            event(time.monotonic())
        self._news.set()

    def _hear_holder(self, report: HolderReport) -> None:
        with self._stepped:
            if report.id in self._holders.actors:
                known = self._pool.state.holders.get(report.slot)
                self._pool.hear_holder(report, time.monotonic())
                if not known or _milestones(known) != _milestones(report):
                    self._news.set()  # New readings alone can wait for the next round.

    def _lose_holder(self, key: str, cause: str) -> None:
        with self._stepped:
            self._holders.discard(key)
            self._apply(lambda now: self._pool.lose_holder(key, cause, now))

    def _hear_door(self, report: DoorReport | None) -> None:
        self._apply(lambda now: self._pool.hear_door(report, now))

    def _hear_scheduler(self, orders: StageOrders | None) -> None:
        if orders:
            self._apply(lambda _: self._pool.hear_scheduler(orders))

    def _look(self) -> None:
        with self._stepped:
            pool, plan = self._pool, self._observer.plan
            having = {member.stage for member in pool.members(None) if member.step in RUNNING}
        world = self._observer.look(plan.fleet.stages.keys() - having)
        token = store.text(self._observer.path(paths.HTTP_TOKEN_FILE))
        if world.stages is plan.fleet.stages:  # Otherwise a new plan has just come.
            self._apply(lambda _: self._see(world, plan, token))

    def _see(self, world: Surroundings, plan: Plan, token: str) -> None:
        if plan.edition != self._plan.edition:
            for name in world.stages:
                self._pool.forgive(name)  # The new files may have fixed it.
        self._plan, self._token = plan, token
        self._pool.see(world)

    # The loop.

    def _sleep(self) -> None:
        time.sleep(_ROUND_S)

    def _await_news(self) -> None:
        self._news.wait(_ROUND_S)
        self._news.clear()

    def _repeat(self, work: Callable[[], None], pause: Callable[[], None]) -> None:
        while True:
            began = time.thread_time()
            try:
                work()
            except Exception as error:
                if self._trouble != (trouble := repr(error)):
                    self._log(traceback.format_exc())
                self._trouble = trouble
            time.sleep(max(0, 2 * (time.thread_time() - began) - 0.01))  # However large the fleet.
            pause()

    def _step(self) -> None:
        with self._stepped:
            pool, state, plan = self._pool, self._pool.state, self._plan
            now = time.monotonic()
            pool.step(now)
            self._write(paths.POOL_FILE, pool.revision, lambda: records.dumps(state))
            view = reports.view(pool, plan.fleet.http, now)
            self._write(paths.STAGES_FILE, view, lambda: json.dumps(encode(view)).encode())
            self._scheduler.send(pool.needs())
            self._door.send(reports.door_table(pool, plan.fleet.http, self._token, now))
            for slot, holder in state.holders.items():
                self._holders.tell(
                    holder, state.serial, pool.wishes(slot), pool.awaited_serial(slot)
                )
            while pool.releases:
                holder = pool.releases.pop()
                self._holders.discard(holder.id)
                holders.give_back(holder.ray_node_id)
            placed = {holder.id for holder in state.holders.values()}
            self._holders.order(pool.lacking_holders, placed, pool.orders.has_rivals)
            self._stepped.notify_all()

    def _write(self, name: str, version: object, data: Callable[[], bytes]) -> None:
        is_up = os.path.exists(self._observer.path(paths.PLAN_FILE))  # `ray down` removes it.
        if is_up and self._written.get(name) != version:
            with log.failure(f"write {name}", OSError):  # A full disk must not stop the stages.
                store.write_private(self._observer.path(name), data())
                self._written[name] = version

    def _await(self, is_done: Callable[[], object], timeout_s: float | None = None) -> None:
        """With the lock held."""
        self._news.set()
        self._stepped.wait_for(is_done, timeout_s)

    # Calls.

    def _require_stage(self, name: str, error: type[Exception] = ValueError) -> None:
        if name not in (stages := self._observer.plan.fleet.stages):
            known = ", ".join(stages) or "none; add `provider.stages` to the cluster file"
            raise error(f"there is no stage {name!r}; the stage types are: {known}")

    def boot(self) -> list[str]:
        """Take on the plan of a `ray up`, and say what its user should know."""
        with self._stepped:
            pool, plan = self._pool, self._observer.plan
            fleet, http = plan.fleet, plan.fleet.http
            self._await(lambda: self._plan.edition == plan.edition and pool.knows_slots, _BOOT_S)
            pool.state.serial = serial = pool.state.serial + 1
            if fleet.has_door:
                self._await(lambda: pool.state.door and pool.state.door.serial >= serial, _BOOT_S)
                if trouble := pool.state.door.trouble if pool.state.door else "its door has failed":
                    raise RuntimeError(trouble)
            url = f"http://{ports.join_address(http.ip, http.port)}"
            said = []
            for kind, by_name in (("stage", fleet.stages), ("pipeline", fleet.pipelines)):
                for name, found in by_name.items():
                    said += [f"The {kind} {name} is at {url}{found.route}"] if found.route else []
                    said += [f"The model {model} is at {url}/v1" for model in found.models]
            about_serve = serve_notice(http) if fleet.has_door else ""
            return list(filter(None, [*said, about_serve, *reports.notices(pool, http)]))

    def create(self, stage: str) -> str:
        self._require_stage(stage)
        with self._stepped:
            pool = self._pool
            self._await(lambda: stage in pool.world.stages, _BOOT_S)
            key = pool.create(stage, time.monotonic())
            self._news.set()
            while key not in pool.failed_requests:
                key = pool.renamed.pop(key, key)
                instance = pool.state.instances.get(key)
                if instance and instance.ready_at is not None and instance.service:
                    self._reclaimed.pop(instance.service.address, None)
                    return instance.service.address
                if not (instance or any(request.id == key for request in pool.state.requests)):
                    raise RuntimeError(f"the {stage} was removed before it was ready")
                self._stepped.wait()
                key = pool.renamed.pop(key, key)
            self._await(lambda: key not in pool.state.instances, _BOOT_S)
            raise RuntimeError(pool.failed_requests.pop(key))

    def reclaim(self, stage: str, address: str | None) -> tuple[str, bool]:
        """The address, and whether it was still there to reclaim."""
        with self._stepped:
            pool, members = self._pool, self._pool.members(None)
            if not pool.members(stage):
                self._require_stage(stage, RuntimeError)
            found = [
                (instance, instance.service.address)
                for instance in reports.oldest_first(pool, None if address else stage)
                if instance in members and instance.ready_at is not None and instance.service
                if address in (None, instance.service.address)
            ]
            actual = found[-1][0].stage if found else self._reclaimed.get(address or "")
            if actual is None:
                if not address:
                    pool.give_up_requests(stage)
                where = f" at {address}" if address else ""
                raise RuntimeError(f"there is no {stage} instance{where} to reclaim")
            if actual != stage:
                raise RuntimeError(f"{address} is a {actual} instance, not a {stage}")
            if not found:
                return str(address), False
            instance, address = found[-1]
            self._reclaimed[address] = stage
            pool.retire(instance, pool.world.timing.grace_s, time.monotonic())
            self._await(lambda: instance.step is Step.GONE)
            return address, True

    def restart(self, stage: str) -> int:
        """Replace each instance, and return how many there were once that is done."""
        self._require_stage(stage)
        with self._stepped:
            pool, record = self._pool, self._pool.record(stage)
            old = pool.restart(stage)

            def is_done() -> bool:
                return not (
                    old & pool.state.instances.keys() or reports.is_rolling_out(pool, stage)
                )

            self._await(lambda: record.rollout_failure or is_done())
            if cause := record.rollout_failure:
                raise RuntimeError(f"the rollout has stopped, and the old instances stay: {cause}")
            return len(old)

    def ready(self, stage: str | None) -> list[InstanceInfo]:
        if stage is not None:
            self._require_stage(stage)
        with self._stepped:
            pool, now = self._pool, time.monotonic()
            for name in pool.world.stages.keys() & {stage} if stage else pool.world.stages:
                pool.record(name).listed_at = now
            oldest_first = reports.oldest_first(pool, stage)
            listed = [reports.listed(pool, instance, now) for instance in oldest_first]
            return [_info(instance) for instance in listed if instance.is_ready]

    def ready_after_rollout(self, stage: str) -> list[InstanceInfo]:
        """A stage's only instance may have had to give its slot to its successor."""
        with self._stepped:
            self._await(lambda: self.ready(stage) or not reports.is_rolling_out(self._pool, stage))
            return self.ready(stage)

"""The one actor, on the head, that owns the stages' instances and their front door."""

from __future__ import annotations

import json
import os
import threading
import time
import traceback

from prometheus_client import generate_latest

from ray_slots.protocol import paths
from ray_slots.protocol import stages as views
from ray_slots.protocol.codec import encode
from ray_slots.protocol.node_shell import own_spec
from ray_slots.protocol.paths import host_dir
from ray_slots.protocol.plan import Plan
from ray_slots.stages.api import Instance
from ray_slots.stages.changes import Changes, headline
from ray_slots.stages.door import measures
from ray_slots.stages.door.lanes import Lanes
from ray_slots.stages.door.server import Door, serve_notices
from ray_slots.stages.pool import Member, Pool
from ray_slots.stages.scaler import Scaler
from ray_slots.stages.upkeep import Upkeep
from ray_slots.stages.vacancies import Vacancies
from ray_slots.system import log, store
from ray_slots.system.runtime import REAL

_ROUND_S, _BUSY_ROUND_S = 0.5, 0.2  # The second while there are requests.
_PUBLISH_S = 0.5
_NEW_PLAN_S = 30.0  # For the autoscaler to take it on. Until then, no instance looks out of date.


class Controller:
    def __init__(self) -> None:
        spec = own_spec()
        self._log_path = spec.log_path
        log.begin(host_dir(spec.settings), "stage controller")
        self._vacancies = vacancies = Vacancies()
        self._pool = pool = Pool(vacancies, self._log)
        pool.adopt()
        self._changes = changes = Changes(pool, self._log)
        earlier = views.read(store.text(vacancies.path(paths.STAGES_FILE)))
        self._upkeep = Upkeep(pool, changes, vacancies, self._log, earlier.to_restart)
        self._wanted = threading.Event()  # A request has found no instance.
        self._lanes = Lanes(pool, changes, self._wanted.set)
        self._door = Door(self._lanes)
        self._scaler = Scaler(pool, changes, self._upkeep, self._lanes, self._log)
        self._turn = threading.Lock()
        self._plan: Plan | None = None
        self._written: dict[str, bytes] = {}
        REAL.spawn("scaling the stages", self._run)
        REAL.spawn("publishing the stages", self._keep_publishing)

    def _log(self, text: str) -> None:
        store.append(self._log_path, f"{time.ctime()}: stages: {text}\n".encode())

    def boot(self) -> list[str]:
        """Take on the plan of a `ray up`, and say what its user should know."""
        with self._turn:
            self._follow_plan()
        if self._door.trouble:
            raise RuntimeError(self._door.trouble)
        stages, deadline = self._vacancies.plan.fleet.stages, time.monotonic() + _NEW_PLAN_S
        running = [name for name in stages if self._pool.of_type(name)]
        while not all(map(self._vacancies.versions, running)) and time.monotonic() < deadline:
            time.sleep(0.1)
        routes = [
            f"{name} is at {self._door.url}{s.route}" for name, s in stages.items() if s.route
        ]
        about_serve = serve_notices(self._vacancies.plan.fleet)
        return [*(f"The stage {each}" for each in routes), *about_serve, *self._notices()]

    def create(self, node_type: str) -> str:
        self._pool.stage(node_type)
        self._changes.expect(node_type)
        return self._changes.create(node_type, by_hand=True)

    def reclaim(self, node_type: str, address: str | None) -> tuple[str, bool]:
        """The address, and whether it was still there to reclaim."""
        member = self._pool.choose(node_type, address)
        if member is None:
            return str(address), False
        self._changes.changed_at[node_type] = time.monotonic()
        self._pool.retire(member, own_spec().settings.timing.grace_s)
        return member.report.address, True

    def restart(self, node_type: str) -> int:
        """Replace each instance, and return how many there were once that is done."""
        self._pool.stage(node_type)
        upkeep = self._upkeep
        with self._turn:
            ids = {member.report.id for member in self._pool.of_type(node_type)}
            upkeep.to_restart = upkeep.to_restart & self._pool.members.keys() | ids
            self._forgive(node_type)
        while ids & self._pool.members.keys() or upkeep.under_way(node_type):
            if node_type in upkeep.stopped:
                break
            time.sleep(0.1)
        if cause := upkeep.stopped.get(node_type):
            raise RuntimeError(f"the rollout has stopped, and the old instances stay: {cause}")
        return len(ids)

    def ready(self, node_type: str | None) -> list[Instance]:
        if node_type is not None:
            self._pool.stage(node_type)
        listed = ((m.report.rank, self._listed(m)) for m in self._pool.of_type(node_type))
        return [
            Instance(
                *(e.type, e.address, e.slot, rank, e.version, time.time() - e.created, e.requests),
                *(not e.why_fresh, e.why_fresh),
            )
            for rank, e in listed
            if e.is_ready
        ]

    def ready_after_rollout(self, node_type: str) -> list[Instance]:
        """A stage's only instance may have had to give its slot to its successor."""
        while True:
            with self._pool.lock:  # No replacement begins or arrives between the two looks.
                if (ready := self.ready(node_type)) or not self._upkeep.under_way(node_type):
                    return ready
            time.sleep(0.05)

    def _forgive(self, node_type: str) -> None:
        self._changes.failures.pop(node_type, None)
        self._upkeep.stopped.pop(node_type, None)

    def _follow_plan(self) -> None:
        if (plan := self._vacancies.plan) is not self._plan:
            for name, stage in plan.fleet.stages.items():
                self._forgive(name)  # The new file may have mended it.
                for member in self._pool.of_type(name):
                    member.actor.rescale.remote(stage)
            self._plan = plan
        token = store.text(self._vacancies.path(paths.HTTP_TOKEN_FILE))
        self._door.configure(plan.fleet, token)

    def _run(self) -> None:
        trouble = ""
        while True:
            self._wanted.wait(_BUSY_ROUND_S if self._lanes.are_busy() else _ROUND_S)
            self._wanted.clear()
            try:
                with self._turn:
                    self._follow_plan()
                    self._upkeep.step()
                    self._scaler.step(self._vacancies.plan.fleet.stages)
            except Exception as error:
                if trouble != (trouble := repr(error)):
                    self._log(traceback.format_exc())

    def _listed(self, member: Member) -> views.ListedInstance:
        report = member.report
        stage = self._vacancies.plan.fleet.stages.get(report.type)
        return views.ListedInstance(
            report.id,
            report.type,
            report.address,
            report.slot,
            report.version,
            report.created,
            report.ready and not member.leaving,
            member.requests if stage and stage.route else None,
            report.by_hand,
            report.why_fresh,
        )

    def _notices(self) -> list[str]:
        notices = (
            [f"The stages cannot be reached: {self._door.trouble}"] if self._door.trouble else []
        )
        for name in self._vacancies.plan.fleet.stages:
            old, failure = len(self._upkeep.outdated(name)), self._changes.failures.get(name)
            if cause := self._upkeep.stopped.get(name):
                notices.append(f"The rollout of {name} has stopped: {headline(cause)}")
            elif old or self._upkeep.under_way(name):
                notices.append(f"The stage {name} is being rolled out; {old} old instances remain")
            elif failure and not self._pool.of_type(name):
                notices.append(f"The stage {name} has no instance: {headline(failure.cause)}")
        return [*notices, *self._exposed()]

    def _exposed(self) -> list[str]:
        fleet = self._vacancies.plan.fleet
        reports = (m.report for name in fleet.routes.values() for m in self._pool.of_type(name))
        return [
            f"The {each.type} on {each.slot} listens on {each.exposed_at}, where anyone on the"
            " network can call it without the token; have it listen on 127.0.0.1"
            for each in reports
            if each.exposed_at and fleet.http.token_file
        ]

    def _keep_publishing(self) -> None:
        while True:
            with log.failure("publish the stages", Exception):
                members = sorted(self._pool.members.copy().values(), key=lambda m: m.report.created)
                view = views.StagesView(
                    tuple(map(self._listed, members)),
                    tuple(self._notices()),
                    tuple(sorted(self._upkeep.to_restart)),
                )
                self._write(paths.STAGES_FILE, json.dumps(encode(view)).encode())
                self._write(paths.STAGE_METRICS_FILE, generate_latest(measures.REGISTRY))
            time.sleep(_PUBLISH_S)

    def _write(self, name: str, data: bytes) -> None:
        is_up = os.path.exists(self._vacancies.path(paths.PLAN_FILE))  # `ray down` removes it.
        if is_up and self._written.get(name) != data:
            store.write_private(self._vacancies.path(name), data)
            self._written[name] = data

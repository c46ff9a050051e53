"""The cluster's instances: creating them, following them, reclaiming them."""

from __future__ import annotations

import collections
import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any, cast

import ray
from ray.exceptions import ActorUnavailableError, RayError, RayTaskError

from ray_slots.model.spec import Stage
from ray_slots.ray_compat import cluster_state
from ray_slots.stages.api import NAMESPACE, POOL_CACHE_S
from ray_slots.stages.instance import InstanceActor, Report
from ray_slots.stages.vacancies import Vacancies
from ray_slots.system import envvars, log
from ray_slots.system.runtime import REAL

_OLD_NODES = 4
_PREFIX = "instance-"
_NO_ROOM_S = 2.0  # The autoscaler's view runs a moment behind.
_RELEASE_S, _SLOW_RELEASE_S = 2.0, 30.0  # With the caller waiting, and then in the background.
_LONGEST_REQUEST_S = 3600.0
_ACTOR_START_S = 30.0  # From Ray taking a slot for an actor to the actor answering.
_PLACEMENT_S = 3600.0 + 600.0  # A first launch may boot a VM and run setup commands.


@dataclass
class Member:
    actor: Any
    report: Report
    leaving: bool = False
    replaced: bool = False
    requests: int = 0  # In flight through the front door.
    refused_at: float = 0  # When the front door could last not connect to it.


class Pool:
    def __init__(self, vacancies: Vacancies, log: Callable[[str], None]) -> None:
        self.lock = threading.RLock()
        self.members: dict[str, Member] = {}
        # To be made again: by type, and whether it was made by hand.
        self.lost: collections.Counter[tuple[str, bool]] = collections.Counter()
        self.on_change: Callable[[], object] = lambda: None
        self._vacancies = vacancies
        self._log = log
        self._unplaced: list[tuple[str, str]] = []
        self._held_nodes: dict[str, str] = {}  # By instance id, until it is a member.
        self._reclaimed: dict[str, str] = {}

    def adopt(self) -> None:
        """After the controller's own restart: instances are detached, so they are still there."""
        names = [name for name in ray.util.list_named_actors() if name.startswith(_PREFIX)]
        actors = [ray.get_actor(name, NAMESPACE) for name in names]
        threads = [REAL.spawn("adopting an instance", self._adopt, actor) for actor in actors]
        deadline = time.monotonic() + 10  # A slower one joins when it answers.
        for thread in threads:
            thread.join(deadline - time.monotonic())

    def _adopt(self, actor: Any) -> None:
        report = None
        with log.failure("adopt an instance", RayError):
            report = self._ask(actor, None)
        if report and report.address:
            self._admit(actor, report)
        else:
            self._discard(actor, report)

    def _ask(self, actor: Any, known: Report | None) -> Report:
        """Raises RayError only once the actor is dead: silence is not death."""
        while True:
            with log.failure("hear from an instance", ActorUnavailableError):
                return cast(Report, ray.get(actor.report.remote(known)))
            time.sleep(1)

    def stage(self, node_type: str) -> Stage:
        stages = self._vacancies.plan.fleet.stages
        if node_type not in stages:
            known = ", ".join(stages) or "none; add `provider.stages` to the cluster file"
            raise ValueError(f"there is no stage {node_type!r}; the stage types are: {known}")
        return stages[node_type]

    def of_type(self, node_type: str | None) -> list[Member]:
        with self.lock:
            found = [m for m in self.members.values() if node_type in (None, m.report.type)]
        return sorted((m for m in found if not m.leaving), key=lambda m: m.report.created)

    def unplaced(self, node_type: str) -> int:
        """Creations that are waiting for a slot, which `survey` still shows as free."""
        return sum(each == node_type for each, _ in self._unplaced.copy())

    def survey(
        self, node_type: str, just_taken: Collection[str] = ()
    ) -> tuple[list[str], list[str]]:
        return self._vacancies.survey(node_type, self._occupied(), just_taken)

    def _occupied(self) -> set[str]:
        with self.lock:
            return {*self._held_nodes.values(), *(m.report.node_id for m in self.members.values())}

    def expects_room(self, node_type: str, waited_s: float) -> bool:
        """Whether a slot is worth waiting for. Ask before `survey`, or it could slip between."""
        with self.lock:
            if any(m.leaving and node_type in m.report.slot_types for m in self.members.values()):
                return True
        return self._vacancies.expects_room(node_type, self._occupied(), waited_s)

    def create(self, node_type: str, by_hand: bool) -> str:
        stage = self.stage(node_type)
        skipped: list[str] = []
        with contextlib.ExitStack() as blockers:
            while True:
                actor, report = self._place_anew(node_type, stage, by_hand, skipped)
                # Until the end, so that the next try cannot land on the same node.
                blockers.callback(self._held_nodes.pop, report.id)
                with contextlib.ExitStack() as undo:
                    undo.callback(self._discard, actor, report)
                    try:
                        if port := ray.get(actor.taken_port.remote(), timeout=60):
                            skipped.append(f"{report.slot}: service port {port} is in use")
                            blockers.push(undo.pop_all())
                            continue
                        report = cast(Report, ray.get(actor.start.remote()))
                    except RayError as error:
                        cause = error.cause if isinstance(error, RayTaskError) else error
                        raise RuntimeError(f"the {node_type} did not start: {cause}") from None
                    undo.pop_all()
                self._admit(actor, report)
                self._log(f"created a {node_type} at {report.address}, on {report.slot}")
                return report.address

    def _place_anew(
        self, node_type: str, stage: Stage, by_hand: bool, skipped: list[str]
    ) -> tuple[Any, Report]:
        """Not on a node from before the last `ray up`, if that has changed what a node has."""
        for _ in range(_OLD_NODES):
            actor, report = self._place(node_type, stage, by_hand, skipped)
            stage = self.stage(node_type)
            if report.version == self._vacancies.versions(node_type).get(
                report.slot, report.version
            ):
                return actor, report
            self._discard(actor, report)
            del self._held_nodes[report.id]
        raise RuntimeError(
            f"the node on {report.slot} has the old files or environment, and other work keeps it"
            " running; wait for that, or drain the slot"
        )

    def _place(
        self, node_type: str, stage: Stage, by_hand: bool, skipped: list[str]
    ) -> tuple[Any, Report]:
        """Ask Ray for the slot's resources, for as long as some slot could provide them."""
        instance_id = secrets.token_hex(4)
        ticket = node_type, instance_id
        offered = dict.fromkeys(self.survey(node_type)[0], time.monotonic())
        self._unplaced.append(ticket)
        actor = (
            ray.remote(InstanceActor)
            .options(
                name=_PREFIX + instance_id,
                lifetime="detached",
                num_cpus=0,
                num_gpus=self._vacancies.plan.types[node_type]["resources"].get("GPU", 0),
                resources={node_type: 1},
                max_concurrency=8,
                runtime_env={"env_vars": {envvars.NO_MODULES: "1"}},
            )
            .remote(instance_id, stage, by_hand)
        )
        placed = actor.report.remote()  # type: ignore[attr-defined]
        began = had_room = time.monotonic()
        try:
            while not ray.wait([placed], timeout=0.2)[0]:
                returning = self._vacancies.returning(node_type, self._occupied())
                offered.update(dict.fromkeys(self.survey(node_type)[0], time.monotonic()))
                recent = [s for s, at in offered.items() if time.monotonic() - at < _ACTOR_START_S]
                free, reasons = self.survey(node_type, recent)
                ahead = [each for each in self._unplaced if each[0] == node_type].index(ticket)
                if ahead < len({*free, *returning}):
                    had_room = time.monotonic()
                if time.monotonic() > min(had_room + _NO_ROOM_S, began + _PLACEMENT_S):
                    reasons += [f"{name}: is wanted by another creation" for name in free]
                    known = {each.partition(":")[0]: each for each in (*reasons, *skipped)}
                    raise RuntimeError(f"no {node_type} slot is idle. {'; '.join(known.values())}")
            report: Report = ray.get(placed)
            self._held_nodes[instance_id] = report.node_id
            return actor, report
        except BaseException as error:
            ray.kill(actor)  # type: ignore[arg-type]
            if isinstance(error, RayError):
                raise RuntimeError(f"the {node_type}'s node failed: {error}") from None
            raise
        finally:
            self._unplaced.remove(ticket)

    def _admit(self, actor: Any, report: Report) -> None:
        member = Member(actor, report)
        with self.lock:
            self.members[report.id] = member
            self._reclaimed.pop(report.address, None)
        self.on_change()
        REAL.spawn("following an instance", self._follow, member)

    def _follow(self, member: Member) -> None:
        cause = None
        while not (member.leaving or cause):
            try:
                member.report = self._ask(member.actor, member.report)
                self.on_change()
            except RayError as error:
                cause = " ".join(str(error).split())
        with self.lock:
            if member.leaving:
                return
            self._leave(member)
            del self.members[member.report.id]
            self.lost[member.report.type, member.report.by_hand] += not member.replaced
        where = f"{member.report.type} on {member.report.slot}"
        self._log(f"lost the {where}; another will be made. Ray says: {cause}")
        self._discard(member.actor, member.report)

    def _leave(self, member: Member) -> None:
        member.leaving = True
        self._reclaimed[member.report.address] = member.report.type

    def choose(self, node_type: str, address: str | None) -> Member | None:
        """Take an instance out of the pool. None if this address has already left it."""
        with self.lock:
            if node_type not in self._vacancies.plan.fleet.stages and not self.of_type(node_type):
                stages = ", ".join(self._vacancies.plan.fleet.stages)
                raise RuntimeError(
                    f"there is no stage {node_type!r}; the stage types are: {stages}"
                )
            found = [m for m in self.of_type(None) if m.report.address == address]
            found = found if address else self.of_type(node_type)
            actual = found[-1].report.type if found else self._reclaimed.get(address or "")
            if actual is None:
                for by_hand in () if address else (False, True):
                    self.lost[node_type, by_hand] = 0
                where = f" at {address}" if address else ""
                raise RuntimeError(f"there is no {node_type} instance{where} to reclaim")
            if actual != node_type:
                raise RuntimeError(f"{address} is a {actual} instance, not a {node_type}")
            if found:
                self._leave(found[-1])
            return found[-1] if found else None

    def withdraw(self, member: Member) -> bool:
        """Take it out of the pool. False if it has left already."""
        with self.lock:
            if was_there := not member.leaving:
                self._leave(member)
            return was_there

    def retire(self, member: Member, patience_s: float = _LONGEST_REQUEST_S) -> None:
        """For one that has left the pool. Its requests in flight get that long."""
        report, deadline = member.report, time.monotonic() + patience_s
        time.sleep(2 * POOL_CACHE_S)  # Callers' pickers forget it before it stops listening.
        while member.requests and time.monotonic() < deadline:
            time.sleep(0.02)
        try:
            ray.get(member.actor.stop.remote())
        except RayError as error:  # Ending the node ends whatever is left.
            self._log(f"the {report.type} on {report.slot} did not stop cleanly: {error}")
        self._discard(member.actor, report)
        with self.lock:
            del self.members[report.id]
        self._log(f"reclaimed the {report.type} at {report.address}, on {report.slot}")

    def _discard(self, actor: Any, report: Report | None) -> None:
        """Give the slot back now, not after the idle timeout."""
        ray.kill(actor)
        if report and not self._give_back(report, _RELEASE_S):
            REAL.spawn("giving a node back", self._give_back, report, _SLOW_RELEASE_S)

    def _give_back(self, report: Report, patience_s: float) -> bool:
        """Ray declines while the node has work, and until its raylet has seen the actor go."""
        deadline = time.monotonic() + patience_s
        with log.failure("give an instance's node back", RayError):
            while time.monotonic() < deadline:
                if cluster_state.release_idle_node(report.ray_node_id):
                    self._vacancies.expect_back(report.slot, report.node_id)
                    return True
                time.sleep(patience_s / 40)
        return False

"""Waiting work, and the order in which it is served."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ray_slots.model.demand import Activity, Bundle, Capacity, Demand, DemandKind
from ray_slots.policy.scheduling import fitting
from ray_slots.policy.scheduling.fitting import Layout
from ray_slots.policy.scheduling.observation import SchedulerMemory, WaitHistory
from ray_slots.policy.scheduling.tenants import OwnNode

_GAP_S = 2.0  # Demand that is missing for less than this has gone on waiting.
_BACKLOG_GAP_S = 0.8  # A caller's backlog is missing from Ray's reports between two of its leases.
_GROUP_GAP_S = 6.0  # Between a group that has timed out and the same one, made anew.
_LOST_S = 2.0  # A slot that has had no room for this long has gone to other work.
_LONG_WAIT_S = 300.0  # Then the nodes that it has are taken to be at endless tasks.


class PlaceInLine(NamedTuple):
    """Who has least goes first, so a GPU that was freed for a waiter is not taken back."""

    is_optional: bool
    gpus_had: int
    served_at: float
    narrowness: float  # The widest first, or the others could block it.
    key: str


@dataclass
class Waiter:
    """One demand, during one round."""

    demand: Demand
    history: WaitHistory
    layouts: list[Layout]
    lacking: int  # How many of the demand's count have no node in sight.
    rivals: list[Bundle] = field(default_factory=list)  # The other kinds of waiting tasks.
    gpus_had: int = 0  # Of the nodes at work for it, and those that it was given in this round.
    delayed: int = 0  # How many have been given GPUs that are not yet free.
    has_taken_busy_gpus: bool = False  # It takes those for one node at a time, and looks again.
    why: str = ""

    @property
    def kind(self) -> DemandKind:
        return self.demand.kind

    @functools.cached_property
    def gpus(self) -> float:
        return sum(bundle.gpus for bundle in self.demand.bundles)

    @functools.cached_property
    def whole(self) -> Bundle:
        """One of the demand's count, on one node."""
        bundles = self.demand.bundles
        return bundles[0] if len(bundles) == 1 else fitting.merged(bundles)

    @property
    def is_for_a_stage(self) -> bool:
        return self.kind in (DemandKind.HOLDER, DemandKind.STAGE)

    @property
    def is_optional(self) -> bool:
        """Minimums come before all else, and so does what has been given its slot."""
        return not (self.kind is DemandKind.MINIMUM or self.has_its_slot)

    @property
    def has_its_slot(self) -> bool:
        return self.kind in (DemandKind.HOLDER, DemandKind.ADMITTED_JOB)

    def has_lost_its_slot(self, now: float) -> bool:
        since = self.history.short_since
        return self.has_its_slot and since is not None and now > since + _LOST_S

    @property
    def place_in_line(self) -> PlaceInLine:
        is_optional = self.is_optional
        return PlaceInLine(
            is_optional=is_optional,
            gpus_had=self.gpus_had if is_optional else 0,
            served_at=self.history.served_at if is_optional else 0,
            # Of those with a slot, a wide one can still choose its GPUs, and a narrow one cannot.
            narrowness=self.gpus if self.has_its_slot else -self.gpus,
            key=self.demand.key,
        )

    @property
    def name(self) -> str:
        if self.kind is DemandKind.TASKS:
            return (
                f"waiting Ray work for {self.gpus:g} GPUs" if self.gpus > 1 else "waiting Ray work"
            )
        if self.is_for_a_stage:
            return f"stage {self.demand.name}"
        if self.kind in (DemandKind.JOBS, DemandKind.ADMITTED_JOB):
            return f"job {self.demand.name}" if self.demand.name else "a job"
        if self.kind is DemandKind.GROUP:
            return "a placement group"
        return f"`{self.kind.value}`"

    def gains_by_a_restart(self, node: OwnNode) -> bool:
        """Of a node that it fits. A group gets a new node first, and a running one last.

        Jobs and stages are put in a group when tasks are waiting.
        """
        has_rivals = any(fitting.fits(rival, node.total) for rival in self.rivals)
        if self.kind in (DemandKind.JOBS, DemandKind.STAGE):
            return has_rivals
        is_wider = self.gpus > node.width
        return self.kind is DemandKind.GROUP and has_rivals and (is_wider or not node.has_group)

    def would_lose(self, node: Capacity) -> bool:
        """Whether narrower waiting tasks would get such a node first. Ray decides that."""
        if self.kind is not DemandKind.TASKS or self.gpus <= 1:
            return False
        return any(rival.gpus < self.gpus and fitting.fits(rival, node) for rival in self.rivals)


def gather(
    demands: Sequence[Demand],
    nodes: Sequence[OwnNode],
    widths: Iterable[int],
    memory: SchedulerMemory,
    now: float,
) -> list[Waiter]:
    demands = _counted(demands)
    _remember(demands, memory, now)
    demands = [*demands, *_unreported_backlogs(memory, now)]
    tasks = [demand.bundles[0] for demand in demands if demand.kind is DemandKind.TASKS]
    # On a busy host a backlog is missing for longer. That starts no node, but it is still a rival.
    backlogs = [
        wait.backlog.bundles[0]
        for wait in memory.waits.values()
        if wait.backlog and wait.backlog.kind is DemandKind.TASKS
    ]
    tasks = list(dict.fromkeys([*tasks, *backlogs]))
    waiters = []
    for demand in demands:
        is_tasks = demand.kind is DemandKind.TASKS
        waiter = Waiter(
            demand=demand,
            history=memory.waits[demand.key],
            layouts=fitting.layouts(demand, widths),
            lacking=demand.count,
            rivals=[task for task in tasks if not (is_tasks and task == demand.bundles[0])],
        )
        is_work = is_tasks or demand.kind is DemandKind.GROUP
        if is_work and now < waiter.history.launched_at + _LONG_WAIT_S:
            waiter.gpus_had = sum(max(1, node.width) for node in nodes if _serves(node, waiter))
            if waiter.gpus_had:
                waiter.history.served_at = now
        waiters.append(waiter)
    return waiters


def _counted(demands: Sequence[Demand]) -> list[Demand]:
    counted: dict[str, Demand] = {}
    for demand in demands:
        earlier = counted.get(demand.key)
        counted[demand.key] = (
            replace(demand, count=demand.count + earlier.count) if earlier else demand
        )
    return list(counted.values())


def _gap_s(backlog: Demand) -> float:
    return _GROUP_GAP_S if backlog.kind is DemandKind.GROUP else _BACKLOG_GAP_S


def _remember(demands: Sequence[Demand], memory: SchedulerMemory, now: float) -> None:
    reported = {demand.key for demand in demands}

    def goes_on(wait: WaitHistory) -> bool:
        return now < wait.seen_at + max(_GAP_S, _gap_s(wait.backlog) if wait.backlog else 0)

    memory.waits = {
        key: wait for key, wait in memory.waits.items() if key in reported or goes_on(wait)
    }
    for demand in demands:
        new = WaitHistory(since=now, seen_at=now, served_at=now, launched_at=now)
        memory.waits.setdefault(demand.key, new).seen_at = now


def _unreported_backlogs(memory: SchedulerMemory, now: float) -> list[Demand]:
    return [
        wait.backlog
        for wait in memory.waits.values()
        if wait.backlog and wait.seen_at < now < wait.seen_at + _gap_s(wait.backlog)
    ]


def _serves(node: OwnNode, waiter: Waiter) -> bool:
    """Whether its next free GPUs will go to this work. Ray does not say what a node runs."""
    bundle = waiter.whole
    if node.kept_by or node.has_holder or not fitting.fits(bundle, node.total):
        return False
    if waiter.kind is DemandKind.GROUP:
        return node.has_group
    if node.width <= 1:
        return True
    rivals = [rival for rival in waiter.rivals if fitting.fits(rival, node.total)]
    takes_any_gap = node.activity is not Activity.BUSY or bundle.gpus <= 1
    if takes_any_gap and all(rival.gpus <= bundle.gpus for rival in rivals):
        return True
    used = {
        name: amount - node.unused.resources.get(name, 0)
        for name, amount in node.total.resources.items()
    }
    narrower = [rival for rival in rivals if rival.gpus < bundle.gpus]
    could_be_narrower = any(fitting.is_multiple(used, rival) for rival in narrower)
    return fitting.is_multiple(used, bundle) and not could_be_narrower

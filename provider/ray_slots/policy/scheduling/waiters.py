"""Waiting work, and the order in which it is served."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from ray_slots.model.demand import Activity, Bundle, Demand, DemandKind
from ray_slots.policy.scheduling import fitting
from ray_slots.policy.scheduling.fitting import Layout
from ray_slots.policy.scheduling.observed import SchedulerMemory, Waiting
from ray_slots.policy.scheduling.tenants import Tenant

_GAP_S = 2.0  # Demand that is missing for less than this has gone on waiting.
_BACKLOG_GAP_S = 0.8  # A caller's backlog is missing from Ray's reports between two of its leases.
_LONG_WAIT_S = 300.0  # Then the nodes that it has are taken to be at endless tasks.


@dataclass
class Waiter:
    request: Demand
    times: Waiting
    layouts: list[Layout]
    lacking: int
    servers: set[str] = field(default_factory=set)  # The nodes that are at work for it,
    served: int = 0  # and their GPUs, with those that it has been given in this round.
    unplaced: int = 0  # Of those for which there is a plan, how many cannot start yet.
    has_pressed: bool = False  # It takes busy GPUs for one at a time, and then looks again.
    why: str = ""

    @property
    def gpus(self) -> float:
        return sum(each.gpus for each in self.request.bundles)

    @property
    def order(self) -> tuple[int, int, float, float, str]:
        """Who has least goes first, so a GPU that was freed for it is not taken back."""
        if (
            self.request.kind is DemandKind.MINIMUM
        ):  # The widest first, or the others could block it.
            return 0, 0, 0, -self.gpus, self.request.key
        return 1, self.served, self.times.served_at, -self.gpus, self.request.key

    @property
    def name(self) -> str:
        request = self.request
        if request.kind is DemandKind.TASKS:
            return "waiting Ray work" + (f" for {self.gpus:g} GPUs" if self.gpus > 1 else "")
        if request.kind in (DemandKind.STAGE, DemandKind.HOLDER):
            return f"stage {request.name}" if request.name else "a stage"
        return (
            "a placement group" if request.kind is DemandKind.GROUP else f"`{request.kind.value}`"
        )


def _serves(node: Tenant, bundle: Bundle, rivals: Sequence[Bundle]) -> bool:
    """Whether its next free GPUs will go to such work. Ray does not say what a node runs."""
    if node.kept_by or not fitting.fits(bundle, node.total):
        return False
    if node.width <= 1:
        return True
    here = [each for each in rivals if each != bundle and fitting.fits(each, node.total)]
    takes_any_gap = node.activity is not Activity.BUSY or bundle.gpus <= 1
    if takes_any_gap and not any(each.gpus > bundle.gpus for each in here):
        return True
    used = {n: amount - node.room.resources.get(n, 0) for n, amount in node.total.resources.items()}
    narrower = (each for each in here if each.gpus < bundle.gpus)
    return fitting.is_multiple(used, bundle) and not any(
        fitting.is_multiple(used, each) for each in narrower
    )


def gather(
    requests: Sequence[Demand],
    nodes: Sequence[Tenant],
    widths: Iterable[int],
    memory: SchedulerMemory,
    now: float,
) -> list[Waiter]:
    memory.waiting = {k: t for k, t in memory.waiting.items() if now < t.seen_at + _GAP_S}
    for request in requests:
        memory.waiting.setdefault(request.key, Waiting(now, now, now, now)).seen_at = now
    missing = (e for e in memory.waiting.values() if e.seen_at < now < e.seen_at + _BACKLOG_GAP_S)
    requests = [*requests, *(each.backlog for each in missing if each.backlog)]
    rivals = [each.bundles[0] for each in requests if each.kind is DemandKind.TASKS]
    waiters = []
    for request in requests:
        times = memory.waiting[request.key]
        waiter = Waiter(request, times, fitting.layouts(request, widths), request.count)
        if request.kind is DemandKind.TASKS:
            servers = [each for each in nodes if _serves(each, request.bundles[0], rivals)]
            waiter.servers = {each.id for each in servers}
            if servers and now < times.started_at + _LONG_WAIT_S:
                waiter.served, times.served_at = sum(max(1, each.width) for each in servers), now
        waiters.append(waiter)
    return waiters

"""How long a waiter counts on a tenant that it has asked to give way.

Nobody knows when work will end. Work for one GPU loses nothing by asking another tenant too. Wider
work keeps GPUs empty meanwhile, so it goes by how long the tenants that did leave have taken.
"""

from __future__ import annotations

from collections.abc import Iterable

from ray_slots.model.demand import Activity
from ray_slots.model.sharing import Use
from ray_slots.policy.scheduling.observation import SchedulerMemory, WaitHistory
from ray_slots.policy.scheduling.tenants import OwnNode, Tenant

LEAST_S = 60.0
_TIMES_THE_SLOWEST = 2


def measure(memory: SchedulerMemory, tenants: Iterable[Tenant], now: float) -> None:
    """Note who has left, and forget those that nobody is waiting for any more."""
    present = {tenant.id: tenant for tenant in tenants if tenant.gpus and not _is_ending(tenant)}
    times_s = [now - at for tenant, at in memory.asked_at.items() if tenant not in present]
    for history in memory.waits.values() if times_s else ():
        history.slowest_leaver_s = max(history.slowest_leaver_s, *times_s)

    def is_awaited(tenant: Tenant) -> bool:
        is_claimed = not memory.claims.keys().isdisjoint(tenant.gpus)
        return is_claimed or tenant.use is Use.GOING

    memory.asked_at = {
        tenant: at
        for tenant, at in memory.asked_at.items()
        if tenant in present and is_awaited(present[tenant])
    }


def _is_ending(tenant: Tenant) -> bool:
    return isinstance(tenant, OwnNode) and tenant.activity is Activity.ENDING


def of(history: WaitHistory, gpus: float) -> float:
    return max(LEAST_S, _TIMES_THE_SLOWEST * history.slowest_leaver_s) if gpus > 1 else LEAST_S


def is_overdue(tenant: Tenant, patience_s: float, memory: SchedulerMemory, now: float) -> bool:
    return now > memory.asked_at.get(tenant.id, now) + patience_s

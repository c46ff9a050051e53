"""Why work waits, in words."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from ray_slots.model.demand import Activity, Bundle, Capacity
from ray_slots.model.sharing import Use
from ray_slots.policy.scheduling import fitting
from ray_slots.policy.scheduling.choosing import Chooser, Pick
from ray_slots.policy.scheduling.observed import Offers
from ray_slots.policy.scheduling.tenants import Tenant
from ray_slots.policy.scheduling.waiters import Waiter

_SHOWN = 4
_SHARES = {"CPU": "cpus", "memory": "memory"}
_NEVER = "no slot could ever serve it"


def _listed(items: Sequence[str], total: int) -> str:
    more = [f"and {total - _SHOWN} more"] if total > _SHOWN else []
    return "; ".join([*items[:_SHOWN], *more])


def _describe(tenant: Tenant, chooser: Chooser) -> str:
    if tenant.kept_by:
        doing = tenant.kept_by
    elif chooser.is_overdue(tenant):
        doing = "was asked to give way, and has a task that has not ended"
    elif tenant.activity is Activity.STORING:
        doing = "has objects that are being moved"
    elif tenant.use is Use.GOING:
        doing = "is finishing its work"
    elif tenant.activity is Activity.STARTING:
        doing = "is starting"
    else:
        doing = "is idle" if chooser.is_idle(tenant) else "is busy"
    if tenant.who:
        return f"{tenant.who} has GPU {tenant.gpus[0]} and {doing}"
    return f"the {tenant.type} node on {tenant.slot} {doing}"


def held(picks: Sequence[Pick], chooser: Chooser, now: float) -> str:
    slots = ", ".join(each.slot.name for each in picks[:_SHOWN])
    tenants = [_describe(each, chooser) for pick in picks for each in pick.tenants]
    when = "after the present turn" if any(each.at > now for each in picks) else "next"
    return f"it gets {slots} {when}: {_listed(tenants, len(tenants)) or 'that is cooling'}"


def blocked(waiter: Waiter, offers: Offers, chooser: Chooser) -> str:
    parts = waiter.layouts[-1].parts
    options = [each for found in offers.fitting(parts[0]).values() for each in found]
    if not options:
        return "only a running node has what it asks for, and that is busy"
    width = min(len(slot.gpus) for slot, _ in options)
    slots = {slot.name: (slot, kind) for slot, kind in options if len(slot.gpus) == width}
    causes: list[str] = []
    for slot, node_type in slots.values():
        tenants = sorted(chooser.tenants_on(slot), key=lambda each: not each.kept_by)
        if cause := chooser.obstacle(waiter, slot, node_type) or chooser.limit(node_type, tenants):
            causes.append(f"{slot.name} {cause}")
        elif tenants:
            stuck = next(filter(chooser.is_overdue, tenants), tenants[0])
            causes.append(_describe(stuck, chooser))
        if len(causes) > _SHOWN:
            break
    whole = "it needs all of its nodes at once; " if len(parts) > 1 else ""
    causes = list(dict.fromkeys(causes))
    found = _listed(causes, len(slots) if len(causes) > _SHOWN else 0)
    return whole + (found or "there are too few slots")


def hopeless(waiter: Waiter, offers: Offers, totals: Sequence[Capacity]) -> str | None:
    """`totals` are those of the running nodes, the head too."""
    for bundle in dict.fromkeys(waiter.layouts[-1].parts):
        if not (offers.fitting(bundle) or any(fitting.fits(bundle, each) for each in totals)):
            return f"{_NEVER}: {_remedy(bundle, offers)}"
    if waiter.gpus > (gpus := sum(map(len, offers.gpus.values()))):
        return f"{_NEVER}: the cluster has only {gpus} GPUs; ask for fewer, or add a host"
    return None


def _remedy(bundle: Bundle, offers: Offers) -> str:
    width, wanted = math.ceil(bundle.gpus), dict(bundle.resources)
    wide_enough = [
        (len(missing), len(offers.slots[name].gpus), name, node_type, missing)
        for (name, node_type), capacity in offers.of.items()
        if "GPU" not in (missing := fitting.lacking(bundle, capacity.resources))
    ]
    if not wide_enough:
        return _wider_slot(width, wanted, offers)
    *_, node_type, missing = min(wide_enough)
    if not missing:
        return "no slot has the labels that it selects; `ray-slots check --json` lists each type's"
    lack, amount = missing[0], wanted[missing[0]]
    if lack in _SHARES:
        line = f"{_SHARES[lack]}: {math.ceil(amount)}"
        return f"no slot has that much; add `{line}` to every entry of the type {node_type}"
    if lack.startswith(("node:", "accelerator_type:")):
        return f"no slot that is wide enough has {lack}"
    if lack in (each for _, each in offers.of) and width > 1:
        return f"a {lack} node has fewer GPUs; ask for the type {node_type}, or for none"
    line = f"available_node_types: {{{node_type}: {{resources: {{{lack!r}: {amount:g}}}}}}}"
    return f"no slot that is wide enough has {lack!r}; name a type, or add `{line}`"


def _wider_slot(width: int, wanted: dict[str, float], offers: Offers) -> str:
    host = max(offers.gpus, key=lambda each: len(offers.gpus[each]), default="")
    refs = list(offers.gpus[host]) if host else []
    if len(refs) < width:
        return (
            f"no host has over {len(refs)} GPUs in its slots; ask for fewer, or for a placement"
            " group of several bundles"
        )
    types = [node_type for _, node_type in offers.of]
    named = (n for n in wanted if n not in ("GPU", *_SHARES, *types) and re.fullmatch(r"[\w-]+", n))
    node_type = next(named, f"{types[0]}-{width}")
    gpus = ", ".join(refs[: len(refs) - len(refs) % width])
    line = f"- {{gpus: [{gpus}], gpus_per_slot: {width}, types: {node_type}}}"
    return f"none has {width} GPUs; add `{line}` to provider.hosts.{host}.slots"

"""Why work waits, in words."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

from ray_slots.model.demand import Activity, Bundle, Capacity
from ray_slots.model.nodes import slot_name_for
from ray_slots.model.sharing import Use
from ray_slots.policy.scheduling import fitting
from ray_slots.policy.scheduling.choosing import Chooser, Pick
from ray_slots.policy.scheduling.offers import Offers, SlotOffer
from ray_slots.policy.scheduling.tenants import ForeignNode, OwnNode, Tenant
from ray_slots.policy.scheduling.waiters import Waiter

_SHOWN = 4
_SLOT_KEYS = {"CPU": "cpus", "memory": "memory"}  # By Ray's resource.
_NEVER = "no slot could ever serve it"


def held(waiter: Waiter, picks: Sequence[Pick], chooser: Chooser, now: float) -> str:
    """For work that has been given GPUs which are not yet free."""
    slots = ", ".join(pick.offer.slot.name for pick in picks[:_SHOWN])
    when = "after the present turn" if any(pick.free_at > now for pick in picks) else "next"
    tenants = [_describe(tenant, waiter, chooser) for pick in picks for tenant in pick.tenants]
    return f"it gets {slots} {when}: {_listed(tenants, len(tenants)) or 'that is cooling'}"


def blocked(waiter: Waiter, offers: Offers, chooser: Chooser) -> str:
    """For work that can have no GPUs just now."""
    parts = waiter.layouts[-1].parts
    options = offers.fitting(parts[0])
    if not options:
        return "only a running node has what it asks for, and that is busy"
    width = min(offer.width for offer in options)
    narrowest = {offer.slot.name: offer for offer in options if offer.width == width}
    causes: list[str] = []
    for offer in narrowest.values():
        if cause := _why_not(waiter, offer, chooser):
            causes.append(cause)
        if len(causes) > _SHOWN:
            break
    causes = list(dict.fromkeys(causes))
    text = _listed(causes, len(narrowest) if len(causes) > _SHOWN else 0)
    text = text or "there are too few slots"
    if len(parts) > 1:
        return f"it needs all of its nodes at once; {text}"
    if all(waiter.would_lose(offer.capacity) for offer in narrowest.values()):
        return f"it is behind narrower tasks, which Ray starts first; {text}"
    return text


def _why_not(waiter: Waiter, offer: SlotOffer, chooser: Chooser) -> str:
    slot = offer.slot
    for gpu in slot.gpus if slot.takes_any else ():
        if obstacle := chooser.gpu_obstacle(slot.host, gpu):
            return f"{slot_name_for(slot.host, (gpu,))} {obstacle}"
    obstacle = chooser.obstacle(offer.shaped(slot.usual_shape()))
    return f"{slot.name} {obstacle}" if obstacle else in_the_way(waiter, offer, chooser)


def in_the_way(waiter: Waiter, offer: SlotOffer, chooser: Chooser) -> str:
    """The tenant of that slot's GPUs who is least likely to give way. Empty if there is none."""

    def firmness(tenant: Tenant) -> tuple[bool, bool, bool]:
        is_overdue = chooser.turns.is_overdue(tenant, waiter)
        return is_overdue, bool(tenant.kept_by), tenant.use is Use.BUSY

    worst = max(chooser.tenants_of(offer.slot.name), key=firmness, default=None)
    return _describe(worst, waiter, chooser) if worst else ""


def _listed(items: Sequence[str], total: int) -> str:
    more = [f"and {total - _SHOWN} more"] if total > _SHOWN else []
    return "; ".join([*items[:_SHOWN], *more])


def _describe(tenant: Tenant, waiter: Waiter, chooser: Chooser) -> str:
    doing = _doing(tenant, waiter, chooser)
    if isinstance(tenant, ForeignNode):
        return f"{tenant.who} has GPU {tenant.gpus[0]} and {doing}"
    assert isinstance(tenant, OwnNode)
    return f"the {tenant.type} node on {tenant.slot} {doing}"


def _doing(tenant: Tenant, waiter: Waiter, chooser: Chooser) -> str:
    if tenant.kept_by:
        return tenant.kept_by
    if chooser.turns.is_overdue(tenant, waiter):
        return "was asked to give way, and has work that has not ended"
    if isinstance(tenant, OwnNode) and tenant.is_spare:
        return "has GPUs that its work does not use"
    if tenant.use is Use.GOING:
        return "is finishing its work"
    if tenant.activity is Activity.STARTING:
        return "is starting"
    if isinstance(tenant, OwnNode) and tenant.jobs:
        return "has a job"
    return "is idle" if chooser.draft.is_idle(tenant) else "is busy"


def hopeless(waiter: Waiter, offers: Offers, running: Sequence[Capacity]) -> str | None:
    """For work that only a change to the file could help. `running` includes the head."""
    label = waiter.demand.same_label
    if label and not offers.label_values(label):
        return f"{_NEVER}: no slot has the label {label}; give it to the workers' `ray start`"
    for bundle in dict.fromkeys(waiter.layouts[-1].parts):
        fits_a_node = any(fitting.fits(bundle, total) for total in running)
        if not (offers.fitting_by_host(bundle) or fits_a_node):
            return f"{_NEVER}: {_remedy(bundle, offers)}"
    gpus = sum(map(len, offers.gpus_by_host.values()))
    if waiter.gpus > gpus:
        return f"{_NEVER}: the cluster has only {gpus} GPUs; ask for fewer, or add a host"
    return None


def _remedy(bundle: Bundle, offers: Offers) -> str:
    def missing(offer: SlotOffer) -> list[str]:
        return fitting.lacking(bundle, offer.grown_for(bundle).capacity.resources)

    listed = (offer for offer in offers.all if offer.is_counted)
    wide_enough = [offer for offer in listed if "GPU" not in missing(offer)]
    if not wide_enough:
        return _wider_slot(bundle, offers)
    nearest = min(wide_enough, key=lambda offer: (len(missing(offer)), offer.width))
    if not missing(nearest):
        return "no slot has the labels that it selects; `ray-slots check --json` lists each type's"
    resource = missing(nearest)[0]
    amount = dict(bundle.resources)[resource]
    if resource in _SLOT_KEYS:
        line = f"{_SLOT_KEYS[resource]}: {math.ceil(amount)}"
        return f"no slot has that much; add `{line}` to every entry of the type {nearest.type}"
    if resource.startswith(("node:", "accelerator_type:")):
        return f"no slot that is wide enough has {resource}"
    if bundle.gpus > 1 and any(offer.type == resource for offer in offers.all):
        return f"a {resource} node has fewer GPUs; ask for the type {nearest.type}, or for none"
    line = f"available_node_types: {{{nearest.type}: {{resources: {{{resource!r}: {amount:g}}}}}}}"
    return f"no slot that is wide enough has {resource!r}; name a type, or add `{line}`"


def _wider_slot(bundle: Bundle, offers: Offers) -> str:
    width = math.ceil(bundle.gpus)
    host, gpus = max(offers.gpus_by_host.items(), key=lambda item: len(item[1]), default=("", []))
    if len(gpus) < width:
        return (
            f"no host has over {len(gpus)} GPUs in its slots; ask for fewer, or for a placement"
            " group of several bundles"
        )
    known = {"GPU", *_SLOT_KEYS, *(offer.type for offer in offers.all)}
    unknown = [name for name, _ in bundle.resources if name not in known]
    could_be_types = [name for name in unknown if re.fullmatch(r"[\w-]+", name)]
    node_type = could_be_types[0] if could_be_types else f"{offers.all[0].type}-{width}"
    whole_slots = ", ".join(gpus[: len(gpus) - len(gpus) % width])
    if any(offer.slot.takes_any and offer.slot.host == host for offer in offers.all):
        return f"no {width} GPUs of one model are joined; ask for fewer, or for several bundles"
    line = f"- {{gpus: [{whole_slots}], gpus_per_slot: {width}, types: {node_type}}}"
    return f"none has {width} GPUs; add `{line}` to provider.hosts.{host}.slots"

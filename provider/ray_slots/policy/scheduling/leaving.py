"""The nodes that give way for other reasons than this cluster's waiting work."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ray_slots.model.demand import Activity
from ray_slots.model.sharing import Use
from ray_slots.policy.scheduling.choosing import Chooser
from ray_slots.policy.scheduling.decision import Decision, GiveWay, GpuHold
from ray_slots.policy.scheduling.fairness import Neighbours
from ray_slots.policy.scheduling.offers import Offers
from ray_slots.policy.scheduling.tenants import OwnNode, Tenant

_LOWER_LIMIT = "a lower `max_workers`"


def order_for(node: OwnNode, to: str) -> GiveWay:
    return GiveWay(node.node_id, f"it gave way to {to}", node.keeps_without)


def for_claims(
    decision: Decision,
    tenants: Mapping[str, Tenant],
    neighbours: Neighbours,
    chooser: Chooser,
    now: float,
) -> None:
    """Those whose GPUs another cluster has claimed. `tenants` are by GPU."""
    for gpu, claimant in neighbours.claimants.items():
        decision.holds[gpu] = GpuHold(claimant.who)
        node = tenants.get(gpu)
        if not isinstance(node, OwnNode) or node.kept_by or node.id in chooser.draft.leaving:
            continue
        if node.use is not Use.GOING and not _may_leave(node, chooser):
            continue
        decision.awaited_nodes.add(node.node_id)
        if node.use is Use.BUSY and now < neighbours.gives_way_at(node, claimant, now):
            continue
        chooser.displace(node)
        decision.give_way.append(order_for(node, claimant.who))


def for_limits(
    decision: Decision, nodes: Sequence[OwnNode], offers: Offers, chooser: Chooser
) -> None:
    """Those above a `max_workers` that has been lowered: the idle first, and then the newest."""
    draft = chooser.draft
    if not any(map(draft.is_over_limit, draft.counts)):
        return
    # A node that the file no longer has a slot for is being drained, and needs no successor.
    for node in nodes:
        if (node.slot, node.type) not in offers.by_slot_and_type:
            chooser.displace(node)
    for node in sorted(nodes, key=lambda node: (node.use is not Use.IDLE, -node.up_at)):
        is_one_too_many = node.is_counted and draft.is_over_limit(node.type)
        if is_one_too_many and draft.is_staying(node) and _may_leave(node, chooser):
            chooser.displace(node)
            decision.holds.update(dict.fromkeys(node.gpus, GpuHold(_LOWER_LIMIT)))
            decision.give_way.append(order_for(node, _LOWER_LIMIT))


def when_done(decision: Decision, nodes: Sequence[OwnNode], chooser: Chooser) -> None:
    """Those that have handed on some GPUs. To Ray their placeholders are work, so they would
    never time out."""
    for node in nodes:
        if node.has_placeholders and chooser.draft.is_idle(node):
            decision.give_way.append(GiveWay(node.node_id, "it no longer uses a GPU", keeps=0))


def _may_leave(node: OwnNode, chooser: Chooser) -> bool:
    is_starting = node.activity is Activity.STARTING
    return not (node.kept_by or is_starting or chooser.draft.is_minimum(node))

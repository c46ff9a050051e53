"""What one round has handed out so far."""

from __future__ import annotations

import collections
import copy
from collections.abc import Sequence
from dataclasses import dataclass, field

from ray_slots.model.demand import Bundle, Capacity, Limits
from ray_slots.model.sharing import Use
from ray_slots.policy.scheduling import fitting
from ray_slots.policy.scheduling.decision import GpuHold
from ray_slots.policy.scheduling.tenants import OwnNode, Tenant


@dataclass
class Draft:
    """A group that does not get all of its GPUs goes back to a copy from before it."""

    limits: Limits
    # By a node's id, or by the name of a slot that has been picked for a new one.
    unused: dict[str, Capacity]
    counts: collections.Counter[str]  # By type: the nodes that stay, or are to come.
    holds: dict[str, GpuHold] = field(default_factory=dict)  # By GPU.
    needed: set[str] = field(default_factory=set)  # The nodes that work is coming to.
    needed_for_gpus: set[str] = field(default_factory=set)  # Not just for their CPUs.
    only_reserved: set[str] = field(default_factory=set)  # Of those, for `request_resources`.
    leaving: set[str] = field(default_factory=set)  # The tenants that are to give way.

    def copy(self) -> Draft:
        return Draft(**{name: copy.copy(value) for name, value in vars(self).items()})

    def assign(self, bundle: Bundle, node: str, count: int = 1) -> None:
        self.unused[node] = fitting.remainder(self.unused[node], bundle, count)
        self.needed.add(node)
        if bundle.uses_the_slot or "GPU" not in self.unused[node].resources:
            self.needed_for_gpus.add(node)

    def first_fit(self, bundle: Bundle, nodes: Sequence[str]) -> str | None:
        for node in nodes:
            if node in self.unused and fitting.fits(bundle, self.unused[node]):
                return node
        return None

    def displace(self, tenant: Tenant) -> None:
        if isinstance(tenant, OwnNode) and self._counts(tenant):
            self.counts[tenant.type] -= 1
        self.leaving.add(tenant.id)
        if isinstance(tenant, OwnNode):
            self.unused.pop(tenant.node_id, None)

    def _counts(self, node: OwnNode) -> bool:
        return node.is_counted and not node.is_spare and self.is_staying(node)

    def is_staying(self, tenant: Tenant) -> bool:
        return tenant.use is not Use.GOING and tenant.id not in self.leaving

    def is_idle(self, tenant: Tenant) -> bool:
        is_needed = isinstance(tenant, OwnNode) and tenant.node_id in self.needed_for_gpus
        return tenant.use in (Use.IDLE, Use.SPARE) and not is_needed

    def is_minimum(self, node: OwnNode) -> bool:
        least = self.limits.least.get(node.type, 0)
        return node.is_counted and least > 0 and self.counts[node.type] <= least

    def is_over_limit(self, node_type: str) -> bool:
        """As after `max_workers` has been lowered."""
        limits = self.limits
        return self.counts[node_type] > limits.of(node_type) or self.counts.total() > limits.total

    def is_near_limit(self, node_type: str) -> bool:
        """Whether the next node of some type may be one too many."""
        kept = sum(self.limits.least.values())
        is_cluster_full = self.counts.total() + kept >= self.limits.total
        return is_cluster_full or self.counts[node_type] >= self.limits.of(node_type)

    def limit_against(self, node_type: str, replaced: Sequence[Tenant]) -> str | None:
        """Why the counts of nodes forbid a new one in the place of these."""
        limits = self.limits
        after = self.counts.copy()
        after[node_type] += 1
        for node in (tenant for tenant in replaced if isinstance(tenant, OwnNode)):
            if node.is_spare and self.is_staying(node) and self.is_minimum(node):
                return f"has a node that the `min_workers` of {node.type} keeps"
            after[node.type] -= self._counts(node)
        for name, least in limits.least.items():
            if after[name] < min(least, self.counts[name]):
                return f"has a node that the `min_workers` of {name} keeps"
        if after[node_type] > max(limits.of(node_type), self.counts[node_type]):
            return f"is past the `max_workers` of {node_type}; raise it"
        total = sum(max(after[name], limits.least.get(name, 0)) for name in limits.most)
        return "is past `max_workers`; raise it" if total > limits.total else None

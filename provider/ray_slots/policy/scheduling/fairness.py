"""Between clusters: whose claim on a GPU stands, and who may take a busy GPU from whom."""

from __future__ import annotations

import collections
from collections.abc import Container, Mapping
from typing import NamedTuple

from ray_slots.model.nodes import gpu_key
from ray_slots.model.sharing import Notice, Use
from ray_slots.policy.scheduling import patience
from ray_slots.policy.scheduling.observation import Observation, SchedulerMemory
from ray_slots.policy.scheduling.tenants import ForeignNode, OwnNode, Tenant

_LONGEST_TURN = 10  # In turns, however unequal the shares.
_ROUNDING = 1e-9


class Standing(NamedTuple):
    """One cluster's part of the GPUs that two clusters could use."""

    gpus: int
    share: float

    def plus(self, gpus: int) -> Standing:
        return Standing(self.gpus + gpus, self.share)

    def is_at_most(self, other: Standing) -> bool:
        return self.gpus * other.share <= other.gpus * self.share + _ROUNDING


class GpuClaim(NamedTuple):
    gpu: str
    stamp_ms: int
    notice: Notice


class Neighbours:
    """The other clusters, as their notices show them. Making one brings `memory` up to date."""

    def __init__(
        self,
        observed: Observation,
        tenants: Mapping[str, Tenant],
        memory: SchedulerMemory,
        now: float,
    ) -> None:
        """`tenants` are by GPU."""
        self._party = observed.party
        self._share = observed.share
        self._tenants = tenants
        self._gpus_by_party: dict[str, list[str]] = collections.defaultdict(list)
        claims = []
        waiting_since = {}
        for host, snapshot in observed.shared_hosts.items():
            for notice in snapshot.notices:
                if notice.party == self._party:
                    continue
                if notice.wanted:
                    waiting_since[notice.party] = memory.others_waiting_since.get(notice.party, now)
                for note in notice.gpus:
                    gpu = gpu_key(host, note.gpu)
                    self._gpus_by_party[notice.party].append(gpu)
                    if note.claimed_ms:
                        claims.append(GpuClaim(gpu, note.claimed_ms, notice))
        memory.others_waiting_since = waiting_since
        # By GPU: the cluster that is before us in line for it.
        self.claimants = self._earliest(self._believed(claims, memory, now), memory)

    def _believed(
        self, claims: list[GpuClaim], memory: SchedulerMemory, now: float
    ) -> list[GpuClaim]:
        """A true claim on an empty GPU is taken up, or dropped, within its maker's patience."""
        believed_until = {}
        believed = []
        for claim in claims:
            party = claim.notice.party
            key = claim.gpu, party, claim.stamp_ms
            if key in memory.believed_until:
                believed_until[key] = memory.believed_until[key]
            elif claim.gpu not in self._tenants:
                waited_s = now - memory.others_waiting_since.get(party, now)
                believed_until[key] = now + 2 * max(patience.LEAST_S, waited_s)
            if now <= believed_until.get(key, now):
                believed.append(claim)
        memory.believed_until = believed_until
        return believed

    def _earliest(self, claims: list[GpuClaim], memory: SchedulerMemory) -> dict[str, Notice]:
        """Every cluster works out the same order: by the claim's time, and then by the party."""
        first = {gpu: (stamp_ms, self._party) for gpu, stamp_ms in memory.claims.items()}
        claimants = {}
        for claim in claims:
            order = claim.stamp_ms, claim.notice.party
            if order <= first.get(claim.gpu, order):
                first[claim.gpu] = order
                claimants[claim.gpu] = claim.notice
        return claimants

    def standings(self, other: Notice, held_gpus: Container[str]) -> tuple[Standing, Standing]:
        """Ours and theirs, once all claims are met and we have the GPUs that we hold."""
        owners = [self._next_owner(gpu, held_gpus) for gpu in self._gpus_by_party[other.party]]
        ours = Standing(owners.count(self._party), self._share)
        theirs = Standing(owners.count(other.party), other.share)
        return ours, theirs

    def _next_owner(self, gpu: str, held_gpus: Container[str]) -> str | None:
        if gpu in self.claimants:
            return self.claimants[gpu].party
        if gpu in held_gpus:
            return self._party
        tenant = self._tenants.get(gpu)
        if not tenant or tenant.use is Use.GOING:
            return None
        if isinstance(tenant, ForeignNode):
            return tenant.notice.party if tenant.notice else None
        return self._party

    def gives_way_at(self, node: OwnNode, claimant: Notice, now: float) -> float:
        """For a busy node of ours."""
        ours, theirs = self.standings(claimant, held_gpus=())
        if theirs.is_at_most(ours):
            return now
        turns = min(max(1, self._share / claimant.share), _LONGEST_TURN)
        return node.up_at + turns * node.turn_s

"""Between clusters: whose claim on a GPU stands, and who may take a busy GPU from whom."""

from __future__ import annotations

import collections
from collections.abc import Mapping

from ray_slots.model.sharing import Notice, Use
from ray_slots.policy.scheduling.observed import Observation, SchedulerMemory
from ray_slots.policy.scheduling.tenants import Tenant

TURN_S = 10.0
PATIENCE_S = 60.0  # The least for which GPUs stand empty while a group waits for the rest.
_LONGEST_TURN = 10  # In turns, however unequal the shares.


def is_fair(takers: int, takers_share: float, givers: int, givers_share: float) -> bool:
    """Whether the taker then has no more GPUs than the giver, by their shares."""
    return takers * givers_share <= givers * takers_share + 1e-9


class Neighbours:
    def __init__(
        self, observed: Observation, on: Mapping[str, Tenant], memory: SchedulerMemory, now: float
    ) -> None:
        self.claims: dict[str, Notice] = {}  # By GPU: who is before us in line for it.
        self._party, self._share, self._on = observed.party, observed.share, on
        self._contested: dict[str, list[str]] = collections.defaultdict(list)  # By party.
        notices = [
            (host, notice)
            for host, snapshot in observed.shared.items()
            for notice in snapshot.notices
            if notice.party != observed.party
        ]
        waiting = [notice.party for _, notice in notices if notice.wanted]
        memory.heard_at = {each: memory.heard_at.get(each, now) for each in waiting}
        first = {gpu: (stamp, observed.party) for gpu, stamp in memory.claims.items()}
        before, memory.honoured = memory.honoured, {}
        for host, notice in notices:
            for note in notice.gpus:
                self._contested[notice.party].append(gpu := f"{host}/{note.gpu}")
                if not note.claimed_ms:
                    continue
                # A true claim is taken up, or dropped, within its maker's patience.
                key, waited = (gpu, notice.party, note.claimed_ms), memory.heard_at
                if key in before or gpu not in on:
                    patience_s = max(PATIENCE_S, now - waited.get(notice.party, now))
                    memory.honoured[key] = before.get(key, now + 2 * patience_s)
                order = note.claimed_ms, notice.party
                if now <= memory.honoured.get(key, now) and order <= first.get(gpu, order):
                    first[gpu], self.claims[gpu] = order, notice

    def _owner(self, gpu: str, held: Mapping[str, object]) -> str | None:
        """Who will have it once all claims are met."""
        if gpu in self.claims:
            return self.claims[gpu].party
        if gpu in held:
            return self._party
        tenant = self._on.get(gpu)
        if not tenant or tenant.use is Use.GOING:
            return None
        if tenant.notice:
            return tenant.notice.party
        return None if tenant.who else self._party

    def counts(self, other: Notice, held: Mapping[str, object]) -> tuple[int, int]:
        """Ours and theirs, of the GPUs that both could use."""
        owners = [self._owner(gpu, held) for gpu in self._contested[other.party]]
        return owners.count(self._party), owners.count(other.party)

    def gives_way_at(self, tenant: Tenant, claimant: Notice, now: float) -> float:
        """For a busy node of ours."""
        ours, theirs = self.counts(claimant, {})
        if is_fair(theirs, claimant.share, ours, self._share):
            return now
        return tenant.up_at + TURN_S * min(max(1, self._share / claimant.share), _LONGEST_TURN)

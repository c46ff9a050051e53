"""What this cluster and the host's others tell each other: who holds, who waits, who has used."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

from ray_slots.host.agent.machine import Census, Machine
from ray_slots.host.state import usage
from ray_slots.model.sharing import Holding, Notice, Spent
from ray_slots.model.spec import HostSettings
from ray_slots.protocol import notices
from ray_slots.protocol.codec import digest
from ray_slots.system.users import user_name


class Board:
    def __init__(
        self, settings: HostSettings, machine: Machine, locks: Callable[[], dict[str, str]]
    ) -> None:
        """`locks` gives the names of the locks of this cluster's GPUs."""
        self._settings, self._machine, self._locks = settings, machine, locks
        self._poster = machine.runtime.token(4)
        self._posting = machine.runtime.lock()

    def _gpus(self) -> dict[str, str]:
        return {lock: gpu for gpu, lock in self._locks().items()}

    def read(
        self, census: Census, own: Collection[str]
    ) -> tuple[tuple[Holding, ...], tuple[Notice, ...]]:
        """`own` has the scopes of this cluster's slots."""
        gpus = self._gpus()
        holdings = tuple(
            Holding(
                gpu=gpu,
                user=owner.user,
                cluster=owner.cluster,
                since=owner.since,
                is_ours=owner.slot_scope in own,
                is_tied=lock in census.near,
            )
            for lock, gpu in gpus.items()
            if (owner := census.holders.get(lock) or census.near.get(lock))
        )
        return holdings, notices.read(census.notices, gpus, self._machine.runtime.now())

    def post(self, notice: Notice | None) -> None:
        names: Collection[str] = ()
        if notice:
            signed = replace(notice, user=user_name(), cluster=self._settings.cluster)
            names = notices.write(signed, self._poster, self._locks(), self._machine.runtime.now())
        with self._posting:
            self._machine.post(names)

    def record_usage(self, run: str, spent: Sequence[Spent]) -> None:
        name = f"{run}-{digest(self._settings.name)[:6]}"  # Two hosts may be one machine.
        usage.record(self._machine.usage_stem(), self._settings.cluster, name, spent, self._locks())

    def usage(self, first_hour: int) -> tuple[Spent, ...]:
        return usage.read(self._machine.usage_stem(), first_hour, self._gpus())

"""GPUs, and NVML as `host.devices.nvml` presents it."""

from dataclasses import dataclass, field

from ray_slots.host.devices.nvml import NoAnswer, Xid
from ray_slots.model.hardware import Gpu, GpuProcess


@dataclass(eq=False)
class Card:
    index: int
    uuid: str
    name: str | None = None
    nvlinks: tuple = ()
    users: list = field(default_factory=list)  # Nodes that have a process on it.
    has_stranger: bool = False
    is_lost: bool = False
    ecc_errors: int = 0
    recovery_action: int | None = None
    stalled_until: float = 0
    faulty_until: float = 0  # The truth, against which evictions are judged.
    xids: list = field(default_factory=list)


class SimulatedNvml:
    def __init__(self, cards, process, patient):
        self._cards, self._process = cards, process
        self._deadline_s = 30 if patient else 5
        self._xids_seen = None

    def count(self):
        return len(self._cards)

    def _answers(self, card):
        if (left_s := card.stalled_until - self._process.now()) > 0:
            self._process.sleep(min(left_s, self._deadline_s))
        return left_s < self._deadline_s

    def read(self, index, topology=False):
        card = self._cards[index]
        if not self._answers(card):
            now = self._process.now()
            return Gpu(index, failure="did not answer", failure_kind="silent", read_at=now)
        now = self._process.now()
        if card.is_lost:
            return Gpu(index, failure="is lost", read_at=now)
        processes = (GpuProcess(1),) * (card.has_stranger or bool(card.users))
        health = {"ecc_errors": card.ecc_errors, "recovery_action": card.recovery_action or None}
        wiring = {"bus": f"bus-{index}", "nvlinks": card.nvlinks}
        return Gpu(
            index, card.uuid, card.name, **health, **wiring, processes=processes, read_at=now
        )

    def await_xid(self, indices, wait_s):
        if not all(self._answers(self._cards[index]) for index in indices):
            raise NoAnswer("did not answer", "silent")
        if self._xids_seen is None:  # The real reader also subscribes at its first wait.
            self._xids_seen = [len(card.xids) for card in self._cards]
        self._process.sleep(wait_s)
        for index in indices:
            if xids := self._cards[index].xids[self._xids_seen[index] :]:
                self._xids_seen[index] += 1
                return Xid(index, xids[0], None)
        return None

    def prepare(self):
        """There is no reader process to start, nor to end."""

    def let_go(self, indices):
        pass

    def close(self):
        pass

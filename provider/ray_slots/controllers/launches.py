"""The scheduler's promises, on their way through Ray's autoscaler to `create_node`."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Mapping

from ray_slots.model.nodes import gpu_key, host_of
from ray_slots.policy.scheduling.decision import Decision, GpuHold, Promise
from ray_slots.system.runtime import Runtime


def _rounded(resources: Mapping[str, float]) -> dict[str, float]:
    return {name: round(amount, 4) for name, amount in resources.items() if amount}


class Launches:
    """Three threads meet here: the scheduler's, Ray's tick, and Ray's call of `create_node`.

    Each round replaces the promises of the last, so one that Ray drops is simply made again.
    """

    def __init__(self, runtime: Runtime) -> None:
        # A round holds this from looking at the slots to `promise`, and `create_node` from `take`
        # to having its slots. So no promise is ever for work that already has its node.
        self.lock = runtime.lock()
        self._decision: Decision | None = None
        self._promises: list[Promise] = []
        self._asked: Counter[str] = Counter()  # By type: Ray has yet to call `create_node`.
        self._announced: dict[str, Promise] = {}  # By slot: those that Ray was told of.
        self._has_news = runtime.event()

    @property
    def holds(self) -> Mapping[str, GpuHold]:
        """By GPU, as the scheduler last decided."""
        return self._decision.holds if self._decision else {}

    # For the scheduler, with the lock held.

    def promise(self, decision: Decision) -> None:
        is_news = not set(decision.promises) <= set(self._promises)
        self._decision = decision
        self._promises = list(decision.promises)
        if is_news:
            self._has_news.set()

    # For Ray's tick.

    def sleep(self, seconds: float) -> None:
        """Until the next tick is due, or there is something to launch."""
        self._has_news.wait(seconds)
        self._has_news.clear()

    def to_launch(self, unallocated: Counter[str]) -> Counter[str]:
        with self.lock:
            self._asked &= unallocated  # Ray ignores its scheduler until the head is up.
            launches = Counter(promise.type for promise in self._promises) - self._asked
            self._asked += launches
            self._announced.update({promise.slot: promise for promise in self._promises})
        return launches

    def is_needed(self, node_id: str) -> bool:
        return self._decision is None or node_id not in self._decision.unneeded_nodes

    def is_hopeless(self, resources: dict[str, float]) -> bool:
        waits = self._decision.waits.values() if self._decision else ()
        hopeless = (wait.resources for wait in waits if not wait.can_be_served)
        return _rounded(resources) in map(_rounded, hopeless)

    # For `create_node`, with the lock held.

    def take(self, node_type: str, count: int) -> list[Promise]:
        """If the work has gone since Ray's tick, a node still starts as it was promised. Any
        other slot of the type could have more GPUs than were ever wanted."""
        self._asked -= Counter({node_type: count})
        dropped = [
            promise
            for promise in reversed(self._announced.values())
            if promise not in self._promises and not self._is_held(promise)
        ]
        of_type = (promise for promise in [*self._promises, *dropped] if promise.type == node_type)
        taken = list(itertools.islice(of_type, count))
        self._promises = [promise for promise in self._promises if promise not in taken]
        for slot, promise in list(self._announced.items()):
            if promise in taken or (promise.type == node_type and not self._asked[node_type]):
                del self._announced[slot]
        return taken

    def _is_held(self, promise: Promise) -> bool:
        gpus = promise.shape.gpus if promise.shape else ()
        return any(gpu_key(host_of(promise.slot), gpu) in self.holds for gpu in gpus)

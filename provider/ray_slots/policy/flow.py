"""One pipeline's runs: which may go on to a step, so that little waits between the steps."""

from __future__ import annotations

import collections
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace

from ray_slots.model.door import DoorStage, LaneCounts
from ray_slots.model.spec import Pipeline
from ray_slots.policy.dispatch import Lane

MOST_RUNS = 1000
_MOST_BETWEEN, _MOST_BYTES_BETWEEN = 32, 8 * 2**30
_UNTIL_A_SIZE_IS_KNOWN = 4


def _at_once(stage: DoorStage) -> int:
    return stage.concurrency * sum(backend.is_open for backend in stage.backends)


def bottleneck(stages: Sequence[DoorStage]) -> str | None:
    """The step that can finish fewest runs a second, once all have been measured."""
    per_second = {
        stage.name: max(stage.concurrency, _at_once(stage)) / stage.service_s
        for stage in stages
        if stage.service_s
    }
    is_known = all(stage.name in per_second for stage in stages)
    return min(per_second, key=per_second.__getitem__) if is_known else None


def take_counts(
    lanes: Mapping[str, Lane], flows: Iterable[Flow], now: float
) -> dict[str, LaneCounts]:
    """By stage, with the runs that are on their way to it."""
    counts = {name: lane.take_counts(now) for name, lane in lanes.items()}
    for flow in flows:
        for step, name in enumerate(flow.pipeline.steps):
            own = counts[name]
            nearest = min(filter(None, [own.steps_before, flow.steps_before(step)]), default=None)
            held_back = own.held_back + flow.held_back(step)
            counts[name] = replace(own, held_back=held_back, steps_before=nearest)
    return counts


class Flow:
    """Steps go by their position. A run is let into one only if there is room for its reply."""

    def __init__(self, name: str, pipeline: Pipeline, lanes: Mapping[str, Lane]) -> None:
        self.name = name
        self.pipeline = pipeline
        self.lanes = [lanes[stage] for stage in pipeline.steps]
        steps = len(self.lanes)
        self.runs: dict[Hashable, int] = {}  # The step that each is at, or waits to be let into.
        self._outside: list[dict[Hashable, None]] = [{} for _ in range(steps)]  # In their order.
        self._let_in: list[set[Hashable]] = [
            set() for _ in range(steps)
        ]  # Until the next has ended.
        self._counts: collections.Counter[int] = collections.Counter()
        self._sizes: dict[int, int] = {}  # Of each step's last reply.

    @property
    def is_open(self) -> bool:
        return all(lane.is_open for lane in self.lanes)

    def reach(self, run: Hashable, step: int) -> None:
        """It may come to a step again. `advance` says when it is let in."""
        if run in self.runs:
            self._counts[self.runs[run]] -= 1
        else:
            for lane in self.lanes:
                lane.expect()
        self.runs[run] = step
        self._counts[step] += 1
        for other, let_in in enumerate(self._let_in):
            if other != step - 1:
                let_in.discard(run)
        self._outside[step][run] = None

    def note_reply(self, step: int, size: int) -> None:
        self._sizes[step] = size

    def leave(self, run: Hashable) -> None:
        step = self.runs.pop(run)
        self._counts[step] -= 1
        self._outside[step].pop(run, None)
        for let_in in self._let_in:
            let_in.discard(run)

    def advance(self) -> list[Hashable]:
        """The runs that are let into their step now."""
        admitted = []
        for step, outside in enumerate(self._outside):
            is_last = step == len(self.lanes) - 1
            while outside and (is_last or len(self._let_in[step]) < self._room(step)):
                run = next(iter(outside))
                del outside[run]
                self._let_in[step].add(run)
                admitted.append(run)
        return admitted

    def _room(self, step: int) -> int:
        if step not in self._sizes:
            return _UNTIL_A_SIZE_IS_KNOWN
        fitting = _MOST_BYTES_BETWEEN // max(1, self._sizes[step])
        most = _MOST_BETWEEN + sum(_at_once(lane.stage) for lane in self.lanes[step : step + 2])
        return max(1, min(fitting, most))

    def held_back(self, step: int) -> int:
        return len(self._outside[step])

    def steps_before(self, step: int) -> int | None:
        """That the nearest run has yet to pass. None if no run is on its way there."""
        earlier = (step - other for other in reversed(range(step)) if self._counts[other])
        return 1 if self._outside[step] else next(earlier, None)

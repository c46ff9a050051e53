"""`make simulate-day`: a day's requests to ten models on four GPUs, beside two other rules."""

import argparse
import bisect
import collections
import heapq
import itertools
import math
import random
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from testbed.simulator.serving import serving
from testbed.simulator.stages import STOP_S, stage

MODELS, GPUS, AT_ONCE = [f"m{number}" for number in range(10)], 4, 64
_BURSTS_AN_HOUR, _REQUESTS_A_BURST, _GAP_S = 20, 10, 15
_HOUR_S = 3600


class Asked(NamedTuple):
    at: float
    model: str
    seconds: float


class Result(NamedTuple):
    waits: list
    loads: int


def trace(seed, hours):
    """Each model's start time, and the requests. The nth model has 1/n of the first's bursts."""
    chance = random.Random(seed)
    start_s = {model: 20 * 10 ** chance.random() for model in MODELS}
    weights = [1 / rank for rank in range(1, len(MODELS) + 1)]
    asked, began = [], 0
    while (began := began + chance.expovariate(2 * _BURSTS_AN_HOUR / _HOUR_S)) < hours * _HOUR_S:
        daylight = 0.5 + 0.4 * math.sin(2 * math.pi * began / (24 * _HOUR_S))
        if chance.random() < daylight:
            (model,), at = chance.choices(MODELS, weights), began
            for _ in range(math.ceil(chance.expovariate(1 / _REQUESTS_A_BURST))):
                asked.append(Asked(at, model, chance.uniform(1, 9)))
                at += chance.expovariate(1 / _GAP_S)
    return start_s, sorted(asked)


@dataclass
class _Gpu:
    model: str = ""
    ready_at: float = -math.inf
    used_until: float = -math.inf
    running: list = field(default_factory=list)


def _order(card, at, worth):
    return max(at, card.used_until), worth(card.model, at) if card.model else 0, card.used_until


def least_recently_used(start_s, asked, gpus=GPUS, worth=lambda model, at: 0):
    """First come, first served. A request to a loaded model waits for no other model's load.

    Of the idle models, that of the least `worth` is unloaded.
    """
    cards, waits, loads = [_Gpu() for _ in range(gpus)], [], 0
    for at, model, seconds in asked:
        if not (gpu := next((card for card in cards if card.model == model), None)):
            gpu = min(cards, key=lambda card: _order(card, at, worth))
            gpu.model, gpu.running = model, [0] * AT_ONCE
            gpu.ready_at = max(at, gpu.used_until) + STOP_S + start_s[model]
            loads += 1
        began = max(at, gpu.ready_at, gpu.running[0])
        heapq.heapreplace(gpu.running, began + seconds)
        gpu.used_until = max(gpu.used_until, began + seconds)
        waits.append(began - at)
    return Result(waits, loads)


def foreseeing(start_s, asked):
    """For comparison only: it knows when each model will next be asked."""
    times = {model: [r.at for r in asked if r.model == model] + [math.inf] for model in MODELS}

    def worth(model, at):
        return start_s[model] ** 1.5 / (times[model][bisect.bisect(times[model], at)] - at)

    return least_recently_used(start_s, asked, worth=worth)


def fixed(start_s, asked):
    """Each model has one GPU. The assignment is the best of several, chosen with hindsight."""
    counts = collections.Counter(request.model for request in asked)
    by_cost = sorted(MODELS, key=lambda model: -counts[model] * start_s[model])
    results = []
    for alone in range(GPUS):
        shared = itertools.cycle([*range(alone, GPUS), *reversed(range(alone, GPUS))])
        place = {model: n if n < alone else next(shared) for n, model in enumerate(by_cost)}
        parts = [
            least_recently_used(start_s, [r for r in asked if place[r.model] == gpu], gpus=1)
            for gpu in range(GPUS)
        ]
        waits = [wait for part in parts for wait in part.waits]
        results.append(Result(waits, sum(part.loads for part in parts)))
    return min(results, key=lambda result: sum(result.waits))


def ours(start_s, asked, seed):
    """The real door's lanes, the real pool and the real scheduler."""
    with serving([stage(model) for model in MODELS], [["worker"]] * GPUS, seed, round_s=4) as world:
        world.stages.start_s.update(start_s)
        world.stages.at_once.update(dict.fromkeys(MODELS, AT_ONCE))
        world.run(10)
        zero, requests = world.clock.now, world.door.requests
        for at, model, seconds in asked:
            world.run(max(0, zero + at - world.clock.now))
            world.door.request(model, seconds)
        while not all(request.outcome for request in requests):
            world.run(60)
    assert {request.outcome for request in requests} == {"200"}
    waits = [request.began_at - request.came_at for request in requests]
    return Result(waits, world.stages.starts.total())


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, action="append")
    parser.add_argument("--hours", type=float, default=24)
    options = parser.parse_args()
    for seed in options.seed or [100]:
        start_s, asked = trace(seed, options.hours)
        results = {
            "ray-slots": ours(start_s, asked, seed),
            "least recently used": least_recently_used(start_s, asked),
            "fixed assignment": fixed(start_s, asked),
            "knowing the future": foreseeing(start_s, asked),
        }
        print(f"Seed {seed}, {len(asked)} requests")
        for name, (waits, loads) in results.items():
            mean, p95 = statistics.fmean(waits), statistics.quantiles(waits, n=20)[-1]
            print(
                f"  {name:22} mean wait {mean:5.1f} s, p95 {p95:5.1f} s, {loads} loads", flush=True
            )


if __name__ == "__main__":
    main()

"""`make simulate-mix`: a pipeline on eight slots, whose costs change about every ten minutes."""

import argparse
import random

from testbed.simulator.serving import best_rate, pipeline, rate, splits

SLOTS, START_S, CLIENTS, _WARM_UP_S = 8, 60, 32, 400


def phases(seed, count):
    """Each has its length, and the three costs. Long prompts, many steps and large frames vary."""
    chance = random.Random(seed)
    ranges = (0.3, 3), (3, 12), (0.5, 6)
    return [
        (chance.uniform(480, 720), [low * (high / low) ** chance.random() for low, high in ranges])
        for _ in range(count)
    ]


def finished(seed, listed):
    costs, runs = dict(zip("abc", listed[0][1], strict=True)), []
    with pipeline("abc", SLOTS, START_S, seed) as world:
        for _ in range(CLIENTS):
            world.door.keep_running("p", costs, runs)
        world.run(_WARM_UP_S)
        began, starts = world.clock.now, world.stages.starts.total()
        for seconds, now_costs in listed:
            costs.update(zip("abc", now_costs, strict=True))
            world.run(seconds)
    return sum((run.ended_at or 0) > began for run in runs), world.stages.starts.total() - starts


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, action="append")
    parser.add_argument("--phases", type=int, default=6)
    options = parser.parse_args()
    for seed in options.seed or [100]:
        listed = phases(seed, options.phases)
        ours, moves = finished(seed, listed)
        ideal = sum(seconds * best_rate(costs, SLOTS) for seconds, costs in listed)
        fixed = max(
            sum(seconds * rate(costs, split) for seconds, costs in listed)
            for split in splits(3, SLOTS)
        )
        ratios = f"{ours / fixed:.2f} of the best fixed split, {ours / ideal:.2f} of the ideal"
        print(f"Seed {seed}: {ours} runs and {moves} moves, {ratios}", flush=True)


if __name__ == "__main__":
    main()

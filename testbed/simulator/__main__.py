"""`make simulate`: episodes from consecutive seeds, until the operations are done."""

import argparse
import itertools
import math
import sys
import time

from testbed.simulator import serving
from testbed.simulator.world import OPERATIONS_AN_EPISODE, episode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--operations", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="that of the first episode")
    parser.add_argument("--seconds", type=float, default=math.inf, help="stop after this long")
    options = parser.parse_args()
    began, done, launches, seconds = time.monotonic(), 0, 0, 0
    requests = 0
    for seed in itertools.count(options.seed):
        outcome = episode(seed)
        if outcome.failures:
            print("\n".join([*outcome.story[-40:], "", *outcome.failures]))
            replay = f"--seed {seed} --operations {OPERATIONS_AN_EPISODE}"
            sys.exit(f'Replay it with: make simulate ARGS="{replay}"')
        requests += len(serving.episode(seed))
        done += len(outcome.story)
        launches, seconds = launches + outcome.launches, seconds + outcome.seconds
        if done >= options.operations or time.monotonic() - began > options.seconds:
            break
    print(
        f"Clean: {done} operations, {launches} launches, {seconds / 3600:.1f} simulated hours,"
        f" and {requests} requests to stages,"
        f" in {time.monotonic() - began:.0f} s. The last episode's digest is {outcome.digest}."
    )


main()

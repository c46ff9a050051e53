"""What each speed-up buys: the figure that it is meant for, with all on and with it alone off."""

import collections
import itertools
import random
import sys
import time

from benchmarks import latency

FIGURES = {
    "cached launch": [
        "quick-ticks",
        "early-tick",
        "quick-connect",
        "warm-nodes",
        "preload-agents",
        "preload-ray",
        "lazy-arrow",
    ],
    "launch as the other type": ["retyping"],
    "ray down": ["quick-teardown"],
}


def launches(rig, count, is_warm, types=("transformer",)):
    rig.cluster.config["provider"]["hosts"]["worker"]["slots"][0]["types"] = list(types)
    rig.cluster.save()
    rig.cluster.up()
    for kind in itertools.islice(itertools.cycle(types), count + 1):
        rig.await_workers(0)
        if is_warm:
            latency.await_warm(rig, 1)
        time.sleep(random.uniform(0.5, 1.5))
        yield rig.ask("time", [{"num_gpus": 1, "resources": {kind: 1}}])
    rig.close()


def _downs(rig, count):
    for _ in range(count):
        rig.cluster.up()
        began = time.monotonic()
        rig.cluster.down()
        yield time.monotonic() - began


def measure(count):
    rig, samples = latency.Rig("speedups", latency.one_slot), collections.defaultdict(list)
    for figure, names in FIGURES.items():
        for name in [None, *names]:
            off = [name] if name else []
            rig.cluster.config["provider"]["speedups_off"] = off
            rig.cluster.save()
            if figure == "ray down":
                values = list(_downs(rig, min(count, 3)))
            else:  # A driver's first task is slow, whatever is on.
                types = ["transformer", "decoder"] if "retyping" in names else ["transformer"]
                values = list(launches(rig, count, "warm-nodes" not in off, types))[1:]
            label = f"without {name}" if name else "all on"
            samples[f"{figure}, {label}, s"] = values
            print(figure, label, [round(each, 2) for each in values], file=sys.stderr)
    return samples

"""A seeded Ray program for four GPUs. Run as a driver, it prints what each seed's steps gave.

Its results do not depend on where or when anything ran, so two clusters can be compared.
"""

import json
import math
import os
import random
import sys

import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

GPUS = 4
STEPS = 8
_LARGE = 200_000  # Ray keeps a result of this size in its node's store.


def seen():
    """How many GPUs the caller has. It must see just those."""
    given = ray.get_gpu_ids()
    assert not given or sorted(os.environ["CUDA_VISIBLE_DEVICES"].split(",")) == sorted(
        map(str, given)
    )
    return len(given)


@ray.remote(num_cpus=0)
class Counter:
    def __init__(self):
        self.calls = 0

    def count(self):
        self.calls += 1
        return self.calls, seen()

    def gpus(self):
        return list(map(str, ray.get_gpu_ids()))

    def ask(self, gpus):
        return ray.get(run(gpus, seen))


@ray.remote(max_retries=0)  # A retry would hide a lost node.
def call(function, *arguments):
    return function(*arguments)


def run(gpus, function, *arguments):
    return call.options(num_gpus=gpus).remote(function, *arguments)


class Program:
    """Each step is a method. None asks for more GPUs than the program has left."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.actors = []  # Each with its GPUs.
        self.groups = []  # The same.
        self.references = []

    def size(self, beside=0):
        held = sum(gpus for _, gpus in (*self.actors, *self.groups)) + beside
        sizes = [0, 0.5, 1, 1, 2, 3, 4]
        return self.random.choice([gpus for gpus in sizes if gpus <= GPUS - held])

    def tasks(self):
        gpus = self.size()
        return ray.get([run(gpus, seen) for _ in range(self.random.randint(1, 5))])

    def mixed_tasks(self):
        return ray.get([run(self.size(), seen) for _ in range(4)])

    def parent_and_child(self):
        parents = self.size()
        childs = self.size(beside=parents)
        return ray.get(run(parents, lambda: (seen(), ray.get(run(childs, seen)))))

    def returned_child(self):
        childs = self.size()
        self.references.append(ray.get(run(self.size(), lambda: run(childs, lambda: bytes(9)))))
        return len(ray.get(self.references[-1]))

    def put_in_a_task(self):
        self.references += ray.get(run(self.size(), lambda: [ray.put(bytes(_LARGE))]))

    def large_result(self):
        self.references.append(run(self.size(), bytes, _LARGE))
        ray.wait(self.references[-1:], fetch_local=False)

    def read_everything(self):
        return ray.get(run(self.size(), lambda *values: list(map(len, values)), *self.references))

    def actor(self):
        gpus = self.size()
        return self._keep(Counter.options(num_gpus=gpus).remote(), gpus)

    def returned_actor(self):
        gpus = self.size()
        handle = ray.get(run(self.size(), lambda: Counter.options(num_gpus=gpus).remote()))
        return self._keep(handle, gpus)

    def _keep(self, actor, gpus):
        self.actors.append((actor, gpus))
        return ray.get(actor.count.remote())

    def coordinator(self):
        if self.actors:
            return ray.get(self.random.choice(self.actors)[0].ask.remote(self.size()))
        return None

    def kill(self):
        if self.actors:
            ray.kill(self.actors.pop(self.random.randrange(len(self.actors)))[0])

    def group(self):
        sizes = []
        for _ in range(self.random.randint(1, 3)):
            sizes.append(math.floor(self.size(beside=sum(sizes))))
        strategies = ["PACK", "STRICT_PACK", "SPREAD", *["STRICT_SPREAD"] * (len(sizes) == 1)]
        bundles = [{"GPU": gpus} if gpus else {"CPU": 0.01} for gpus in sizes]
        group = ray.util.placement_group(bundles, self.random.choice(strategies))
        self.groups.append((group, sum(sizes)))
        return self._use(group)

    def _use(self, group):
        references = []
        for index, bundle in enumerate(group.bundle_specs):
            inside = PlacementGroupSchedulingStrategy(group, index)
            options = {"num_gpus": bundle.get("GPU", 0), "num_cpus": 0}
            references.append(call.options(**options, scheduling_strategy=inside).remote(seen))
        return ray.get(references)

    def remove_group(self):
        if self.groups:
            ray.util.remove_placement_group(self.groups.pop(0)[0])

    def check_all(self):
        """Everything is still there, and no two actors that want a whole GPU have the same."""
        whole = ray.get([actor.gpus.remote() for actor, gpus in self.actors if gpus >= 1])
        listed = [gpu for gpus in whole for gpu in gpus]
        return {
            "objects": list(map(len, ray.get(self.references))),
            "actors": ray.get([actor.count.remote() for actor, _ in self.actors]),
            "groups": [self._use(group) for group, _ in self.groups],
            "shared": len(listed) - len(set(listed)),
        }

    def steps(self):
        names = [name for name, value in vars(Program).items() if callable(value)]
        helpers = ("size", "steps", "check_all")
        names = [name for name in names if name not in helpers and not name.startswith("_")]
        for name in [*(self.random.choice(names) for _ in range(STEPS)), "check_all"]:
            yield name, getattr(self, name)()


if __name__ == "__main__":
    ray.init(address="auto", logging_level=40, log_to_driver=False)
    for step in Program(int(sys.argv[1])).steps():
        print(f"STEP {json.dumps(step)}", flush=True)

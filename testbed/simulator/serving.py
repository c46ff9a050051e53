"""One host whose cluster has stages, and seeded episodes on it.

Services crash, nodes die, slots are drained, Ray has work of its own, and the controller is
restarted from what it has written down.
"""

import contextlib
import functools
import itertools
import random

from ray_slots.model.spec import Pipeline
from ray_slots.protocol import control
from testbed.simulator.cluster import configured
from testbed.simulator.stages import ROUND_S, START_S, SimulatedStages, stage
from testbed.simulator.world import simulated

NODE_S = 2.5  # At most: Ray's tick, and a node's start.


class Serving:
    def __init__(self, lab, stages, slots, are_alike, round_s):
        """`slots` has each one's types."""
        self.lab, self.clock, self.host = lab, lab.clock, lab.hosts["h"]
        self._slots = {"h": [{"gpus": n, "types": types} for n, types in enumerate(slots)]}
        # Ten rounds a second would take most of the time, and the stages wake the scheduler.
        self._options = {"speedups_off": ["early-tick", *["retyping"] * (not are_alike)]}
        self.cluster = lab.cluster("own", self._slots, **self._options)
        self.stages = SimulatedStages(self.cluster, stages, round_s)
        self.door = self.stages.door
        self.run(0.5)

    def run(self, seconds):
        self.lab.me.sleep(seconds)
        faults = [*self.lab.judge.violations, *self.clock.crashes]
        assert not faults, "\n".join([*self.stages.log[-30:], *faults])

    def node(self, slot):
        return next((n for n in self.cluster.gcs.nodes.values() if n.supervisor.slot == slot), None)

    def change_environment(self):
        options = {**self._options, "reuse_cooldown_s": 0, "env": {"AT": str(self.clock.now)}}
        self.cluster.config = configured("own", self._slots, self.lab.hosts, **options)
        self.cluster.up_without_restart()
        self.stages.follow_plan()

    def kill_node(self, slot):
        if node := self.node(slot):
            self.lab.judge.excused.add(node.supervisor.id)
            node.supervisor.end("its raylet was killed")

    def drain(self, slot, deadline_s):
        if node := self.node(slot):
            self.lab.judge.excused.add(node.supervisor.id)
            node.supervisor.answer(control.Drain(deadline_s, "an operator drained it"), ())


@contextlib.contextmanager
def serving(stages, slots, seed=0, are_alike=True, round_s=ROUND_S):
    with simulated(seed, {"h": len(slots)}) as lab:
        yield Serving(lab, stages, slots, are_alike, round_s)


@contextlib.contextmanager
def pipeline(steps, slots, start_s, seed=0):
    """Its name is `p`."""
    round_s = min(max(ROUND_S, start_s / 20), 2)
    with serving(list(map(stage, steps)), [["worker"]] * slots, seed, round_s=round_s) as world:
        world.stages.pipelines["p"] = Pipeline(tuple(steps), "/p")
        world.stages.start_s.update(dict.fromkeys(steps, start_s))
        world.run(3 * round_s)
        yield world


def best_rate(costs, slots):
    """Runs a second, with the best fixed split."""
    return max(rate(costs, split) for split in splits(len(costs), slots))


def splits(steps, slots):
    counts = itertools.product(range(1, slots), repeat=steps)
    return [split for split in counts if sum(split) == slots]


def rate(costs, split):
    return min(count / cost for count, cost in zip(split, costs, strict=True))


def episode(seed):
    """Three minutes of traffic. One in two has faults, and the others have bounds on waiting."""
    chance, is_calm = random.Random(seed), seed % 2 == 0
    slots = [chance.choice([["a"], ["a", "b"]]) for _ in range(chance.randint(0, 2))] + [["a", "b"]]
    stages = [
        stage(
            f"s{n}",
            chance.choice("aab"),
            chance.choice([1, 1, 0.5, 0.25]),
            turn_s=3,
            max=chance.choice([1, 3]),
            max_requests=chance.choice([0, 1, 4]),
            cooldown_s=chance.choice([2, 3600]),
        )
        for n in range(chance.randint(2, 5))
    ]
    with serving(stages, slots, seed, are_alike=chance.random() < 0.5) as world:
        until_s = world.clock.now + 120
        for each in stages:
            if chance.random() < 0.4:
                asking = functools.partial(world.door.keep_asking, each.command, 0.3, until_s)
                world.clock.after(chance.uniform(0, 60), asking)
        for _ in range(150):
            world.run(chance.expovariate(1 / 0.8))
            _operate(world, chance, slots, chance.randrange(25 if is_calm else 40), is_calm)
        requests = world.door.requests
        for _ in range(30):
            world.run(5)
            if all(each.outcome for each in requests) and not world.cluster.gcs.waiting:
                break
    story = "\n".join([f"seed {seed}", *world.stages.log[-40:]])
    assert all(each.outcome for each in requests), f"a request was lost\n{story}"
    assert not world.cluster.gcs.waiting, f"Ray's work waits beside idle instances\n{story}"
    if is_calm:
        # Each other stage may have a turn, finish what it holds, and be swapped for a new node.
        bound_s = len(stages) * (3 + 1.5 + NODE_S + START_S + 1.5)
        for each in requests:
            assert each.outcome == "200", f"{each}\n{story}"
        longest = _longest_wait(requests)
        assert longest < bound_s, f"a stage was not served for {longest:.1f} s\n{story}"
    return requests


def _operate(world, chance, slots, fault, is_calm):
    stages, number = world.stages, chance.randrange(len(slots))
    name, slot = chance.choice(list(stages.stages)), f"h/{number}"
    holder = stages.holders.get(slot)
    if fault < 24 or fault > 34:
        world.door.request(name, chance.uniform(0.01, 0.3))
    elif fault == 24:
        stages.kill_controller(0.5 if is_calm else chance.uniform(0.1, 8))
    elif fault < 27 and holder and holder.services:
        stages.crash(holder, chance.choice(list(holder.services.values())))
    elif fault == 27:
        world.kill_node(slot)
    elif fault == 28:
        world.drain(slot, 20)
    elif fault in (29, 30):
        world.cluster.gcs.submit(chance.choice(slots[number]), 3, gpus=1)
    elif fault == 31:
        world.change_environment()
    elif fault == 32 and stages.pool:
        stages.pool.restart(name)
    elif fault == 33:
        stages.kill_controller(0.1)
    elif fault == 34:
        world.cluster.restart_autoscaler()


def _longest_wait(requests):
    """For which a stage had a request, and none was begun."""
    longest, begun = 0, {}
    for each in sorted(requests, key=lambda each: each.began_at):
        longest = max(longest, each.began_at - max(each.came_at, begun.get(each.stage, 0)))
        begun[each.stage] = each.began_at
    return longest

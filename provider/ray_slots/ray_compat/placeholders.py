"""A program for the head: the driver that makes placeholders. See `policy/handing_on.py`.

They are detached actors, so they outlive it. It reads an order from each line, and ends when it
has had none for a while.
"""

from __future__ import annotations

import importlib
import sys
from typing import Any

from ray_slots.model.demand import MARKS_AMOUNT, PLACEHOLDERS_MARK
from ray_slots.system import envvars, procs

_NAMESPACE = "_ray_internal_slots"  # With this beginning, Ray does not list it among the jobs.
_UNUSED_S = 600


def order(ray_id: str, gpus: int) -> str:
    """For one on each of so many of the node's GPUs, or with 0 for one that has none."""
    return f"{ray_id} {gpus}\n"


def node_of(name: str) -> str:
    return name.partition("-")[0]


def _make(placeholder: Any, ray_id: str, number: int) -> None:
    """Unless it exists. Number 0 has no GPU."""
    strategies = importlib.import_module("ray.util.scheduling_strategies")
    placeholder.options(
        name=f"{ray_id}-{number}",
        get_if_exists=True,
        lifetime="detached",
        max_restarts=-1,
        num_cpus=0,
        num_gpus=min(number, 1),
        resources={PLACEHOLDERS_MARK: MARKS_AMOUNT},
        scheduling_strategy=strategies.NodeAffinitySchedulingStrategy(ray_id, soft=False),
        runtime_env={"env_vars": {envvars.NO_MODULES: "1", envvars.PLACEHOLDER: "1"}},
    ).remote()


def main() -> None:
    ray = importlib.import_module("ray")
    ray.init(address="auto", namespace=_NAMESPACE, log_to_driver=False, logging_level=40)
    placeholder = ray.remote(type("RaySlotsPlaceholder", (), {}))  # Its worker imports nothing.
    with open(sys.stdin.fileno(), "rb", buffering=0) as orders:
        while procs.readable(orders.fileno(), _UNUSED_S) and (line := orders.readline()):
            ray_id, gpus = line.decode().split()
            for number in range(1, int(gpus) + 1) or [0]:
                _make(placeholder, ray_id, number)

"""A program for the head, through which the launcher's machine reaches the stage controller."""

from __future__ import annotations

import functools
import json
import logging
import sys
import warnings

import ray

from ray_slots.protocol.codec import encode
from ray_slots.stages import api
from ray_slots.stages.controller import Controller


def _boot() -> list[str]:
    controller = (
        ray.remote(Controller)
        .options(
            name=api.CONTROLLER,
            lifetime="detached",
            get_if_exists=True,
            num_cpus=0,
            resources={"node:__internal_head__": 0.001},
            max_restarts=-1,
            max_concurrency=256,
        )
        .remote()
    )
    ray.get(controller.__ray_ready__.remote(), timeout=120)  # type: ignore[union-attr]
    return list(api.ask("boot"))


def main() -> None:
    warnings.simplefilter("ignore", FutureWarning)  # Ray's, which our caller cannot act on.
    ray.init(
        address="auto", namespace=api.NAMESPACE, logging_level=logging.ERROR, log_to_driver=False
    )
    operations = {
        "boot": _boot,
        "create": api.create_instance,
        "reclaim": api.reclaim_instance,
        "restart": functools.partial(api.ask, "restart"),
        "list": api.list_instances,
    }
    try:
        reply = {"value": encode(operations[sys.argv[1]](*sys.argv[2:]))}  # type: ignore[operator]
    except (RuntimeError, ValueError) as error:
        reply = {"error": str(error)}
    print("\n" + json.dumps(reply))

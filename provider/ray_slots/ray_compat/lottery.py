"""A program for the head: gives wide work a new chance of the node that is starting for it.

Work that no node could run waits at its caller's raylet, which hands a new node out in the order of
a hash table. That order never changes, so narrow work that wins once would win every time. Here a
placement group takes the node first, for a moment, and all the work moves to the new raylet to
wait. That one has a table of its own, and so each attempt is a new draw.
"""

from __future__ import annotations

import importlib
import os
import sys
import time

MARK = "ray-slots/lottery"  # A label that no node has. By it the scheduler knows this group.
_NODE_STARTS_S = 120
_POLL_S = 0.5
READY = "ready"
_WORK_MOVES_S = 0.5


def main() -> None:
    gpus, label, slot = sys.argv[1:]
    ray, address = importlib.import_module("ray"), os.environ["RAY_ADDRESS"]
    ray.init(address, namespace="ray-slots", log_to_driver=False, logging_level=40)
    selector = {label: slot, MARK: "!none"}
    # Ray removes it if this process dies.
    group = ray.util.placement_group([{"GPU": int(gpus)}], bundle_label_selector=[selector])
    print(READY, flush=True)
    deadline = time.monotonic() + _NODE_STARTS_S
    while not (is_placed := group.wait(_POLL_S)) and time.monotonic() < deadline:
        if any(each["Alive"] and each["Labels"].get(label) == slot for each in ray.nodes()):
            deadline = min(deadline, time.monotonic() + _POLL_S)  # Other work was quicker.
    time.sleep(_WORK_MOVES_S if is_placed else 0)
    ray.util.remove_placement_group(group)

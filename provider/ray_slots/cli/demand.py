"""A program for the head, which tells `status --watch` what work is waiting."""

from __future__ import annotations

import json
import os
import time

from ray_slots.ray_compat.cluster_state import ClusterState


def main() -> None:
    state = ClusterState(os.environ["RAY_ADDRESS"])
    while True:
        print(json.dumps(state.waiting_demand()), flush=True)
        time.sleep(1)

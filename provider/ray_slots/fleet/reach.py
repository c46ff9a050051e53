"""`python -m ray_slots.fleet.reach`: on the head, try each worker as the autoscaler will."""

from __future__ import annotations

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray_slots.config.spec import HostSpec
from ray_slots.core.codec import decode
from ray_slots.errors import SlotsError
from ray_slots.fleet.connection import open_ssh
from ray_slots.fleet.retry import _retry
from ray_slots.fleet.route import Hop


def _failure(target: dict[str, Any]) -> str | None:
    route = tuple(decode(Hop, hop) for hop in target["route"])
    try:
        _retry(open_ssh)(decode(HostSpec, target["host"]), route, from_head=True).close()
    except SlotsError as error:
        return error.message
    return None


def main() -> None:
    targets = json.load(sys.stdin)
    with ThreadPoolExecutor(64) as pool:
        failures = dict(zip(targets, pool.map(_failure, targets.values()), strict=True))
    print(sys.argv[1] + json.dumps(failures))


if __name__ == "__main__":
    main()

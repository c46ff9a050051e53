"""A program for the head, which tries each worker as the autoscaler will."""

from __future__ import annotations

import json
import sys
from collections.abc import Callable, Collection

from ray_slots.cloud.compute import Compute
from ray_slots.errors import SlotsError
from ray_slots.protocol.codec import decode, encode
from ray_slots.protocol.questions import Reached, Trial
from ray_slots.retry import _retry
from ray_slots.system.runtime import REAL
from ray_slots.transport.dial import dial


def _failures(attempt: Callable[[str], object], hosts: Collection[str]) -> dict[str, str | None]:
    def failure(host: str) -> str | None:
        try:
            attempt(host)
        except SlotsError as error:
            return error.message
        return None

    return dict(zip(hosts, REAL.each(failure, hosts), strict=True))


def main() -> None:
    mark = sys.argv[1]
    trial = decode(Trial, json.load(sys.stdin))

    def log_in(host: str) -> None:
        _retry(dial)(trial.workers[host], trial.hops_by_host[host], from_head=True).close()

    def read_vm(host: str) -> None:
        if vm := trial.vms[host]:
            Compute(vm, trial.cloud).get()

    reached = Reached(_failures(log_in, trial.workers), _failures(read_vm, trial.vms))
    print(mark + json.dumps(encode(reached)))

"""A program for a node. It kills a job whose runner has died, as Ray gives its GPUs to the next."""

from __future__ import annotations

import sys

from ray_slots.system import envvars, procs


def main() -> None:
    mark, scope = sys.argv[1:]
    procs.end(procs.tracker(envvars.OWNED_PROCESS, mark, scope), grace_s=0)

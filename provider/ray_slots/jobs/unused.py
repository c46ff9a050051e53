"""Ending a cluster that `ray-slots run` has started by itself, once nobody uses it."""

from __future__ import annotations

import asyncio
import os
import subprocess
import sys
import time
from collections.abc import Callable

from ray_slots.policy.job_queue import JobQueue
from ray_slots.protocol.node_shell import own_spec
from ray_slots.ray_compat.cluster_state import ClusterState
from ray_slots.system import envvars, log, store
from ray_slots.system.ports import join_address
from ray_slots.system.programs import Program

_LOOKS = 20  # Within that time.


async def end_cluster_when_unused(queue: JobQueue, close_if_empty: Callable[[], bool]) -> None:
    spec = own_spec()
    if envvars.ENDS_UNUSED_S not in spec.settings.env:
        return
    unused_s = float(spec.settings.env[envvars.ENDS_UNUSED_S])
    ray = ClusterState(join_address(spec.node.ip, spec.node.ports["gcs"]))
    newest, used_at = queue.newest, time.monotonic()
    while not (time.monotonic() > used_at + unused_s and close_if_empty()):
        await asyncio.sleep(unused_s / _LOOKS)
        is_used = True
        with log.failure("see whether the cluster is in use", Exception):
            is_used = await asyncio.to_thread(ray.is_in_use)
        if is_used or queue.jobs or queue.newest != newest:
            newest, used_at = queue.newest, time.monotonic()
    output = store.open_log(spec.log_path)
    os.write(output, f"--- {time.ctime()}: it has been unused for {unused_s:g} s\n".encode())
    # It has to outlast Ray, so it is neither our child nor marked as Ray's.
    command = ["/bin/sh", "-c", '"$@" &', "sh", sys.executable, *Program.SELF_STOP.arguments]
    env = {name: value for name, value in os.environ.items() if name != envvars.STARTED_BY_RAY}
    subprocess.run(command, env=env, stdout=output, stderr=output, start_new_session=True)

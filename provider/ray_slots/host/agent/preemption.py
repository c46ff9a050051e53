"""A VM's notice that it is about to be stopped: as a Spot VM, or for its host's maintenance."""

from __future__ import annotations

import contextlib
import http.client
import os
import time

from ray_slots.host.agent.service import Host
from ray_slots.system import log

_INTERVAL_S = 1.0
# Without a notice period, shutdown begins at once. It may last 30 s, but Google promises none.
_LEAST_NOTICE_S = 15.0
_MAINTENANCE_S = 3300.0  # Of the hour that Google gives a VM with GPUs.


def watch(host: Host, notice_s: float) -> None:
    env = {**os.environ, **host.settings.env}
    address = env.get("GCE_METADATA_HOST") or "metadata.google.internal"
    while _read(address, "preempted") != "TRUE":
        event = _read(address, "maintenance-event")
        if event == "TERMINATE_ON_HOST_MAINTENANCE" and not host.preempted:
            host.preempt(_MAINTENANCE_S, "Compute Engine is about to stop this VM for maintenance")
        elif event == "NONE":
            host.preempted = ""  # It may have been called off.
        time.sleep(_INTERVAL_S)
    deadline_s = max(notice_s, _LEAST_NOTICE_S) - _INTERVAL_S
    host.preempt(deadline_s, "Compute Engine is taking this Spot VM back")


def _read(address: str, key: str) -> str | None:
    with (
        log.failure(f"read the VM's `{key}`", OSError, http.client.HTTPException),
        contextlib.closing(http.client.HTTPConnection(address, timeout=2)) as connection,
    ):
        path = f"/computeMetadata/v1/instance/{key}"
        connection.request("GET", path, headers={"Metadata-Flavor": "Google"})
        return connection.getresponse().read().strip().decode(errors="replace")
    return None

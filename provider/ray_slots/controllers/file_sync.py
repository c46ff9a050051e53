"""With `file_mounts_sync_continuously`, keeps the hosts that have nodes up to date."""

from __future__ import annotations

import contextlib

from ray_slots.controllers.context import Context
from ray_slots.errors import SlotsError
from ray_slots.fleet import sync
from ray_slots.fleet.connection import Connection

_INTERVAL_S = 5.0


class FileSyncController:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._next_at = context.runtime.now()

    def step(self) -> None:
        context, now = self._context, self._context.runtime.now()
        if not context.plan.ray.get("file_mounts_sync_continuously") or now < self._next_at:
            return
        self._next_at = now + _INTERVAL_S
        for host in sorted({view.host for view in context.cache.live.copy().values()}):
            connection = context.fleet.connections[host]
            if not connection.sync_lock.locked():
                context.runtime.spawn(f"syncing files to host {host}", self._sync, connection)

    def _sync(self, connection: Connection) -> None:
        with contextlib.suppress(SlotsError, OSError):  # The slots show the reason.
            sync.follow_head(connection, self._context.cache, self._context.plan)

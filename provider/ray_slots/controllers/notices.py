"""Keeps this cluster's notice up on each host that it shares with another."""

from __future__ import annotations

import logging
from collections.abc import Mapping

from ray_slots.controllers.context import Context
from ray_slots.errors import SlotsError
from ray_slots.model.sharing import Notice
from ray_slots.protocol import calls, notices

logger = logging.getLogger(__name__)


class Notices:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._posted: dict[str, tuple[Notice, float]] = {}  # By host.
        self._posting: set[str] = set()

    def post(self, wanted: Mapping[str, Notice]) -> None:
        now = self._context.runtime.now()
        for host in sorted({*wanted, *self._posted.copy()} - self._posting):
            before, at = self._posted.get(host, (None, now))
            is_due = before != wanted.get(host) or now > at + notices.LEASE_S / 3
            if is_due and self._context.fleet.connections[host].up:
                self._posting.add(host)
                self._context.runtime.spawn("posting", self._post, host, wanted.get(host), now)

    def _post(self, host: str, notice: Notice | None, now: float) -> None:
        try:
            self._context.fleet.connections[host].call(calls.Post(notice))
            if notice:
                self._posted[host] = notice, now
            else:
                del self._posted[host]
        except SlotsError as error:
            logger.info("Host %s will be told again who waits: %s", host, error)
            self._context.runtime.sleep(1)
        finally:
            self._posting.discard(host)

"""Noticing that the head has gone, for what waits on a host with no raylet to tell it."""

from __future__ import annotations

import socket
import threading
import time

_WARM_AGE_S = 3600
_CHECK_S = 5
_RESTART_S = 15  # For a GCS that has died to be back.
_SILENCE_S = 60


class HeadWatch:
    def __init__(self, ip: str, port: int) -> None:
        self._address = ip, port
        self._heard = time.monotonic()

    def has_gone(self) -> bool:
        if (now := time.monotonic()) < self._heard + _CHECK_S:
            return False
        try:
            socket.create_connection(self._address, _CHECK_S).close()
        except OSError as error:
            is_refused = isinstance(error, ConnectionRefusedError)
            return now - self._heard > (_RESTART_S if is_refused else _SILENCE_S)
        self._heard = now
        return False

    def expires(self, released: threading.Event) -> bool:
        """Wait until a warm node is released for use, or is no longer worth keeping."""
        born = time.monotonic()
        while not released.wait(_CHECK_S):
            if self.has_gone() or time.monotonic() - born > _WARM_AGE_S:
                return not released.is_set()
        return False

"""Keeping a head's autoscaler running, which Ray does not do, and saying when that fails."""

from __future__ import annotations

import math
import os
import subprocess
import time

from ray_slots.host.node import exit_reason
from ray_slots.host.node.children import Children
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.ray_compat import session
from ray_slots.system import store

_PAUSES_S = (0, 3, 3, 10, 15)
_RECOVERED_S = 45  # Without a failure. It is longer than any pause.
_TRACEBACK_BYTES = 4096


class Autoscaler:
    def __init__(
        self, spec: NodeSpec, command: list[str], env: dict[str, str], log_path: str
    ) -> None:
        self.restart_at = math.inf
        self._command = command
        self._env = env
        self._log_path = log_path
        # It writes to the second until it has got as far as opening the first.
        own = os.path.join(session.logs(spec.node.directory), session.AUTOSCALER_ERRORS)
        self._error_paths = own, spec.path("autoscaler.err")
        self._failures = 0
        self._last_failure = "", 0.0

    @property
    def error(self) -> str:
        """Its last error, if it keeps failing."""
        text, at = self._last_failure
        return text if self._failures > 1 and time.monotonic() < at + _RECOVERED_S else ""

    def failed(self, text: str) -> None:
        if time.monotonic() > self._last_failure[1] + _RECOVERED_S:
            self._failures = 0
        self._failures += 1
        self._last_failure = text[:400], time.monotonic()

    def exited(self, code: int | None) -> None:
        how, was_killed = exit_reason.of_status(code), code is not None and code < 0
        said = b"".join(map(_take, self._error_paths)).decode(errors="replace").strip()
        last_line = "" if was_killed else said.rpartition("\n")[2]
        self.failed(f"it {how}: {last_line}" if last_line else f"it {how}")
        self.restart_at = time.monotonic() + _PAUSES_S[min(self._failures, len(_PAUSES_S)) - 1]
        note = f"--- {time.ctime()}: the autoscaler {how}, and will be started again\n{said}"
        store.append(self._log_path, f"{note.rstrip()}\n".encode())

    def restart(self, children: Children) -> int:
        self.restart_at = time.monotonic() + _PAUSES_S[-1]  # Should this fail.
        errors = store.open_log(self._error_paths[1])
        try:
            pid, _ = children.start(self._command, (subprocess.DEVNULL, errors, errors), self._env)
        finally:
            os.close(errors)
        self.restart_at = math.inf
        return pid


def _take(path: str) -> bytes:
    """The end of a file, which is then emptied so that no error is told twice."""
    if text := store.tail(path, _TRACEBACK_BYTES):
        os.truncate(path, 0)
    return text

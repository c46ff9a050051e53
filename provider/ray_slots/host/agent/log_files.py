"""The logs that `ray-slots logs` shows."""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace

from ray_slots.host.agent.service import Host
from ray_slots.host.state import job_logs
from ray_slots.host.state.ledger import Ledger
from ray_slots.model.nodes import Node
from ray_slots.protocol import paths, records
from ray_slots.protocol.calls import JobOutput, LogPart
from ray_slots.protocol.paths import host_dir
from ray_slots.ray_compat import session
from ray_slots.system import store

_MOST_BYTES = 2**23


def _read(path: str, offset: int | None) -> LogPart:
    """The log from `offset`, or all that is kept of it."""
    current = store.tail(path, _MOST_BYTES)
    text = current[offset:]
    if offset is None or offset > len(current):  # The log was trimmed in between.
        text = store.tail(path + ".1", _MOST_BYTES)[offset:] + current
    return LogPart(text.decode(errors="replace"), len(current))


def _node(ledger: Ledger) -> Node | None:
    with contextlib.suppress(records.Damaged):  # What was kept of earlier nodes can still be shown.
        return ledger.read().node
    return None


class LogFiles:
    def __init__(self, host: Host) -> None:
        self._host = host

    def of_host(self, offset: int | None) -> LogPart:
        return _read(os.path.join(host_dir(self._host.settings), paths.LOG), offset)

    def of_slot(self, slot: str, offset: int | None) -> LogPart:
        ledger = self._host.manager(slot).ledger
        ray_logs = os.path.join(ledger.directory, paths.RAY_LOGS)
        if node := _node(ledger):
            ray_logs = session.logs(node.directory)
        return replace(_read(ledger.log_path, offset), ray_logs=ray_logs)

    def of_stage(self, stage: str, offset: int | None) -> LogPart:
        return _read(paths.stage_log(self._host.settings, stage), offset)

    def of_job(self, job: str) -> JobOutput | None:
        """The newest of that name."""
        found = {
            ledger.slot: job_logs.find(ledger, _node(ledger), job)
            for ledger in self._host.ledgers()
        }
        files = [(os.path.getmtime(path), slot, path) for slot, path in found.items() if path]
        if not files:
            return None
        changed_at, slot, path = max(files)
        return JobOutput(_read(path, 0).text, slot, changed_at)

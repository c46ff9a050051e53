"""Adds up the time that GPUs were held, idle and waited for, and has their hosts keep it."""

from __future__ import annotations

import collections
import enum
import logging
from typing import NamedTuple

from ray_slots import metrics
from ray_slots.controllers.context import Context
from ray_slots.errors import SlotsError
from ray_slots.model.nodes import gpu_key
from ray_slots.model.sharing import Spent
from ray_slots.policy.scheduling.decision import Decision
from ray_slots.policy.scheduling.observation import Observation
from ray_slots.protocol import calls

logger = logging.getLogger(__name__)
_SEND_S = 5.0
_SEND_S_A_HOST = 0.05  # In a large fleet, sending is spread out.
_LEAST_PAUSE_S = 0.5
_HOUR_S = 3600


class _Measure(enum.Enum):
    HELD = enum.auto()
    IDLE = enum.auto()  # A part of the time held.
    WAITED = enum.auto()


class _GpuUse(NamedTuple):
    host: str
    gpu: str
    type: str
    measure: _Measure


class _Row(NamedTuple):
    hour: int
    gpu: str
    type: str


class UsageController:
    """Each hour's sums are sent whole, so a call that is lost or repeated does no harm."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._runtime = context.runtime
        self._run = self._runtime.token(6)
        self._uses: list[_GpuUse] = []  # As of the last round.
        self._counted_at = self._runtime.now()
        # These three are by host.
        self._seconds: dict[str, dict[_Row, dict[_Measure, float]]] = collections.defaultdict(dict)
        self._due_at: dict[str, float] = {}
        self._sending: set[str] = set()

    def count(self, decision: Decision, observed: Observation) -> None:
        now = self._runtime.now()
        hour = int(self._runtime.wall_time()) // _HOUR_S
        for use in self._uses:
            self._add(use, hour, now - self._counted_at)
            pause_s = max(_SEND_S, _SEND_S_A_HOST * len(self._seconds))
            self._due_at.setdefault(use.host, now + pause_s)
        uses = _uses(decision, observed)
        for ended in set(self._uses) - set(uses):
            if ended.measure is not _Measure.IDLE:  # It may be the cluster's last node or wait.
                self._due_at[ended.host] = now
        self._uses = uses
        self._counted_at = now
        for host, due_at in self._due_at.copy().items():
            if due_at <= now:
                self._send_soon(host, hour)

    def _add(self, use: _GpuUse, hour: int, seconds: float) -> None:
        row = _Row(hour, use.gpu, use.type)
        sums = self._seconds[use.host].setdefault(row, dict.fromkeys(_Measure, 0.0))
        sums[use.measure] += seconds
        if use.measure is _Measure.WAITED:
            metrics.WAITED.inc(seconds)

    def _send_soon(self, host: str, hour: int) -> None:
        connection = self._context.fleet.connections.get(host)
        if not (connection and connection.up) or host in self._sending:
            return
        self._sending.add(host)
        del self._due_at[host]
        spent = tuple(
            Spent(
                hour=row.hour,
                gpu=row.gpu,
                type=row.type,
                held_s=sums[_Measure.HELD],
                idle_s=sums[_Measure.IDLE],
                waited_s=sums[_Measure.WAITED],
            )
            for row, sums in self._seconds[host].items()
        )
        self._runtime.spawn("recording usage", self._send, host, spent, hour)

    def _send(self, host: str, spent: tuple[Spent, ...], hour: int) -> None:
        try:
            self._context.fleet.connections[host].call(calls.RecordUsage(self._run, spent))
            for entry in spent:
                if entry.hour < hour:
                    del self._seconds[host][_Row(entry.hour, entry.gpu, entry.type)]
        except SlotsError as error:
            logger.info("Host %s will be asked again to record usage: %s", host, error)
            self._due_at.setdefault(host, self._runtime.now() + _SEND_S)
        finally:
            self._runtime.sleep(_LEAST_PAUSE_S)
            self._sending.discard(host)


def _uses(decision: Decision, observed: Observation) -> list[_GpuUse]:
    uses = []
    for key, node_type in decision.wanted_gpus.items():
        host, _, gpu = key.partition("/")
        uses.append(_GpuUse(host, gpu, node_type, _Measure.WAITED))
    for view in observed.nodes.values():
        for gpu in () if view.pending else view.node.gpus:
            uses.append(_GpuUse(view.host, gpu, view.node.type, _Measure.HELD))
            if gpu_key(view.host, gpu) in decision.idle_gpus:
                uses.append(_GpuUse(view.host, gpu, view.node.type, _Measure.IDLE))
    return uses

"""Adds up the time that GPUs were held, idle and waited for, and has their hosts keep it."""

from __future__ import annotations

import collections
import logging

from ray_slots import metrics
from ray_slots.controllers.context import Context
from ray_slots.errors import SlotsError
from ray_slots.model.sharing import Spent
from ray_slots.policy.scheduling.observed import Decision, Observation
from ray_slots.protocol import calls

logger = logging.getLogger(__name__)
_SEND_S, _SEND_S_A_HOST = 5.0, 0.05
_SOON_S = 0.5  # After a node or a wait has ended, which may be the cluster's last.
_HOUR_S = 3600
_Key = tuple[int, str, str]  # The hour, the GPU and the type.


class UsageController:
    """Each hour's sums are sent whole, so a call that is lost or repeated does no harm."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._run = context.runtime.token(6)
        self._sums: dict[str, dict[_Key, list[float]]] = collections.defaultdict(dict)  # By host.
        self._due: dict[str, float] = {}
        self._sending: set[str] = set()
        self._last: tuple[float, list[tuple[str, str, int]]] = context.runtime.now(), []

    def count(self, decision: Decision, observed: Observation) -> None:
        runtime, keys = self._context.runtime, observed.offers.keys
        now, hour = runtime.now(), int(runtime.wall_time()) // _HOUR_S
        uses = [(gpu, node_type, 2) for gpu, node_type in decision.wanted]
        for node_id, view in observed.nodes.items():
            if not view.pending and view.slot in keys and observed.offers.slots[view.slot].gpus:
                columns = (0, 1) if node_id in decision.idle else (0,)
                uses += [(gpu, view.node.type, c) for gpu in keys[view.slot] for c in columns]
        (since, before), self._last = self._last, (now, uses)
        for gpu, node_type, column in before:
            host, _, ref = gpu.partition("/")
            self._sums[host].setdefault((hour, ref, node_type), [0, 0, 0])[column] += now - since
            self._due.setdefault(host, now + max(_SEND_S, _SEND_S_A_HOST * len(self._sums)))
        metrics.WAITED.inc((now - since) * sum(column == 2 for _, _, column in before))
        for gpu, _, _ in {each for each in before if each[2] != 1} - set(uses):
            host = gpu.partition("/")[0]
            self._due[host] = min(self._due[host], now)
        for host, at in list(self._due.items()):
            connection = self._context.fleet.connections.get(host)
            if at <= now and connection and connection.up and host not in self._sending:
                self._sending.add(host)
                del self._due[host]
                spent = tuple(Spent(*key, a, b, c) for key, (a, b, c) in self._sums[host].items())
                runtime.spawn("recording usage", self._send, host, spent, hour)

    def _send(self, host: str, spent: tuple[Spent, ...], hour: int) -> None:
        runtime = self._context.runtime
        try:
            self._context.fleet.connections[host].call(calls.RecordUsage(self._run, spent))
            for key in ((each.hour, each.gpu, each.type) for each in spent if each.hour < hour):
                del self._sums[host][key]
        except SlotsError as error:
            logger.info("Host %s will be asked again to record usage: %s", host, error)
            self._due.setdefault(host, runtime.now() + _SEND_S)
        finally:
            runtime.sleep(_SOON_S)
            self._sending.discard(host)

"""Running the controllers in turn, and the scheduler beside them. Neither waits for a host."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable

from ray_slots.controllers.context import Context
from ray_slots.controllers.dead_nodes import DeadNodesController
from ray_slots.controllers.eviction import EvictionController
from ray_slots.controllers.file_sync import FileSyncController
from ray_slots.controllers.leftovers import LeftoversController
from ray_slots.controllers.measures import MetricsController
from ray_slots.controllers.power import PowerController
from ray_slots.controllers.scheduling import SchedulingController
from ray_slots.controllers.unreported_nodes import UnreportedNodes
from ray_slots.controllers.view import ViewController
from ray_slots.controllers.warming import WarmingController
from ray_slots.ray_compat.cluster_state import ClusterState

logger = logging.getLogger(__name__)
_ROUND_S = 1.0
_SHORTEST_ROUND_S = 0.05
_SHORTEST_PAUSE_S = 0.02
_REPEAT_S = 10.0


class ControlLoop:
    def __init__(
        self, context: Context, ray: ClusterState, scheduling: SchedulingController
    ) -> None:
        self._context = context
        self._runtime = context.runtime
        self._scheduling = scheduling
        self._steps: dict[str, Callable[[], None]] = {
            "plan": self._reload,
            "unreported nodes": UnreportedNodes(context, ray).update,
            "dead nodes": DeadNodesController(context, ray.mark_dead).step,
            "leftovers": LeftoversController(context, ray, scheduling.is_followed).step,
            "eviction": EvictionController(context).step,
            "warming": WarmingController(context).step,
            "file sync": FileSyncController(context).step,
            "power": PowerController(context).step,
            "metrics": MetricsController(context).step,
            "view": ViewController(context).step,
        }
        self._troubles: dict[str, tuple[str, float]] = {}
        self._is_stopped = False

    def start(self) -> None:
        """Ray's first tick follows, so all nodes are listed when this returns."""
        self._step("unreported nodes", self._steps["unreported nodes"])
        self._runtime.spawn("the controllers", self._run)
        self._runtime.spawn("the scheduler", self._schedule, self._scheduling)

    def stop(self) -> None:
        self._is_stopped = True

    def _reload(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # `ray down` is under way.
            self._context.load()

    def _run(self) -> None:
        while not self._is_stopped:
            self._round()

    def _schedule(self, scheduling: SchedulingController) -> None:
        cache = self._context.cache
        while not self._is_stopped:
            version = cache.version
            began = self._runtime.cpu_time()
            self._step("scheduling", scheduling.step)
            cost_s = self._runtime.cpu_time() - began
            # A round's cost grows with the fleet. Unless a host has news, it must stay small.
            shortest_s = max(_SHORTEST_PAUSE_S, 4 * cost_s)
            longest_s = max(scheduling.round_s, min(50 * cost_s, _ROUND_S))
            self._runtime.sleep(shortest_s)
            cache.await_change(version, longest_s - shortest_s)

    def _round(self) -> None:
        cache = self._context.cache
        version, began = cache.version, self._runtime.now()
        for name, step in self._steps.items():
            self._step(name, step)
        # However large the fleet, the controllers take at most a tenth of the time.
        self._runtime.sleep(max(_SHORTEST_ROUND_S, 9 * (self._runtime.now() - began)))
        cache.await_change(version, _ROUND_S)

    def _step(self, name: str, step: Callable[[], None]) -> None:
        """One that fails does not hold up the others."""
        try:
            step()
        except Exception as error:
            now = self._runtime.now()
            trouble, said_at = self._troubles.get(name, ("", 0.0))
            if repr(error) != trouble or now > said_at + _REPEAT_S:
                logger.exception("The %s controller failed, and will be run again.", name)
                self._troubles[name] = repr(error), now

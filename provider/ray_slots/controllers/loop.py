"""Running the controllers in turn, in one thread that never waits for a host."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable

from ray_slots.controllers.capacity import CapacityController
from ray_slots.controllers.context import Context
from ray_slots.controllers.dead_nodes import DeadNodesController
from ray_slots.controllers.eviction import EvictionController
from ray_slots.controllers.file_sync import FileSyncController
from ray_slots.controllers.leftovers import LeftoversController
from ray_slots.controllers.measures import MetricsController
from ray_slots.controllers.power import PowerController
from ray_slots.controllers.view import ViewController
from ray_slots.controllers.warming import WarmingController
from ray_slots.ray_compat.cluster_state import ClusterState

logger = logging.getLogger(__name__)
_ROUND_S = 1.0
_SHORTEST_ROUND_S = 0.05
_REPEAT_S = 10.0


class ControlLoop:
    def __init__(self, context: Context, ray: ClusterState) -> None:
        self._context = context
        self._runtime = context.runtime
        self._capacity = CapacityController(context, ray.live_nodes)
        self._steps: dict[str, Callable[[], None]] = {
            "plan": self._reload,
            "capacity": self._capacity.step,
            "dead nodes": DeadNodesController(context, ray.mark_dead).step,
            "leftovers": LeftoversController(context).step,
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
        """Ray's first tick follows, so the limits are right when this returns."""
        self._step("capacity")
        self._runtime.spawn("the controllers", self._run)

    def stop(self) -> None:
        self._is_stopped = True

    def _reload(self) -> None:
        with contextlib.suppress(FileNotFoundError):  # `ray down` is under way.
            self._context.load()

    def _run(self) -> None:
        while not self._is_stopped:
            self._round()

    def _round(self) -> None:
        cache = self._context.cache
        version, began = cache.version, self._runtime.now()
        for name in self._steps:
            self._step(name)
        # However large the fleet, the controllers take at most a tenth of the time.
        self._runtime.sleep(max(_SHORTEST_ROUND_S, 9 * (self._runtime.now() - began)))
        cache.wait(lambda: cache.version != version, _ROUND_S)

    def _step(self, name: str) -> None:
        """One that fails does not hold up the others."""
        try:
            self._steps[name]()
        except Exception as error:
            now, (trouble, said_at) = self._runtime.now(), self._troubles.get(name, ("", 0.0))
            if repr(error) != trouble or now > said_at + _REPEAT_S:
                logger.exception("The %s controller failed, and will be run again.", name)
                self._troubles[name] = repr(error), now

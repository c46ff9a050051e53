"""Tells Ray of the nodes that their hosts have seen end.

Ray cannot tell a node that has died from one that is cut off, and would wait for both.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection

from ray_slots.controllers.context import Context
from ray_slots.system.errors import describe

logger = logging.getLogger(__name__)
_RETRY_S = 1.0


class DeadNodesController:
    def __init__(self, context: Context, mark_dead: Callable[[Collection[str]], None]) -> None:
        self._context = context
        self._mark_dead = mark_dead
        self._told: set[str] = set()
        self._is_telling = False

    def step(self) -> None:
        if self._is_telling:
            return
        ended = self._context.cache.confirmed_ends()
        if ended - self._told:
            self._is_telling = True
            self._context.runtime.spawn("telling Ray of ended nodes", self._tell, ended)

    def _tell(self, ended: set[str]) -> None:
        try:
            self._mark_dead(ended - self._told)
            self._told = ended
        except Exception as error:
            logger.warning("Ray will be told again of nodes that have ended: %s", describe(error))
            self._context.runtime.sleep(_RETRY_S)
        finally:
            self._is_telling = False

"""What the head's controllers share: the plan, the fleet, and a way to act that never waits."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable

from ray_slots.config.generating.recipes import Recipes
from ray_slots.controllers.launches import Launches
from ray_slots.errors import SlotsError
from ray_slots.fleet.claims import Claims
from ray_slots.fleet.fleet import Fleet
from ray_slots.model.nodes import host_of
from ray_slots.policy.actions import CloseNode, DrainNode, StopNode, Warn
from ray_slots.protocol import calls, paths
from ray_slots.protocol import plan as plans
from ray_slots.protocol.messages import name_of
from ray_slots.system import store

logger = logging.getLogger(__name__)
_REPEAT_S = 10.0


class Context:
    plan: plans.Plan
    recipes: Recipes

    def __init__(self, fleet: Fleet, claims: Claims, plan_path: str) -> None:
        self.fleet = fleet
        self.cache = fleet.cache
        self.runtime = fleet.runtime
        self.claims = claims
        self.plan_path = plan_path
        self.cleaned: set[str] = set()  # Hosts that have left the file, and have nothing of ours.
        self.launches = Launches(fleet.runtime)
        self._plan_stamp = 0, 0
        self._asking = fleet.runtime.lock()
        self._asked_at: dict[tuple[str, str], float] = {}
        self.load()

    def load(self) -> None:
        """Take on the plan, if `ray up --no-restart` has changed it."""
        file = os.stat(self.plan_path)
        stamp = file.st_ino, file.st_mtime_ns
        if stamp == self._plan_stamp:
            return
        self.plan = plan = plans.read(self.plan_path)
        self._plan_stamp = stamp
        self.cleaned = set()
        token = store.tail(self.path(paths.TOKEN_FILE), 2**16).decode().strip()
        self.recipes = self.claims.recipes = Recipes(plan, token if plan.token_auth else None)
        self.fleet.configure(plan.fleet, plan.facts, plan.routes, plan.retired)

    def path(self, name: str) -> str:
        return self.plan_path.removesuffix(paths.PLAN_FILE) + name

    def write(self, name: str, text: str) -> None:
        if os.path.exists(self.plan_path):  # Otherwise `ray down` is removing the folder.
            store.write_private(self.path(name), text.encode())

    def act(self, action: StopNode | DrainNode | CloseNode | Warn) -> None:
        if isinstance(action, Warn):
            logger.warning("%s", action.text)
        elif isinstance(action, DrainNode):
            request = calls.DrainSlots(
                (action.slot,), action.deadline_s, action.reason, action.node_id
            )
            self.ask(host_of(action.slot), request)
        elif isinstance(action, CloseNode):
            note = calls.NoteGivingWay(action.slot, action.node_id, action.reason, keeps=0)
            self.ask(host_of(action.slot), note)
        elif action.node_id in self.cache.live:
            self.fleet.terminate([action.node_id], action.cause)
        else:
            self.ask(
                host_of(action.slot), calls.StopNodes({action.node_id: action.slot}, action.cause)
            )

    def ask(
        self, host: str, request: calls.Change[None], then: Callable[[], None] = lambda: None
    ) -> None:
        """Tell a host something in the background, and not again for a while."""
        if not self._is_due(host, request):
            return

        def work() -> None:
            try:
                self.fleet.connections[host].call(request)
            except SlotsError as error:
                verb = name_of(type(request))
                logger.warning("Host %s will be asked again to %s: %s", host, verb, error)
            else:
                then()

        self.runtime.spawn(f"a call to host {host}", work)

    def _is_due(self, host: str, request: calls.Change[None]) -> bool:
        """It then counts as asked. The controllers, the scheduler and their calls all come here."""
        now = self.runtime.now()
        with self._asking:
            self._asked_at = {key: at for key, at in self._asked_at.items() if now < at + _REPEAT_S}
            if (host, repr(request)) in self._asked_at:
                return False
            self._asked_at[host, repr(request)] = now
            return True

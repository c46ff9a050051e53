"""The controller's side of the holders: it has Ray make them, follows them, and lets them go."""

from __future__ import annotations

import secrets
import time
from collections.abc import Callable, Sequence
from typing import Any

import ray
from ray.exceptions import ActorUnavailableError, RayError

from ray_slots.model.demand import Bundle
from ray_slots.model.instances import HolderReport, Wishes
from ray_slots.protocol.codec import digest
from ray_slots.ray_compat import cluster_state, reserved
from ray_slots.stages.api import NAMESPACE
from ray_slots.stages.holder import Holder
from ray_slots.system import envvars, log
from ray_slots.system.runtime import REAL

_PREFIX = "holder-"
_GIVE_BACK_S = 30.0
_ADOPTION_S = 600.0  # An earlier controller's holder may have services, and be cut off just now.
_REPEAT_S = 2.0  # Until a holder has answered its wishes.


class Holders:
    """Its methods are for the controller's loop. The two callbacks come from other threads."""

    def __init__(
        self, on_report: Callable[[HolderReport], None], on_loss: Callable[[str, str], None]
    ) -> None:
        self.actors: dict[str, Any] = {}
        self._on_report, self._on_loss = on_report, on_loss
        self._unplaced: dict[str, str] = {}  # By id: what it asks for. They have yet to report.
        self._told: dict[str, tuple[Wishes, int, float]] = {}
        for name in ray.util.list_named_actors():  # They outlive a controller.
            if name.startswith(_PREFIX):
                with log.failure("adopt a holder", ValueError):
                    self._add(name.removeprefix(_PREFIX), ray.get_actor(name, NAMESPACE))
        groups = (name for name in reserved.names() if name.startswith(_PREFIX))
        self._reserved = {name.removeprefix(_PREFIX) for name in groups}
        self._adopted, self._began = set(self.actors), time.monotonic()

    def _add(self, key: str, actor: Any) -> None:
        self.actors[key] = actor
        self._unplaced[key] = key.partition("-")[2]
        REAL.spawn("following a holder", self._follow, key, actor)

    def _follow(self, key: str, actor: Any) -> None:
        report = None
        while key in self.actors:
            try:
                report = ray.get(actor.report.remote(report))
                self._on_report(report)
            except ActorUnavailableError:  # Silence is not death.
                time.sleep(1)
            except RayError as error:
                return self._on_loss(key, " ".join(str(error).split()))

    def order(self, wanted: Sequence[Bundle], known: set[str], has_rivals: bool) -> None:
        """Have one waiting for each of these nodes. The `known` ones have a slot."""
        lacking = {digest(bundle): bundle for bundle in wanted}
        for key, order in list(self._unplaced.items()):
            if key in known:
                del self._unplaced[key]
            elif lacking.pop(order, None):
                continue
            elif key not in self._adopted or time.monotonic() > self._began + _ADOPTION_S:
                self.discard(key)
        for key in self._reserved - self.actors.keys():
            reserved.release(_PREFIX + key)
            self._reserved.remove(key)
        for order, bundle in lacking.items():
            key, resources = f"{secrets.token_hex(4)}-{order}", dict(bundle.resources)
            (conditions,) = bundle.selectors
            selector = {condition.label: condition.values[0] for condition in conditions}
            if has_rivals:
                self._reserved.add(key)
            actor = ray.remote(Holder).options(
                **reserved.options(_PREFIX + key, resources, selector, is_reserved=has_rivals),
                max_concurrency=8,
                runtime_env={"env_vars": {envvars.NO_MODULES: "1"}},
            )
            self._add(key, actor.remote(key))

    def tell(self, holder: HolderReport, serial: int, wishes: Wishes, awaited: int) -> None:
        told, told_serial, at = self._told.get(holder.id, (None, 0, 0.0))
        is_lost = holder.serial < told_serial and time.monotonic() > at + _REPEAT_S
        if holder.id in self.actors and (wishes != told or told_serial < awaited or is_lost):
            self.actors[holder.id].want.remote(serial, wishes)
            self._told[holder.id] = wishes, serial, time.monotonic()

    def discard(self, key: str) -> None:
        self._unplaced.pop(key, None)
        self._told.pop(key, None)
        if actor := self.actors.pop(key, None):
            ray.kill(actor)


def give_back(ray_node_id: str) -> None:
    """Now, not after the idle timeout. Ray declines while the node has work, or its holder."""

    def insist() -> None:
        deadline, pause_s = time.monotonic() + _GIVE_BACK_S, 0.02
        with log.failure("give a node back", RayError, ConnectionError):
            while time.monotonic() < deadline and not cluster_state.release_idle_node(ray_node_id):
                time.sleep(pause_s := min(1.0, 1.3 * pause_s))

    REAL.spawn("giving a node back", insist)

"""From a request for nodes to their claims on hosts."""

from __future__ import annotations

import functools
import logging
import threading
from dataclasses import dataclass, replace

from ray_slots import metrics
from ray_slots.config.generating.recipes import Recipes
from ray_slots.errors import Refused, TransientError
from ray_slots.fleet import addresses, sync
from ray_slots.fleet.fleet import Fleet
from ray_slots.model.lifecycle import READY, State
from ray_slots.model.nodes import Launch, Node, NodeView, Slot, SlotStatus, make_node_id, token_of
from ray_slots.policy import placement
from ray_slots.protocol import calls
from ray_slots.protocol.codec import digest

logger = logging.getLogger(__name__)
_REASONS_SHOWN = 32
_PATIENCE_S = 60.0  # For a host's answer to a claim. After that the node stays pending.
_REST_S = 3.0


@dataclass
class _Attempt:
    view: NodeView
    decided: threading.Event
    refusal: str = ""


class Claims:
    def __init__(self, fleet: Fleet) -> None:
        # Only the autoscaler has these. Without them a node waits for its caller's commands.
        self.recipes: Recipes | None = None
        self.requested_at: dict[str, float] = {}
        self._fleet = fleet
        self._cache = fleet.cache
        self._runtime = fleet.runtime

    def new_node(self, slot: Slot, node_type: str) -> Node:
        return Node(make_node_id(slot, node_type, self._runtime.token(5)), node_type)

    def _make(self, node_type: str, tags: dict[str, str], slot: Slot, status: SlotStatus) -> Node:
        node_id = self._from_warm(slot, status, node_type) or self.new_node(slot, node_type).id
        return Node(node_id, node_type, claim=self._runtime.token(8), tags=dict(tags))

    def start(self, name: str, node_type: str, tags: dict[str, str], barrier: bool) -> str | None:
        """On that slot, if it is still to be had. The host is asked in the background."""
        with self._cache.changed:
            slot, status = self._cache.slot(name), self._cache.status(name)
            if not (slot and status and placement.serves(status, node_type)):
                return None
            node = self._make(node_type, tags, slot, status)
            view = self._cache.reserve(name, replace(node, is_behind_barrier=barrier))
        self._runtime.spawn("launching a node", self._start, _Attempt(view, self._runtime.event()))
        return view.node.id

    def _start(self, attempt: _Attempt) -> None:
        view = attempt.view
        self._launch(attempt)
        status = self._cache.status(view.slot)
        if attempt.refusal and status and placement.serves(status, view.node.type):
            # Its host gives no reason against the slot, so it would be chosen again at once.
            self._cache.rest(view.host, f"a launch has failed: {attempt.refusal}", _REST_S)

    def create(self, node_type: str, count: int, tags: dict[str, str]) -> tuple[list[str], str]:
        """The ids of the nodes that fit and, if some did not, each slot's reason."""
        # Ray's autoscaler comes here only if `own-launches` does not apply, and must not wait.
        deadline = self._runtime.now() + (1 if self.recipes else _PATIENCE_S)
        started: list[str] = []
        refusals: dict[str, str] = {}
        make = functools.partial(self._make, node_type, tags)
        while placed := self._cache.place(node_type, count - len(started), make, set(refusals)):
            attempts = [_Attempt(view, self._runtime.event()) for view in placed]
            for attempt in attempts:
                self._runtime.spawn("launching a node", self._launch, attempt)
            for attempt in attempts:
                attempt.decided.wait(max(0, deadline - self._runtime.now()))
                if attempt.refusal:
                    refusals[attempt.view.slot] = attempt.refusal
                else:
                    started.append(attempt.view.node.id)
        return started, "" if len(started) >= count else self._reasons(node_type, refusals, started)

    def _from_warm(self, slot: Slot, status: SlotStatus, node_type: str) -> str | None:
        """The id under which the slot's warm node can serve this type."""
        if not ((warm := status.warm) and self.recipes and self.is_fresh(slot, warm)):
            return None
        ids = {
            t: make_node_id(slot, t, token_of(warm.id)) for t in self.recipes.alike(slot, warm.type)
        }
        # A warm node is offered once: if that launch was called off, it goes unused.
        is_spent = any(map(self._cache.node, ids.values()))
        return None if is_spent else ids.get(node_type)

    def _reasons(self, node_type: str, refusals: dict[str, str], started: list[str]) -> str:
        reasons = [
            f"{slot.name}: {refusals.get(slot.name) or placement.refusal(status, node_type)}"
            for slot, status in self._cache.slots()
            if node_type in slot.types and not (status.node and status.node.id in started)
        ]
        reasons += [
            f"{name}: {unseen[1]}"
            for name in self._fleet.spec.hosts
            if (unseen := self._cache.unseen(name)) and not self._cache.slots(name)
        ]
        if (more := len(reasons) - _REASONS_SHOWN) > 0:
            reasons[_REASONS_SHOWN:] = [f"and {more} more"]
        return "; ".join(reasons) or "the type has no other slot; add some"

    def request(self, slot: Slot, node: Node) -> Launch:
        ip = addresses.node_ip(self._fleet, slot.host)
        launch = Launch(node.id, slot, node.type, ip, node.claim, node.tags)
        launch = replace(launch, has_barrier=node.is_behind_barrier)
        if not (recipes := self.recipes):
            return launch
        recipe = recipes.recipe(slot, node.type, node.id)
        settings = recipes.plan.fleet.hosts[slot.host].settings
        order = recipes.order(node.type)
        fingerprint = digest(recipe, slot, ip, settings, order)
        return replace(launch, recipe=recipe, fingerprint=fingerprint, order=order)

    def _offer(self, slot: Slot, node: Node) -> Launch:
        """The request, naming a warm node of another type that can serve it."""
        launch, status = self.request(slot, node), self._cache.status(slot.name)
        warm = status and status.warm
        if warm and warm.type != node.type and self.recipes and self.is_fresh(slot, warm):
            fits = node.type in self.recipes.alike(slot, warm.type)
            return replace(launch, retypes=warm.fingerprint if fits else "")
        return launch

    def is_fresh(self, slot: Slot, warm: Node) -> bool:
        """Whether a warm node was prepared for this head, this file and this environment."""
        if not (self.recipes and warm.type in slot.types and warm.type in self.recipes.plan.types):
            return False
        return self.request(slot, warm).fingerprint == warm.fingerprint

    def _launch(self, attempt: _Attempt) -> None:
        view = attempt.view
        self.requested_at[view.node.id] = self._runtime.now()
        try:
            self._claim(attempt)
        except Exception as error:
            attempt.refusal = str(error)
            logger.info("Node %s did not start on %s: %s", view.node.id, view.slot, error)
            # The claim may have arrived all the same. Ray may then have given the node work, and
            # will take it for its own once its host reports it. Nobody else would ever end it.
            if not (isinstance(error, Refused) or self.recipes):
                self._fleet.terminate([view.node.id], f"its launch was given up: {error}")
        finally:
            self._cache.settle(view)
            attempt.decided.set()
            if not self.recipes or attempt.refusal:
                self.requested_at.pop(view.node.id, None)

    def _claim(self, attempt: _Attempt) -> None:
        view = attempt.view
        connection = self._fleet.connections[view.host]
        timing = connection.host.settings.timing
        wait_s = timing.start_timeout_s + timing.grace_s + timing.cooldown_s
        deadline = None
        tags = view.node.tags
        while (current := self._cache.live.get(view.node.id)) and (
            slot := self._cache.slot(view.slot)
        ):
            connection = self._fleet.connections[view.host]
            if (power := self._fleet.power.get(view.host)) and not connection.up:
                attempt.decided.set()
                power.ensure_on()
            if self.recipes:
                sync.follow_head(connection, self._cache, self.recipes.plan)
            deadline = deadline or self._runtime.now() + wait_s
            if view.node.id not in self._cache.live:
                break  # Terminated during the wait.
            try:
                tags = current.node.tags
                connection.call(calls.Claim(self._offer(slot, replace(view.node, tags=tags))))
                break
            except (Refused, TransientError) as error:
                if self._runtime.now() > deadline or not getattr(error, "soon", True):
                    raise
                if isinstance(error, TransientError):
                    metrics.RETRIES.inc()
            attempt.decided.set()  # Only waiting is left, so the node stays pending.
            self._cache.wait(lambda: self._host_reports_ready(view), 1)
            self._runtime.sleep(0.02)
        with self._cache.changed:
            late = self._cache.pending_tags(view)
            self._cache.settle(view)
        if late is not None and late != tags:  # Set while the claim was on its way.
            connection.insist(calls.SetTags(view.slot, view.node.id, late))

    def _host_reports_ready(self, view: NodeView) -> bool:
        reported = (
            each for each in self._cache.snapshot(view.host).slots if each.name == view.slot
        )
        state = next((each.state for each in reported), State.FREE)
        return not self._cache.unseen(view.host) and state in READY

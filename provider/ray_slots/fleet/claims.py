"""From a request for nodes to their claims on hosts."""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from ray_slots import metrics
from ray_slots.config.generating.recipes import Recipes
from ray_slots.errors import Refused, TransientError
from ray_slots.fleet import addresses, sync
from ray_slots.fleet.fleet import Fleet
from ray_slots.model.lifecycle import READY, State
from ray_slots.model.nodes import Launch, Node, NodeView, Slot, SlotStatus, make_node_id, token_of
from ray_slots.policy import placement
from ray_slots.policy.scheduling.decision import Promise
from ray_slots.protocol import calls
from ray_slots.protocol.codec import digest

logger = logging.getLogger(__name__)
_REASONS_SHOWN = 32
_REST_S = 3.0


@dataclass
class Attempt:
    """One new node, from when it has its slot until its host has answered."""

    view: NodeView
    decided: threading.Event  # Also set if only a wait is left, as for a VM to boot.
    refusal: str = ""


class Claims:
    def __init__(self, fleet: Fleet) -> None:
        # Only the autoscaler has these. Without them a node waits for its caller's commands.
        self.recipes: Recipes | None = None
        self.requested_at: dict[str, float] = {}
        self._fleet = fleet
        self._cache = fleet.cache
        self._runtime = fleet.runtime

    def begin(
        self,
        node_type: str,
        count: int,
        tags: dict[str, str],
        promises: Sequence[Promise] = (),
        held_gpus: Collection[str] = (),
    ) -> list[Attempt]:
        """Give slots to as many new nodes as fit. Their hosts are asked in the background."""
        behind_barrier = {promise.slot for promise in promises if promise.has_barrier}
        attempts = []
        with self._cache.changed:
            slot_map = self._cache.slot_map()
            promised = [
                slot_map.slots[promise.slot].shaped(promise.shape)
                for promise in promises
                if promise.slot in slot_map.slots
            ]
            for slot in placement.choose_slots(slot_map, node_type, count, promised, held_gpus):
                warm_id = self._from_warm(slot, slot_map.statuses[slot.name], node_type)
                node = Node(
                    id=warm_id or self.new_node(slot, node_type).id,
                    type=node_type,
                    claim=self._runtime.token(8),
                    tags=dict(tags),
                    is_behind_barrier=slot.name in behind_barrier,
                    shape=slot.shape,
                )
                view = self._cache.reserve(slot.name, node)
                attempts.append(Attempt(view, decided=self._runtime.event()))
        for attempt in attempts:
            self._runtime.spawn("claiming a slot", self._launch, attempt)
        return attempts

    def await_answers(self, attempts: Sequence[Attempt], deadline: float) -> None:
        """A node whose host has not answered by then stays pending."""
        for attempt in attempts:
            attempt.decided.wait(max(0, deadline - self._runtime.now()))

    def why_too_few(self, node_type: str, attempts: Sequence[Attempt]) -> str:
        """The reason of each slot of the type that has not taken one of these nodes."""
        refusals = {attempt.view.slot: attempt.refusal for attempt in attempts}
        reasons = []
        for slot, status in self._cache.slots():
            if node_type not in slot.types:
                continue
            if slot.name not in refusals:
                is_free = placement.serves(status, node_type)
                why = "kept for other work" if is_free else placement.refusal(status, node_type)
                reasons.append(f"{slot.name}: {why}")
            elif refusals[slot.name]:
                reasons.append(f"{slot.name}: {refusals[slot.name]}")
        for host in self._fleet.spec.hosts:
            if (unseen := self._cache.unseen(host)) and not self._cache.slots(host):
                reasons.append(f"{host}: {unseen[1]}")
        if (more := len(reasons) - _REASONS_SHOWN) > 0:
            reasons[_REASONS_SHOWN:] = [f"and {more} more"]
        return "; ".join(reasons) or "the type has no other slot; add some"

    def new_node(self, slot: Slot, node_type: str) -> Node:
        return Node(make_node_id(slot, node_type, self._runtime.token(5)), node_type)

    def _from_warm(self, slot: Slot, status: SlotStatus, node_type: str) -> str | None:
        """The id under which the slot's warm node can serve this type."""
        if not ((warm := status.warm) and self.recipes and self.is_fresh(slot, warm)):
            return None
        token = token_of(warm.id)
        ids = {
            kind: make_node_id(slot, kind, token) for kind in self.recipes.alike(slot, warm.type)
        }
        # A warm node is offered once: if that launch was called off, it goes unused.
        is_spent = any(map(self._cache.node, ids.values()))
        return None if is_spent else ids.get(node_type)

    def request(self, slot: Slot, node: Node) -> Launch:
        ip = addresses.node_ip(self._fleet, slot.host)
        launch = Launch(
            node_id=node.id,
            slot=slot,
            type=node.type,
            node_ip=ip,
            claim=node.claim,
            tags=node.tags,
            has_barrier=node.is_behind_barrier,
        )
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
        if not (
            self.recipes and warm.type in slot.node_types and warm.type in self.recipes.plan.types
        ):
            return False
        return self.request(slot, warm).fingerprint == warm.fingerprint

    def _launch(self, attempt: Attempt) -> None:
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
        if self.recipes and attempt.refusal:
            self._rest_if_unexplained(attempt)

    def _rest_if_unexplained(self, attempt: Attempt) -> None:
        """If its host gives no reason against the slot, it would be chosen again at once."""
        view = attempt.view
        status = self._cache.status(view.slot)
        if status and placement.serves(status, view.node.type):
            self._cache.rest(view.host, f"a launch has failed: {attempt.refusal}", _REST_S)

    def _claim(self, attempt: Attempt) -> None:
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
                shaped = slot.shaped(view.node.shape)
                connection.call(calls.Claim(self._offer(shaped, replace(view.node, tags=tags))))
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
        states = {status.name: status.state for status in self._cache.snapshot(view.host).slots}
        state = states.get(view.slot, State.FREE)
        return not self._cache.unseen(view.host) and state in READY

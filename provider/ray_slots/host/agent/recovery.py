"""Mending a slot's record where it disagrees with what is running."""

from __future__ import annotations

from dataclasses import replace

from ray_slots.host.agent.machine import Census, Machine
from ray_slots.host.state import cleanup, presence
from ray_slots.host.state.ledger import Ledger
from ray_slots.model.lifecycle import LIVE, State
from ray_slots.model.nodes import Node
from ray_slots.model.spec import HostSettings
from ray_slots.protocol import control, records
from ray_slots.protocol.records import Record
from ray_slots.system import log, store
from ray_slots.system.errors import HostError

_STALLED_S = 5.0  # After the grace period, before a silent supervisor is overruled.
_UP = State.RUNNING, State.DRAINING
OUT_OF_SIGHT = "runs in another network namespace; run this outside the sandbox or container"


class Recovery:
    def __init__(self, settings: HostSettings, ledger: Ledger, machine: Machine) -> None:
        self.sweeping: set[str] = set()
        self._settings = settings
        self._ledger = ledger
        self._machine = machine

    def record(self, census: Census | None = None) -> Record:
        """The record as it should be. The caller holds the lock."""
        try:
            record = self._ledger.read()
        except records.Damaged:
            log.note(f"the record of {self._ledger.slot} is damaged, and is being rebuilt")
            return self._with_orphan(self._rebuild())
        if not record.boot:  # It has never been written, or has been deleted.
            record = self._with_orphan(record)
        if record.node and record.state in _UP and not self._ledger.covers(record.node.id):
            record = self._ledger.vacate(record)  # Its supervisor got no further.
        listed = {self._scope(node.id): node for node in (record.node, record.warm) if node}
        if (node := record.node) and self._was_never_released(record, node):
            cause = "the host program ended before it had given the warm node its GPUs"
            record = self._ledger.move(record, State.STOPPING, cause)
            self.sweep(node, cause, grace_s=0)
        if census and set(listed) == self._scopes(census) and not self._is_overdue(record):
            return record
        running = self._scopes(self._machine.census())  # Afresh, now that the lock is held.
        if not listed and running - set(map(self._scope, record.ended)):
            return self._rebuild(record)
        for scope, node in listed.items():
            if scope not in running and not presence.is_alive(self._ledger.directory, scope):
                record = self._bury(record, node)
            elif scope in running and self._is_overdue(record) and not self._answers(scope, record):
                self.sweep(node, "its supervisor stalled", grace_s=0)
        return record

    def require_in_sight(self, node_id: str) -> None:
        scope = self._scope(node_id)
        hidden = scope not in self._machine.census().scopes
        if hidden and presence.is_alive(self._ledger.directory, scope):
            raise HostError(f"node {node_id} {OUT_OF_SIGHT}")

    def _scope(self, node_id: str) -> str:
        return control.scope_of(self._ledger.scope, node_id)

    def _scopes(self, census: Census) -> set[str]:
        of_slot = (scope for scope in census.scopes if scope.startswith(self._ledger.scope))
        return {scope for scope in of_slot if self._ledger.covers(scope.rpartition("/")[2])}

    def _is_overdue(self, record: Record) -> bool:
        limit = record.changed_at + self._settings.timing.grace_s + _STALLED_S
        is_ours_to_end = not (self.sweeping or self._ledger.read_only)
        return (
            record.state is State.STOPPING
            and is_ours_to_end
            and self._machine.runtime.now() > limit
        )

    def _was_never_released(self, record: Record, node: Node) -> bool:
        """A claim records the node and then releases it. It can be cut off between the two."""
        is_late = self._machine.runtime.now() > record.changed_at + _STALLED_S
        is_waiting = record.state is State.STARTING and node.reused and not node.ray_up
        if self._ledger.read_only or not (is_late and is_waiting):
            return False
        answer = self._machine.ask(self._scope(node.id), control.Describe(), 0.5)
        return answer is not None and answer.warm

    def _answers(self, scope: str, record: Record) -> bool:
        return self._machine.ask(scope, control.Stop(record.reason)) is not None

    def _bury(self, record: Record, node: Node) -> Record:
        rebooted = record.boot not in ("", store.boot_id())
        cause = "its guard and its supervisor were killed, or could not record why they ended"
        cause = "its host restarted" if rebooted else cause
        if node is record.node and record.state in LIVE:
            record = self._ledger.move(record, State.STOPPING, cause)
        if not self._ledger.read_only:
            self.sweep(node, cause, self._settings.timing.grace_s)
            return record
        if record.warm and record.warm.id == node.id:
            return replace(record, warm=None)
        return replace(record, reason=f"{record.reason}; `ray up` or `ray down` cleans up")

    def _rebuild(self, readable: Record | None = None) -> Record:
        """Ownership comes from what is running, never from a file alone."""
        record = readable or Record(ended=self._ledger.ended_ids())
        for scope in self._scopes(self._machine.census()):
            answer = self._machine.ask(scope, control.Describe())
            if answer is None:
                raise HostError("the slot's supervisor is not answering", soon=True)
            if answer.warm and answer.ending and readable:
                continue  # Its supervisor has taken it off the record, and is about to exit.
            if answer.warm:
                return self._ledger.save(replace(record, warm=answer.node))
            state = State.RUNNING if answer.node.up_at else State.STARTING
            state = State.DRAINING if answer.drain_s is not None or answer.node.gives_way else state
            state = State.STOPPING if answer.ending else state
            rebuilt = Record(state, "its record was rebuilt", answer.node, ended=record.ended)
            rebuilt = replace(rebuilt, changed_at=self._machine.runtime.now())
            if self._ledger.is_lingering or not answer.node.handed_on:
                return self._ledger.save(rebuilt)
            self._ledger.apart(answer.node.id).save(rebuilt)
        if readable is None and any(
            map(self._ledger.covers, presence.held(self._ledger.directory))
        ):
            raise HostError(f"its record is damaged, and its node {OUT_OF_SIGHT}")
        return readable or self._ledger.save(record)

    def _with_orphan(self, record: Record) -> Record:
        """A node that has lost its record, its guard and its supervisor still has to be ended."""
        marks = list(filter(self._ledger.covers, presence.abandoned(self._ledger.directory)))
        if record.node or not marks:
            return record
        running = self._scopes(self._machine.census())
        for node_id in (f"unknown-{mark}" for mark in marks):
            if self._scope(node_id) not in running:
                node = Node(node_id, "", directory=self._machine.node_directory(node_id))
                reason = "its record was lost, and its guard and its supervisor were killed"
                record = replace(record, state=State.STOPPING, reason=reason, node=node)
                return self._ledger.save(record)
        return record

    def sweep(self, node: Node, cause: str, grace_s: float) -> None:
        """End what is left of a node, without its supervisor and in the background."""

        def sweep() -> None:
            try:
                # If this fails, the next look at the slot tries again.
                with log.failure(f"clean up after {node.id}", OSError, HostError):
                    if self._machine.sweep(self._scope(node.id), grace_s):
                        cleanup.finish(self._settings, self._ledger, node, cause, failed=False)
            finally:
                self.sweeping.discard(node.id)

        if node.id not in self.sweeping:
            log.note(f"cleaning up after {node.id}: {cause}")
            self.sweeping.add(node.id)
            self._machine.runtime.spawn("cleaning up", sweep)

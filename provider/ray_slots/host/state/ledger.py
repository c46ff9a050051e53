"""One slot's record and history. Every change of state goes through `Ledger.move`.

A node that hands on GPUs **lingers**: it gets a record of its own, and its slot is free again.
"""

from __future__ import annotations

import contextlib
import os
from dataclasses import replace
from typing import Any

from ray_slots.host.state.changes import announce
from ray_slots.model.lifecycle import TRANSITIONS, Event, InvalidTransition, State
from ray_slots.model.nodes import home_slot, is_head, lingering_name, lingering_token, token_of
from ray_slots.model.spec import HostSettings
from ray_slots.policy import health
from ray_slots.protocol import paths, records
from ray_slots.protocol.codec import digest
from ray_slots.protocol.records import Record
from ray_slots.system import log, store
from ray_slots.system.runtime import REAL, Runtime

HISTORY_BYTES = 128 * 1024
_REMEMBERED_NODES = 32


def _lingering_folder(settings: HostSettings) -> str:
    return os.path.join(paths.host_dir(settings), paths.LINGERING)


def lingering_names(settings: HostSettings) -> list[str]:
    with contextlib.suppress(FileNotFoundError):  # No node has handed on a GPU yet.
        stored = sorted(os.listdir(_lingering_folder(settings)))
        return [f"{settings.name}/{name}" for name in stored if not name.endswith(".tmp")]
    return []


class Ledger:
    def __init__(
        self, settings: HostSettings, slot: str, read_only: bool = False, runtime: Runtime = REAL
    ) -> None:
        """A `read_only` ledger works changes out, and stores none."""
        self.slot = slot
        self.read_only = read_only
        self.directory = paths.slot_dir(settings, slot)
        self.log_path = os.path.join(self.directory, paths.LOG)
        self.scope = digest(self.directory)[:12]
        self._settings = settings
        self._runtime = runtime
        self.path = os.path.join(self.directory, "record.json")
        if self.is_lingering:  # All else is still its home slot's.
            self.path = os.path.join(_lingering_folder(settings), slot.rpartition("/")[2])
        self._history_path = os.path.join(self.directory, "history.jsonl")
        # What a full or read-only disk would not take, and the stored record that it supersedes.
        self._unsaved: tuple[Record | None, Record] | None = None

    @property
    def is_lingering(self) -> bool:
        return bool(lingering_token(self.slot))

    def _named(self, slot: str) -> Ledger:
        return Ledger(self._settings, slot, self.read_only, self._runtime)

    def apart(self, node_id: str) -> Ledger:
        """The one that this node has, or would have, while it lingers."""
        return self._named(lingering_name(self.slot, node_id))

    def covers(self, node_id: str) -> bool:
        """Whether it is this record that should have such a node of the slot's."""
        if self.is_lingering:
            return token_of(node_id) == lingering_token(self.slot)
        return not os.path.exists(self.apart(node_id).path)

    def of_node(self, node_id: str) -> Ledger:
        return self if self.covers(node_id) else self.apart(node_id)

    def locked(self, timeout_s: float = 10) -> contextlib.AbstractContextManager[None]:
        if self.read_only:
            return contextlib.nullcontext()  # A record is replaced in one step.
        return store.locked(self.directory, timeout_s)

    def read(self) -> Record:
        """Raises `records.Damaged` if the record has to be rebuilt."""
        stored = self._stored()
        if self._unsaved and self._unsaved[0] == stored:
            return self._unsaved[1]
        if stored is None:
            raise records.Damaged(self.path)
        if stored.boot and stored.boot != store.boot_id():
            return replace(stored, changed_at=0, ended_at=0, cool_until=0)
        return stored

    def _stored(self) -> Record | None:
        try:
            return records.load(Record, self.path) or Record()
        except records.Damaged:
            return None

    def save(self, record: Record, must: bool = False) -> Record:
        """Only a claim `must` reach the disk: a node has to be able to end without one."""
        if self.read_only:
            return record
        record = replace(record, boot=store.boot_id())
        try:
            if self.is_lingering and not record.node:
                store.remove(self.path)
            else:
                store.write_private(self.path, records.dumps(record))
            self._unsaved = None
        except OSError as error:
            log.note(f"cannot write the record of {self.slot}: {error.strerror}")
            if must:
                raise
            self._unsaved = (self._stored(), record)
        announce(self._settings.state_dir)
        return record

    def move(self, record: Record, target: State, cause: str = "", **changes: Any) -> Record:
        """Make one transition. The caller holds the lock."""
        if (record.state, target) not in TRANSITIONS:
            raise InvalidTransition(self.slot, record.state, target, self.history())
        after = replace(
            record, state=target, reason=cause, changed_at=self._runtime.now(), **changes
        )
        after = self.save(after, must=target is State.STARTING)
        if not self.read_only:
            self.add_event(record, after, cause or TRANSITIONS[record.state, target])
        return after

    def add_event(self, before: Record, after: Record, cause: str) -> None:
        node = after.node or before.node
        node_id, node_type = (node.id, node.type) if node else (None, after.cached_type)
        now = self._runtime.wall_time()
        event = Event(now, self.slot, before.state, after.state, cause, node_id, node_type)
        store.trim(self._history_path, HISTORY_BYTES)
        store.append(self._history_path, records.dumps(event))

    def release(
        self, node_id: str, cause: str, failed: bool = False, is_clean: bool = False
    ) -> Record:
        """Record that nothing of a node is left. The caller holds the lock."""
        record = self.read()
        now = self._runtime.now()
        failure: dict[str, Any] = (
            {"failures": record.failures + 1, "failure": cause} if failed else {}
        )
        if record.warm and token_of(record.warm.id) == token_of(node_id):
            return self.save(replace(record, warm=None))
        if not record.node or token_of(record.node.id) != token_of(node_id):
            return record
        if record.state is not State.STOPPING:
            record = self.move(record, State.STOPPING, cause)
        pause = self._settings.timing.pause_s(is_clean)
        if failed:
            pause = max(pause, health.start_backoff_s(record.failures + 1))
        assert record.node
        if self.is_lingering:
            self._named(home_slot(self.slot)).remember_end(record.node.id)
        kept = self._settings.cache and not failed and not is_head(self.slot)
        return self.move(
            record,
            State.COOLING,
            node=None,
            cached_type=record.node.type if kept else None,
            ended=(*record.ended, record.node.id)[-_REMEMBERED_NODES:],
            ended_at=now,
            cool_until=now if is_head(self.slot) else now + pause,
            **failure,
        )

    def remember_end(self, node_id: str) -> None:
        with contextlib.suppress(records.Damaged):  # It is rebuilt from the history.
            record = self.read()
            self.save(replace(record, ended=(*record.ended, node_id)[-_REMEMBERED_NODES:]))

    def vacate(self, record: Record) -> Record:
        """Free the slot of a node that has its own record by now. The caller holds the lock."""
        assert record.node
        now = self._runtime.now()
        return self.move(
            record,
            State.COOLING,
            f"its node has handed on GPUs, and lingers as {self.apart(record.node.id).slot}",
            node=None,
            cached_type=record.node.type if self._settings.cache else None,
            ended_at=now,
            cool_until=now + self._settings.timing.pause_s(is_clean=True),
        )

    def ended_ids(self) -> tuple[str, ...]:
        """A record's `ended`, as far as the history can tell it."""
        ends = (event for event in self.history() if event.source is State.STOPPING)
        return tuple(event.node_id for event in ends if event.node_id)[-_REMEMBERED_NODES:]

    def history(self) -> list[Event]:
        events = []
        for path in (self._history_path + ".1", self._history_path):
            for line in store.tail(path, 4 * HISTORY_BYTES).splitlines():
                with contextlib.suppress(records.Damaged):  # A line cut short by a crash.
                    events.append(records.loads(Event, line, path))
        return events

"""A node as its supervisor knows it, and as its slot's record shows it."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import Any

from ray_slots.host.state.ledger import Ledger
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Node
from ray_slots.protocol import records
from ray_slots.protocol.records import Record
from ray_slots.system import log, store
from ray_slots.system.errors import HostError
from ray_slots.system.runtime import Runtime


class NodeRecord:
    """The node goes on even if its record cannot be read or written."""

    def __init__(self, ledger: Ledger, node: Node, runtime: Runtime) -> None:
        self.node = node
        self._ledger = ledger
        self._runtime = runtime

    @contextlib.contextmanager
    def _locked(self) -> Iterator[Record | None]:
        """None if it cannot be had, or is about another node."""
        with contextlib.ExitStack() as stack:
            record = None
            with log.failure("read the record", OSError, HostError, records.Damaged):
                stack.enter_context(self._ledger.locked())
                record = self._ledger.read()
            ours = record and self.node.id in [n.id for n in (record.node, record.warm) if n]
            yield record if ours else None

    def note(self, **changes: Any) -> None:
        self.node = replace(self.node, **changes)
        with self._locked() as record:
            if record and record.node:
                self._ledger.save(replace(record, node=replace(record.node, **changes)))
            elif record and record.warm:
                self._ledger.save(replace(record, warm=replace(record.warm, **changes)))

    def declare_up(self, tags: dict[str, str]) -> None:
        self.node = replace(self.node, up_at=self._runtime.wall_time())
        with self._locked() as record:
            if not (record and record.node):
                return
            tags = {**record.node.tags, **tags}
            self.node = replace(record.node, tags=tags, up_at=self.node.up_at)
            if record.state is State.STARTING:
                self._ledger.move(record, State.RUNNING, node=self.node, failures=0, failure="")
            else:
                self._ledger.save(replace(record, node=self.node))

    def tell(self, news: str) -> None:
        """Of something that has happened to the node, and has not changed its slot's state."""
        store.append(self._ledger.log_path, f"--- {time.ctime()}: {news}\n".encode())
        with self._locked() as record:
            if record:
                self._ledger.add_event(record, record, news)
        self.note(notice=f"{time.strftime('%F %T UTC', time.gmtime())}: {news}")

    def declare_draining(self, cause: str) -> bool:
        """False unless it was running."""
        with self._locked() as record:
            if record and record.state is State.RUNNING:
                self._ledger.move(record, State.DRAINING, cause)
                return True
        return False

    def hand_on(self, gpus: Collection[str]) -> None:
        """Unlike the other changes, this one must reach the disk."""
        if not gpus:
            return
        with self._locked() as record:
            if not (record and record.node and record.state in (State.RUNNING, State.DRAINING)):
                raise HostError("the node's record does not show it as running")
            keys = dict(zip(record.node.gpus, record.node.gpu_keys))
            node = replace(
                record.node,
                handed_on=(*record.node.handed_on, *gpus),
                gpu_keys=tuple(key for gpu, key in keys.items() if gpu not in gpus),
            )
            ledger = self._ledger if self._ledger.is_lingering else self._ledger.apart(node.id)
            apart = Record(record.state, record.reason, node, changed_at=record.changed_at)
            ledger.save(apart, must=True)
            if ledger is not self._ledger:
                self._ledger.vacate(record)
            ledger.add_event(apart, apart, f"it has handed on GPU {', '.join(gpus)}")
            self._ledger = ledger
            self.node = node

    def declare_stopping(self, cause: str) -> None:
        with self._locked() as record:
            if record and record.node and record.state is not State.STOPPING:
                self._ledger.move(record, State.STOPPING, cause)

    def explain(self, reason: str) -> None:
        with self._locked() as record:
            if record and record.reason != reason:
                self._ledger.save(replace(record, reason=reason))

"""Ending a cluster: for `ray down`, and for `--stop`."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Collection

from ray_slots.errors import SlotsError
from ray_slots.fleet.connection import Connection
from ray_slots.fleet.fleet import Fleet
from ray_slots.model.nodes import HEAD, SlotStatus, is_head
from ray_slots.protocol import calls, paths, records
from ray_slots.protocol import plan as plans
from ray_slots.protocol.jobs import CancelJobs, ListJobs
from ray_slots.system.users import caller

logger = logging.getLogger(__name__)
_BEYOND_GRACE_S = 60.0
_LAST_OUTPUT_S = 3.0
_REMOVE_S = 900.0


def stored_plan(fleet: Fleet) -> plans.Plan | None:
    """What the last `ray up` told the head, if the head can say."""
    head = fleet.connections[fleet.spec.head]
    try:
        text = head.insist(calls.Get(paths.PLAN_FILE)) if head.up else ""
        return records.loads(plans.Plan, text.encode(), paths.PLAN_FILE) if text else None
    except (SlotsError, records.Damaged) as error:
        logger.warning(
            "The head's plan cannot be read, so hosts that left it are unknown: %s",
            error,
        )
        return None


def cancel_jobs(head: Connection, who: str) -> None:
    """Before the head's Ray ends, so that their last output and their exit codes are kept."""
    runtime = head.runtime
    deadline = runtime.now() + head.host.settings.timing.grace_s + _LAST_OUTPUT_S
    with contextlib.suppress(SlotsError):  # The queue is not running. They end with their nodes.
        numbers = tuple(job.number for job in head.call(ListJobs(with_ended=False)))
        while numbers and runtime.now() < deadline:
            left = head.call(CancelJobs(numbers, who))
            numbers = tuple(job.number for job in left)
            runtime.sleep(0.1)


class Teardown:
    def __init__(self, fleet: Fleet) -> None:
        self.complete = False
        self._fleet = fleet
        fleet.await_contact([fleet.spec.head])
        # The file may no longer name every host that has a node.
        if plan := stored_plan(fleet):
            known = [*plan.fleet.hosts.values(), *plan.retired]
            fleet.add_retired([host for host in known if host.name not in fleet.connections])
        self.unreachable = fleet.reach_all()

    def remaining(self, host: str) -> dict[str, SlotStatus]:
        """By id: every node that still has a process, warm and stopping ones too."""
        reported = self._fleet.cache.snapshot(host).slots
        return {
            node.id: status for status in reported for node in (status.node, status.warm) if node
        }

    def stop(self, node_ids: Collection[str]) -> None:
        """Stop these nodes and wait for them. With the head among them, the whole cluster ends."""
        found = {i: s for host in self._fleet.reachable() for i, s in self.remaining(host).items()}
        if any(is_head(found[node_id].name) for node_id in node_ids if node_id in found):
            return self.everything()
        self._raise(self._fleet.each(self._fleet.reachable(), lambda c: self._end(c, node_ids)))

    def everything(self) -> None:
        fleet = self._fleet
        head = [name for name in fleet.reachable() if name == fleet.spec.head]
        fleet.each(head, self._silence_head)  # First, so that nothing starts more workers.
        workers = [name for name in fleet.reachable() if name not in head]
        results = fleet.each([*workers, *head], self._clear_workers)
        # A process on the head may be doing this, so the head's own turn comes last.
        # A VM that seems off may be one that the autoscaler had just begun to start.
        clean = [
            n for n in fleet.connections if fleet.is_off(n) or (n in workers and not results[n])
        ]
        results.update(fleet.each(clean, self._power_off))
        results.update(fleet.each([n for n in head if not results[n]], self._clear_head))
        self._raise(results)
        self.complete = True

    def _silence_head(self, connection: Connection) -> None:
        for node_id, status in self.remaining(connection.host.name).items():
            if is_head(status.name) and status.node and status.node.ray_up:
                cancel_jobs(connection, caller())
                wait_s = connection.host.settings.timing.grace_s + _BEYOND_GRACE_S
                connection.call(calls.StopNodesRay(status.name, node_id), wait_s)

    def _clear_workers(self, connection: Connection) -> None:
        name = connection.host.name
        # Twice, because a claim from the autoscaler's last moment may still be under way.
        for _ in range(2):
            connection.insist(calls.Refresh())
            self._end(
                connection, [i for i, s in self.remaining(name).items() if not is_head(s.name)]
            )
        if name != self._fleet.spec.head:
            self._clear_head(connection)  # An earlier file may have had its head here.

    def _clear_head(self, connection: Connection) -> None:
        connection.insist(calls.ClearCluster())
        self._end(connection, list(self.remaining(connection.host.name)))
        deadline = self._fleet.runtime.now() + 5
        while connection.insist(calls.CountSupervisors()) and self._fleet.runtime.now() < deadline:
            self._fleet.runtime.sleep(0.02)
        container = self._fleet.spec.containers.get(HEAD)
        connection.insist(calls.RemoveContainers(container.engine if container else ""), _REMOVE_S)
        if connection.host.name == self._fleet.spec.head:
            self._power_off(connection)

    def _power_off(self, connection: Connection) -> None:
        power = self._fleet.power.get(connection.host.name)
        if power and (left_on := power.stop_if_ours()):
            print(f"The VM of host {connection.host.name} is left on: {left_on}.")

    def _end(self, connection: Connection, node_ids: Collection[str]) -> None:
        name = connection.host.name

        def left() -> dict[str, SlotStatus]:
            return {i: status for i, status in self.remaining(name).items() if i in node_ids}

        if nodes := {node_id: status.name for node_id, status in left().items()}:
            connection.insist(calls.StopNodes(nodes, f"taken down by {caller()}"))
        wait_s = connection.host.settings.timing.grace_s + _BEYOND_GRACE_S
        if not self._fleet.cache.wait(lambda: not left(), wait_s):
            stuck = "; ".join(f"{status.name}: {status.reason}" for status in left().values())
            raise connection.error or SlotsError(f"nodes have not ended ({stuck})")

    def _raise(self, results: dict[str, SlotsError | None]) -> None:
        failures = {**self.unreachable, **{name: e for name, e in results.items() if e}}
        if failures:
            lines = "".join(f"\n  {name}: {error.message}" for name, error in failures.items())
            raise SlotsError(
                f"these hosts may still have nodes; run `ray down` again when they answer:{lines}"
            )

"""The requests about a cluster's containers."""

from __future__ import annotations

from typing import Any

from ray_slots.host.agent.service import Host
from ray_slots.host.container import filling, shares
from ray_slots.host.container.lifecycle import RunningContainers
from ray_slots.model.containers import ContainerOrder
from ray_slots.protocol import control
from ray_slots.system.errors import HostError


class Containers:
    def __init__(self, host: Host) -> None:
        self._host = host
        self._settings = host.settings
        self._containers = RunningContainers(host.settings)

    def enter(
        self, slot: str, node_id: str, order: ContainerOrder, may_move: bool
    ) -> control.Entered:
        scope = self._host.reachable_scope(slot, node_id)
        shares.open_up(self._settings)
        return control.ask(scope, control.Enter(order, may_move), None)

    def fill(self) -> None:
        for name in self._containers.all_running():
            filling.Filling(self._settings, name).follow()

    def copy(self, container: str, name: str, arguments: dict[str, Any]) -> Any:
        if not self._containers.answers(container):
            raise HostError(f"the container {container} is not running; run `ray up`")
        with control.connect(self._containers.socket(container), filling.PIECE_S) as connection:
            control.send(connection, {"op": name, **arguments})
            return control.receive(connection)[0]

    def remove(self, engine: str) -> None:
        self._containers.remove_unwanted(engine)
        shares.remove_if_empty(self._settings)

"""Checks of each host's container engine, and of the images that its nodes need."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ray_slots.errors import Refused
from ray_slots.fleet.connection import Connection
from ray_slots.fleet.fleet import Fleet
from ray_slots.launcher.checks.findings import Finding, verdict
from ray_slots.model.containers import Container
from ray_slots.model.nodes import HEAD, Slot
from ray_slots.policy import containers, health
from ray_slots.protocol import questions

_TRY_S = 600.0


def needed(fleet: Fleet, host: str) -> dict[Container, list[Slot]]:
    """Each container that the host's nodes may need, with the slots that would use it."""
    by_type = fleet.spec.containers
    found: dict[Container, list[Slot]] = {}
    if by_type and host == fleet.spec.head:
        found[by_type[HEAD]] = []
    for slot, _ in fleet.cache.slots(host) if by_type else ():
        for container in dict.fromkeys(by_type[node_type] for node_type in slot.types):
            found.setdefault(container, []).append(slot)
    return found


class Images:
    def __init__(self, fleet: Fleet, config: dict[str, Any]) -> None:
        self.usable: list[tuple[str, Container]] = []  # With the host that has the image.
        self._fleet = fleet
        # They may install the engine, log in to a registry or build the image.
        lists = [config, *config["available_node_types"].values()]
        self._may_change = any(commands.get("initialization_commands") for commands in lists)

    def check(self, connection: Connection) -> Iterator[Finding]:
        host, level = connection.host, "warning" if self._may_change else "failure"
        said = set()
        for container, slots in needed(self._fleet, host.name).items():
            reads_gpus = host.settings.check_gpus and any(slot.gpus for slot in slots)
            try:
                inside = connection.call(questions.TryImage(container, reads_gpus), _TRY_S)
            except Refused as error:
                if error.message not in said:
                    yield Finding(host.name, "container", level, error.message)
                said.add(error.message)
                continue
            if inside is None:
                text = f"{container.image} has yet to be pulled, and is checked only after that"
                yield Finding(host.name, "container", "ok", text)
                continue
            self.usable.append((host.name, container))
            problems = _unseen_gpus(connection, container, slots, inside) if reads_gpus else []
            yield from verdict(host.name, "container", problems, f"{container.image} starts", level)
            yield from self._small_shm(connection, container, slots, inside.shm)

    def _small_shm(
        self, connection: Connection, container: Container, slots: list[Slot], shm: int
    ) -> Iterator[Finding]:
        assert connection.facts
        name, host_shm = connection.host.name, connection.facts.shm
        nodes = len(self._fleet.cache.slots(name)) + 1
        if any(containers.within_shm(slot, shm, host_shm, nodes) != slot for slot in slots):
            text = (
                f"a container of {container.image} has only {shm // 2**20} MiB of /dev/shm, so"
                " object stores are smaller, or are files; raise --shm-size in `run_options`"
            )
            yield Finding(name, "memory", "warning", text)


def _unseen_gpus(
    connection: Connection, container: Container, slots: list[Slot], inside: questions.Inside
) -> list[str]:
    assert connection.facts
    gpus = {ref: health.find_gpu(connection.facts.gpus, ref) for slot in slots for ref in slot.gpus}
    unseen = [r for r, gpu in gpus.items() if gpu and gpu.uuid and gpu.uuid not in inside.gpu_uuids]
    return [containers.lacks_gpus(container, unseen, inside.gpu_error)] if unseen else []

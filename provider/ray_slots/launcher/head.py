"""Claiming the head's place on its host."""

from __future__ import annotations

from dataclasses import replace

from ray_slots.config.reading import slots as slot_config
from ray_slots.errors import Refused, SlotsError
from ray_slots.fleet import addresses
from ray_slots.fleet.fleet import Fleet
from ray_slots.model.containers import ContainerOrder
from ray_slots.model.nodes import HEAD, Launch, make_node_id
from ray_slots.model.spec import FleetSpec
from ray_slots.protocol import calls
from ray_slots.protocol.codec import digest


def fingerprint(fleet: FleetSpec) -> str:
    """Of what a head is given when it is claimed, such as `env`, and keeps from then on."""
    return digest(fleet.hosts[fleet.head].settings)


def claim(fleet: Fleet, node_type: str, tags: dict[str, str], ports: dict[str, int]) -> str:
    """The new node's id. It waits for the commands of Ray's launcher."""
    runtime, connection = fleet.runtime, fleet.connections[fleet.spec.head]
    if power := fleet.power.get(fleet.spec.head):
        power.ensure_on()
    connection.link()
    assert connection.facts
    fleet.await_contact()  # The head's address may depend on where its workers are.
    slot = slot_config.head_slot(fleet.spec, connection.facts)
    node_id = make_node_id(replace(slot, name=slot.host), HEAD, runtime.token(5))
    ip = addresses.node_ip(fleet, slot.host)
    launch = Launch(node_id, slot, node_type, ip, runtime.token(8), tags, wanted_ports=ports)
    launch = replace(launch, fingerprint=fingerprint(fleet.spec))
    if container := fleet.spec.containers.get(HEAD):  # It is started later, by `Up`.
        launch = replace(launch, order=ContainerOrder(container))

    deadline = runtime.now() + connection.host.settings.timing.grace_s + 30
    while True:
        try:
            connection.insist(calls.Claim(launch))
        except Refused as error:  # `soon`: the head that this one replaces is still ending.
            if not error.soon or runtime.now() > deadline:
                raise SlotsError(f"the head cannot start on {slot.host}: {error}") from None
            runtime.sleep(0.1)
        else:
            return node_id

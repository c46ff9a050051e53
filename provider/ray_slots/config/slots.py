"""A host's slot entries as slots, completed with what the host has said about itself."""

from __future__ import annotations

from collections.abc import Mapping

from ray_slots.config.spec import FleetSpec, HostSpec, SlotGroup
from ray_slots.core import health
from ray_slots.core.model import Facts, Slot

_OBJECT_STORE_SHARE = 0.3  # As Ray divides a whole machine.
_LEAST_OBJECT_STORE = 80 * 2**20
_HEAD_OBJECT_STORE = 8 * 2**30


def every_gpu(facts: Facts) -> tuple[str, ...]:
    """What `gpus: all` means: each GPU, or its instances where MIG splits it."""
    return tuple(
        ref
        for gpu in facts.gpus
        for ref in ([str(each.uuid) for each in gpu.instances] or [str(gpu.index)])
    )


def _refs(group: SlotGroup, facts: Facts | None) -> tuple[str, ...]:
    return group.gpus or (every_gpu(facts) if facts else ())


def _parts(host: HostSpec, facts: Facts) -> int:
    listed = sum(len(_refs(group, facts)) for group in host.groups)
    return max(listed, len(every_gpu(facts)), 1)


def _object_store(host: HostSpec, facts: Facts, gpus: int) -> int:
    parts = _parts(host, facts)
    # One more part of /dev/shm is left for a head, and for the programs that also use it.
    room = min(facts.memory * _OBJECT_STORE_SHARE / parts, facts.shm / (parts + 1))
    return max(_LEAST_OBJECT_STORE, int(room * gpus))


def host_slots(fleet: FleetSpec, host: HostSpec, facts: Facts | None, position: int) -> list[Slot]:
    """`position` is how many slots come before this host's in the file."""
    slots: list[Slot] = []
    for group in host.groups:
        refs, width = _refs(group, facts), group.gpus_per_slot
        cpus, memory, object_store = group.cpus, group.memory, group.object_store_memory
        if facts:
            parts = _parts(host, facts)
            cpus = cpus or facts.cpus * width // parts
            object_store = object_store or _object_store(host, facts, width)
            memory = memory or max(0, facts.memory * width // parts - object_store)
        first_rank = position + len(slots) if group.rank is None else group.rank
        for number in range(len(refs) // width):
            gpus = refs[number * width : (number + 1) * width]
            rank = first_rank + number
            stages = {each: fleet.stages[each] for each in group.types if each in fleet.stages}
            slots.append(
                Slot(
                    name=f"{host.name}/{'+'.join(ref[:12] for ref in gpus)}",
                    host=host.name,
                    gpus=gpus,
                    types=group.types,
                    rank=rank,
                    cpus=max(1, cpus),
                    memory=memory,
                    object_store_memory=object_store,
                    accelerator=_accelerator(gpus, facts),
                    env=group.env,
                    service_ports={each: stage.ports(rank) for each, stage in stages.items()},
                )
            )
    return slots


def _accelerator(refs: tuple[str, ...], facts: Facts | None) -> str | None:
    found = [health.find_gpu(facts.gpus, ref) if facts else None for ref in refs]
    models = {health.accelerator_type(gpu.name) if gpu else None for gpu in found}
    return models.pop() if len(models) == 1 else None


def head_slot(fleet: FleetSpec, facts: Facts) -> Slot:
    host = fleet.hosts[fleet.head]
    # Beside slots the head takes no more than one of them; alone it takes Ray's own default.
    share = min(_object_store(host, facts, 1), _HEAD_OBJECT_STORE) if host.groups else 0
    return Slot(fleet.head_slot, host.name, (), (), object_store_memory=share)


def fleet_slots(fleet: FleetSpec, facts: Mapping[str, Facts]) -> dict[str, list[Slot]]:
    by_host, position = {}, 0
    for name, host in fleet.hosts.items():
        by_host[name] = host_slots(fleet, host, facts.get(name), position)
        position += len(by_host[name])
    return by_host


def port_clashes(host: HostSpec, slots: list[Slot]) -> list[str]:
    mistakes = []
    owners: dict[int, str] = {}
    settings = host.settings
    for slot in slots:
        for stage, ports in slot.service_ports.items():
            for port in ports:
                where = f"provider.stages.{stage}: port {port} of slot {slot.name}"
                if port > 65535 or settings.first_port <= port <= settings.last_port:
                    mistakes.append(f"{where} is past 65535 or within `ports`; move its base port")
                elif owners.setdefault(port, slot.name) != slot.name:
                    mistakes.append(f"{where} is also {owners[port]}'s; change a base port or rank")
    return mistakes

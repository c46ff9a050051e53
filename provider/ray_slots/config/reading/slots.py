"""A host's slot entries as slots, completed with what the host has said about itself."""

from __future__ import annotations

import collections
import itertools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from ray_slots.model.hardware import Facts
from ray_slots.model.nodes import (
    LEAST_OBJECT_STORE,
    OBJECT_STORE_ON_DISK,
    PORT_UNIT,
    Slot,
    slot_name_for,
)
from ray_slots.model.spec import WHOLE_HOST, FleetSpec, HostSpec, SlotGroup, Stage
from ray_slots.policy import health, topology, visibility

_OBJECT_STORE_SHARE = 0.3  # As Ray divides a whole machine.
_HEAD_OBJECT_STORE = 8 * 2**30


def gpu_refs(host: HostSpec, group: SlotGroup, facts: Facts | None) -> tuple[str, ...]:
    if group.gpus is None and facts:
        offered = visibility.offered(facts)
        joins = host.has_sizes and group.width > 1 and not group.takes_any
        return tuple(map(visibility.reference, topology.nested(offered) if joins else offered))
    return group.gpus or ()


def preload_reserve(fleet: FleetSpec, host: HostSpec, facts: Facts) -> int:
    """The memory that is not shared out, because the host's preloads may take it."""
    types = set(map(fleet.preload_type, fleet.preload))
    if not any(node_type in types for group in host.groups for node_type in group.types):
        return 0
    return min(host.settings.preload_allowance(facts.memory), facts.memory)


def _parts(group: SlotGroup) -> int:
    return 1 if group.takes_any else max(1, group.width)


class _Shares:
    """A host in equal parts: one for each GPU, and one for each slot that has none."""

    def __init__(self, fleet: FleetSpec, host: HostSpec, facts: Facts) -> None:
        total = facts.memory - preload_reserve(fleet, host, facts)
        listed = len({ref for group in host.groups for ref in gpu_refs(host, group, facts)})
        gpus = max(listed, len(visibility.offered(facts)))
        parts = max(1, gpus + sum(group.count for group in host.groups))
        wanted = total * _OBJECT_STORE_SHARE / parts
        # One more part of /dev/shm is left for a head, and for the programs that also use it.
        room = facts.shm / (parts + 1)
        self.store_on_disk = room < LEAST_OBJECT_STORE
        self._store = min(wanted, OBJECT_STORE_ON_DISK if self.store_on_disk else room)
        # What slots without a GPU say that they take is not there for the others to share.
        stated = [group for group in host.groups if group.count and group.cpus]
        cpus = facts.cpus - sum(group.count * group.cpus for group in stated)
        self._cpus = cpus, max(1, parts - sum(group.count for group in stated))
        stated = [group for group in host.groups if group.count and group.memory]
        memory = total - sum(g.count * (g.memory + self.object_store(g)) for g in stated)
        self._memory = memory, max(1, parts - sum(group.count for group in stated))
        self._spare_shm = facts.shm - self._store * (parts + 1)
        self._hosts_store = total * _OBJECT_STORE_SHARE
        self.hosts_memory = total - int(self._hosts_store)

    def store_without_gpus(self) -> int:
        """As Ray gives to a whole machine, as far as the other stores leave room for it."""
        size = self._store if self.store_on_disk else min(self._hosts_store, self._spare_shm)
        return max(LEAST_OBJECT_STORE, int(max(size, self._store)))

    def object_store(self, group: SlotGroup) -> int:
        share = int(self._store * _parts(group))
        return group.object_store_memory or max(LEAST_OBJECT_STORE, share)

    def cpus(self, group: SlotGroup) -> int:
        total, parts = self._cpus
        return group.cpus or total * _parts(group) // parts

    def memory(self, group: SlotGroup) -> int:
        total, parts = self._memory
        share = total * _parts(group) // parts
        return group.memory or max(0, share - self.object_store(group))


def _joinable(host: HostSpec, group: SlotGroup, facts: Facts | None) -> list[tuple[str, ...]]:
    """An `any` entry's GPUs, by model. MIG instances cannot be joined."""
    narrow = [gpu_refs(host, other, facts) for other in host.groups if other.width == 1]
    by_model = collections.defaultdict(list)
    for ref in gpu_refs(host, group, facts):
        gpu = health.find_gpu(facts.gpus if facts else (), ref)
        if any(ref in refs for refs in narrow) and not (gpu and gpu.mig):
            by_model[gpu.name if gpu else None].append(ref)
    return list(map(tuple, by_model.values()))


def _members(
    host: HostSpec, facts: Facts | None
) -> Iterator[tuple[SlotGroup, str, tuple[str, ...]]]:
    """Each slot's entry, its name and its GPUs."""
    numbers = itertools.count()
    wide_numbers = itertools.count()
    for group in host.groups:
        for _ in range(group.count):
            yield group, f"{host.name}/cpu-{next(numbers)}", ()
        # As many as could have a node at once.
        for pool in _joinable(host, group, facts) if group.takes_any else ():
            for _ in range(len(pool) // 2):
                yield group, f"{host.name}/wide-{next(wide_numbers)}", pool
        refs, width = gpu_refs(host, group, facts), group.gpus_per_slot
        if width == WHOLE_HOST and refs and all(len(refs) != e.width for e in host.groups):
            group = replace(group, gpus_per_slot=(width := len(refs)))
        for first in range(0, len(refs) - width + 1, width):
            gpus = refs[first : first + width]
            yield group, slot_name_for(host.name, gpus), gpus


def host_slots(fleet: FleetSpec, host: HostSpec, facts: Facts | None, position: int) -> list[Slot]:
    """`position` is how many slots come before this host's in the file."""
    shares = _Shares(fleet, host, facts) if facts else None
    slots: list[Slot] = []
    for group, found in itertools.groupby(_members(host, facts), lambda entry: entry[0]):
        stages = [stage for stage in fleet.stages.values() if stage.slot_type in group.types]
        first_rank = position + len(slots) if group.rank is None else group.rank
        for rank, (_, name, gpus) in enumerate(found, first_rank):
            slots.append(
                Slot(
                    name=name,
                    host=host.name,
                    gpus=gpus,
                    types=group.types,
                    rank=rank,
                    cpus=max(1, shares.cpus(group) if shares else group.cpus),
                    memory=shares.memory(group) if shares else group.memory,
                    object_store_memory=(
                        shares.object_store(group) if shares else group.object_store_memory
                    ),
                    store_on_disk=bool(shares and shares.store_on_disk),
                    env=group.env,
                    service_ports=_service_ports(stages, rank),
                    takes_any=group.takes_any,
                    most_cpus=facts.cpus if facts and gpus and not group.cpus else 0,
                    most_memory=shares.hosts_memory if shares and gpus and not group.memory else 0,
                )
            )
    return _with_overlaps(slots, host) if host.has_sizes else slots


def _with_overlaps(slots: list[Slot], host: HostSpec) -> list[Slot]:
    on = collections.defaultdict(list)
    for slot in slots:
        for ref in slot.gpus:
            on[ref].append(slot)
    stated = {name for group in host.groups if group.cpus for name in group.types}

    def completed(slot: Slot) -> Slot:
        others = {e.name: len(e.gpus) for ref in slot.gpus for e in on[ref] if e is not slot}
        is_joined = any(width < len(slot.gpus) for width in others.values())
        # Each of the slots that it joins has a CPU, however few the host has.
        has_cpu_each = is_joined and not (slot.takes_any or stated.issuperset(slot.types))
        least = len(slot.gpus) if has_cpu_each else 1
        cpus = max(slot.cpus, least)
        widest = max(len(slot.gpus), *others.values()) if others else 0
        overlaps = tuple(others)
        return replace(slot, overlaps=overlaps, is_joined=is_joined, joins_up_to=widest, cpus=cpus)

    return list(map(completed, slots))


def _service_ports(stages: list[Stage], rank: int) -> dict[str, tuple[int, ...]]:
    """By type. One with none is left out, so that a new stage does not change the slot."""
    ports: dict[str, tuple[int, ...]] = {}
    for stage in (stage for stage in stages if stage.ports(rank)):
        ports[stage.slot_type] = ports.get(stage.slot_type, ()) + stage.ports(rank)
    return ports


def cpu_slots(fleet: FleetSpec, host: HostSpec, facts: Facts | None) -> list[Slot]:
    """The one that a host has for work without a GPU, if the file has no slot for that.

    It has all of the host's CPUs, and the setup and the `env` of the host's first entry. Its
    share of the memory, which decides who loses a process if that runs out, is that of one GPU.
    """
    settings = host.settings
    nodes = 2 + sum(group.listed_slots for group in host.groups)
    has_ports = settings.last_port + 1 - settings.first_port >= nodes * PORT_UNIT
    if not (host.groups and has_ports):
        return []
    first = host.groups[0]
    slot = Slot(f"{host.name}/cpu", host.name, (), (), env=first.env)
    slot = replace(slot, borrowed_type=first.types[0])
    if facts is None:  # A VM that is off states the shares of its slots.
        narrow = [group for group in host.groups if group.width == first.width]
        cpus = sum(group.cpus * group.listed_slots for group in narrow)
        return [replace(slot, cpus=max(1, cpus), memory=first.memory)]
    shares = _Shares(fleet, host, facts)
    return [
        replace(
            slot,
            cpus=facts.cpus,
            memory=shares.memory(SlotGroup("", (), ())),
            most_memory=shares.hosts_memory,
            object_store_memory=shares.store_without_gpus(),
            store_on_disk=shares.store_on_disk,
        )
    ]


def head_slot(fleet: FleetSpec, facts: Facts) -> Slot:
    host = fleet.hosts[fleet.head]
    shares = _Shares(fleet, host, facts)
    # Beside slots the head takes no more than one of them; alone it takes Ray's own default.
    store = min(shares.object_store(SlotGroup("", (), ())), _HEAD_OBJECT_STORE)
    return Slot(
        fleet.head_slot,
        host.name,
        gpus=(),
        types=(),
        object_store_memory=store if host.groups or shares.store_on_disk else 0,
        store_on_disk=shares.store_on_disk,
    )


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

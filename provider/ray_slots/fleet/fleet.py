"""All of a cluster's hosts, contacted in parallel."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import TypeVar

from ray_slots.cloud.vm import VirtualMachine
from ray_slots.config.reading import slots as slot_config
from ray_slots.errors import SlotsError, TimedOut, TransientError
from ray_slots.fleet.cache import FleetCache
from ray_slots.fleet.connection import CONTACT_S, Access, Connection
from ray_slots.fleet.power import HostPower
from ray_slots.model.hardware import Facts
from ray_slots.model.hops import Hops
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import NodeView, Slot
from ray_slots.model.spec import FleetSpec, HostSpec
from ray_slots.retry import _retry

T = TypeVar("T")


class Fleet:
    def __init__(self, access: Access = Access()) -> None:  # noqa: B008 (it is frozen)
        self.access = access
        self.runtime = access.runtime
        self.cache = FleetCache(access.runtime)
        self.connections: dict[str, Connection] = {}
        self.power: dict[str, HostPower] = {}  # Of the hosts that are VMs.
        self.spec = FleetSpec("", "", {})
        self._facts: Mapping[str, Facts] = {}
        self._adds_cpu_slots = False
        self._positions: dict[str, tuple[int, int]] = {}

    def configure(
        self,
        spec: FleetSpec,
        facts: Mapping[str, Facts] | None = None,
        hops_by_host: Mapping[str, Hops] | None = None,
        retired: Iterable[HostSpec] = (),
    ) -> None:
        """Take on a fleet, or a changed one."""
        self.spec, self._facts = spec, facts or {}
        self._adds_cpu_slots = not spec.has_slots_without_gpus
        slots = slot_config.fleet_slots(spec, self._facts)
        position = 0
        for place, (name, host) in enumerate(spec.hosts.items()):
            if self.access.from_head and name == spec.head:
                host = replace(host, login=None, vm=None)  # We are on it, so it is on.
            self._positions[name] = place, position
            position += len(slots[name])
            self._set_slots(host, slots[name], self._facts.get(name))
            self._connect(host, (hops_by_host or {}).get(name))
        self.add_retired(retired, hops_by_host)

    def _set_slots(self, host: HostSpec, listed: list[Slot], facts: Facts | None) -> None:
        added = slot_config.cpu_slots(self.spec, host, facts) if self._adds_cpu_slots else []
        place, _ = self._positions[host.name]
        self.cache.set_slots(host.name, [*listed, *added], place, host.vm is not None)

    def add_retired(
        self, hosts: Iterable[HostSpec], hops_by_host: Mapping[str, Hops] | None = None
    ) -> None:
        """Hosts that the file no longer names. They have no slots, only nodes to end."""
        for host in hosts:
            self.cache.set_slots(host.name, (), len(self.connections), host.vm is not None)
            self._connect(replace(host, groups=()), (hops_by_host or {}).get(host.name))

    def _connect(self, host: HostSpec, hops: Hops | None) -> None:
        old = self.connections.get(host.name)
        if old and not old.is_closed and old.host.vm == host.vm:
            if old.vm:  # A VM that is booting, and the launch that waits for it, go on.
                old.vm.use(self.spec.cloud)
            return old.reconfigure(host, hops)
        if old:
            old.close()
        vm = VirtualMachine(host.vm, self.spec.cloud) if host.vm else None
        new = Connection(host, hops, vm, self.cache, self._slots_for, self.access)
        # Replaced, not changed: other threads are reading these.
        power = {name: switch for name, switch in self.power.items() if name != host.name}
        self.power = {**power, host.name: HostPower(vm, new, self.cache)} if vm else power
        self.connections = {**self.connections, host.name: new}
        new.start()

    def _slots_for(self, name: str, facts: Facts) -> list[Slot]:
        """`ray up` fixes a cluster's slots and shares. Without it, the host says them now."""
        if name in self.spec.hosts and name not in self._facts:
            host = self.spec.hosts[name]
            _, position = self._positions[name]
            self._set_slots(host, slot_config.host_slots(self.spec, host, facts, position), facts)
        return [slot for slot, _ in self.cache.slots(name)]

    def await_contact(
        self, hosts: Iterable[str] | None = None, timeout_s: float | None = None
    ) -> None:
        """Wait until each host has been tried once."""
        waiting = [
            self.connections[name] for name in (self.connections if hosts is None else hosts)
        ]

        def all_tried() -> bool:
            while waiting and waiting[-1].attempts:
                waiting.pop()
            return not waiting

        if not self.cache.wait(all_tried, timeout_s or CONTACT_S) and not timeout_s:
            self.cache.wait(all_tried, max(connection.connect_s for connection in waiting))

    def is_off(self, host: str) -> bool:
        return (self.cache.unseen(host) or [None])[0] is State.OFF

    def reach_all(self) -> dict[str, SlotsError]:
        """Try every host that is on, with retries, and say why some cannot be reached."""
        self.await_contact()
        # A host that timed out has had its chance: more tries would take minutes.
        quick = [
            name
            for name, connection in self.connections.items()
            if not (connection.up or self.is_off(name) or isinstance(connection.error, TimedOut))
        ]
        self.each(quick, lambda connection: _retry(connection.link)())
        return {
            name: connection.error or TransientError("no answer")
            for name, connection in self.connections.items()
            if not (connection.up or self.is_off(name))
        }

    def each(
        self, hosts: Iterable[str], work: Callable[[Connection], T]
    ) -> dict[str, T | SlotsError]:
        def attempt(name: str) -> T | SlotsError:
            try:
                return work(self.connections[name])
            except SlotsError as error:
                return error

        names = list(hosts)
        return dict(zip(names, self.runtime.each(attempt, names), strict=True))

    def reachable(self) -> list[str]:
        return [name for name, connection in self.connections.items() if connection.up]

    def facts(self, name: str) -> Facts | None:
        """As `ray up` found them, or else as the host last gave them."""
        return self._facts.get(name) or self.connections[name].facts

    def head_node(self) -> NodeView | None:
        status = self.cache.status(self.spec.head_slot)
        return self.cache.live.get(status.node.id) if status and status.node else None

    def terminate(self, node_ids: Iterable[str], cause: str) -> set[str]:
        """Returns at once, with the hosts concerned. One that is away is told when it is back."""
        hosts = set()
        for node_id in node_ids:
            if (view := self.cache.node(node_id)) and not view.ended:
                self.cache.ask_stop(view.host, view.slot, node_id, cause)
                hosts.add(view.host)
        for name in sorted(hosts):
            self.runtime.spawn("ending nodes", self.connections[name].flush_stops)
        return hosts

    def close(self) -> None:
        for connection in self.connections.values():
            connection.close()

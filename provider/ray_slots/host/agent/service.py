"""The host's side of the link: one cluster's slots on this machine."""

from __future__ import annotations

import contextlib
import os
import shutil
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from ray_slots.host.agent import probes
from ray_slots.host.agent.board import Board
from ray_slots.host.agent.condition import GpuCondition
from ray_slots.host.agent.machine import Machine
from ray_slots.host.agent.slot import SlotManager
from ray_slots.host.container.lifecycle import RunningContainers
from ray_slots.host.devices import limits
from ray_slots.host.devices.inventory import Inventory
from ray_slots.host.state import cleanup, environments, preloads
from ray_slots.host.state.ledger import Ledger, lingering_names
from ray_slots.model.hardware import Facts, Gpu, Hold
from ray_slots.model.lifecycle import Event, State
from ray_slots.model.nodes import Launch, Slot, Snapshot, is_head, lingering_slot, lingering_token
from ray_slots.model.preloads import PreloadStatus
from ray_slots.model.spec import HostSettings
from ray_slots.protocol import control, paths
from ray_slots.protocol.codec import digest
from ray_slots.protocol.job_files import JobFiles
from ray_slots.protocol.paths import host_dir
from ray_slots.protocol.starts import NodesStarts, latest
from ray_slots.system import log, store
from ray_slots.system.errors import HostError


class Host:
    def __init__(
        self,
        settings: HostSettings,
        machine: Machine,
        wake: Callable[[], None],
        read_only: bool = False,
    ) -> None:
        self.read_only = read_only
        self.settings = settings
        self.inventory = (
            Inventory(machine.open_nvml, machine.runtime, wake) if settings.check_gpus else None
        )
        self.preempted = ""
        self.machine = machine
        self._condition = GpuCondition(settings, machine, self.inventory, read_only)
        self.board = Board(settings, machine, self._gpu_locks)
        self._managers: dict[str, SlotManager] = {}
        self._assigned: list[str] = []
        self._lock = threading.Lock()
        self._directory = host_dir(settings)

    def facts(self, ask_shell: bool) -> Facts:
        """A login shell is slow, so it is asked for its GPUs only where they are to be counted."""
        inventory = self.inventory
        if inventory:
            inventory.refresh(topology=True)
        client, _, server, _ = (os.environ.get("SSH_CONNECTION", "").split() or [""] * 4)[:4]
        env: Mapping[str, str] = os.environ
        error = inventory.error if inventory else None
        try:
            env = probes.cuda_variables(self.settings) if ask_shell and not error else env
        except HostError as failure:  # It must stop `ray up`, but not `ray down`.
            error = f"`gpus: all` needs a login shell ({failure}); fix its start-up files"
        return Facts(
            limits.cpus(),
            limits.memory(),
            limits.shared_memory(),
            self._directory,
            digest(store.boot_id(), os.stat("/proc/self/ns/net").st_ino),
            inventory.gpus if inventory else (),
            error,
            server or None,
            client or None,
            driver_absent=bool(inventory and inventory.driver_absent),
            visible_devices=env.get("CUDA_VISIBLE_DEVICES"),
            device_order=env.get("CUDA_DEVICE_ORDER"),
        )

    def read_gpus(self) -> None:
        assert self.inventory
        self.inventory.poll(self._condition.cordoned_and_idle())

    def assign(self, slots: Sequence[Slot]) -> None:
        for slot in slots:
            manager = self.manager(slot.name)
            manager.slot = slot
            manager.overlapping = [self.manager(name).ledger for name in slot.overlaps]
        self._assigned = [slot.name for slot in slots]

    def _gpu_locks(self) -> dict[str, str]:
        """By each GPU in this cluster's slots, the name of its lock."""
        slots = (self.manager(name).slot for name in self._assigned)
        keys = {r: k for slot in slots for r, k in zip(slot.gpus, self._condition.keys(slot))}
        return {ref: self.machine.lock_name(key) for ref, key in keys.items()}

    def manager(self, name: str) -> SlotManager:
        with self._lock:
            if name not in self._managers:
                bare = Slot(name, self.settings.name, (), ())
                bare = lingering_slot(name) if lingering_token(name) else bare
                self._managers[name] = SlotManager(
                    self.settings, bare, self.machine, self._condition, self.read_only
                )
            return self._managers[name]

    def _manager_of(self, slot: str, node_id: str) -> SlotManager:
        """The node may have begun to linger since the caller last heard of it."""
        return self.manager(self.manager(slot).ledger.of_node(node_id).slot)

    def _slots_managers(self) -> list[SlotManager]:
        """Also the head, and slots that the cluster file no longer names."""
        names = list(self._assigned)
        with contextlib.suppress(FileNotFoundError):  # No slot has had a node yet.
            stored = sorted(os.listdir(os.path.join(self._directory, "slots")))
            names += [f"{self.settings.name}/{name}" for name in stored]
        return [self.manager(name) for name in dict.fromkeys(names)]

    def _lingering_managers(self) -> list[SlotManager]:
        names = lingering_names(self.settings)
        with self._lock:
            for ended in set(filter(lingering_token, self._managers)).difference(names):
                del self._managers[ended]
        return list(map(self.manager, names))

    def _every_manager(self) -> list[SlotManager]:
        return [*self._slots_managers(), *self._lingering_managers()]

    def snapshot(self) -> Snapshot:
        census = self.machine.census()
        managers = self._slots_managers()
        slots = [manager.observe(census) for manager in managers]
        # These are listed only now, so that a node is seen even if it has just left its slot.
        slots += [manager.observe(census) for manager in self._lingering_managers()]
        slots = [
            slot_state
            for slot_state in slots
            if slot_state.name in self._assigned
            or slot_state.node
            or slot_state.warm
            or not slot_state.is_known
        ]
        if self.preempted:
            slots = [
                slot_state
                if slot_state.node
                else replace(slot_state, state=State.CORDONED, reason=self.preempted)
                for slot_state in (
                    replace(slot_state, available=False, usable=False) for slot_state in slots
                )
            ]
        own = {manager.ledger.scope for manager in managers}
        others = {holder.slot_scope for holder in census.holders.values()} | census.heads
        ours = {key for slot_state in slots if slot_state.node for key in slot_state.node.gpu_keys}
        gpus = self.inventory.gpus if self.inventory else ()
        devices = [
            device for gpu in gpus for device in gpu.instances or (gpu,) if device.uuid not in ours
        ]
        return Snapshot(
            tuple(slots),
            store.tail(os.path.join(self._directory, paths.SYNCED), 64).decode(),
            len(others - own),
            self._condition.first_occupant(devices) or "",
            cleanup.finished_setups(self.settings),
            *self.board.read(census, own),
        )

    def next_change(self) -> float:
        """When a slot next needs another look, on the monotonic clock; 0 if none does."""
        return min(
            filter(None, (manager.next_change for manager in self._every_manager())), default=0
        )

    def claim(self, launch: Launch, warm: bool = False) -> None:
        if self.preempted:
            raise HostError(self.preempted)
        manager = self.manager(launch.slot.name)
        if not launch.slot.takes_any:  # That has only the GPUs of this launch.
            manager.slot = launch.slot
        if self.inventory and not warm:
            self.inventory.refresh([gpu.index for gpu in self._condition.gpus(launch.slot)])
        manager.claim(launch, len(self._assigned) + 1, warm)

    def stop(self, nodes: dict[str, str], cause: str) -> None:
        for node_id, slot in nodes.items():
            self._manager_of(slot, node_id).stop(node_id, cause)

    def reachable_scope(self, slot: str, node_id: str) -> str:
        self.manager(slot).require_in_sight(node_id)
        return self.manager(slot).scope(node_id)

    def stop_ray(self, slot: str, node_id: str) -> None:
        scope, timeout_s = self.reachable_scope(slot, node_id), self.settings.timing.grace_s + 15
        self.machine.ask(scope, control.StopRay(force=False), timeout_s)

    def set_tags(self, slot: str, node_id: str, tags: dict[str, str]) -> None:
        self._manager_of(slot, node_id).set_tags(node_id, tags)

    def cordon(self, slots: Sequence[str], why: str, who: str) -> None:
        hold = Hold("cordon", why, who, self.machine.runtime.wall_time())
        for name in slots:
            self._condition.cordon(self.manager(name).slot_in_use(), hold)

    def uncordon(self, slots: Sequence[str], why: str, who: str) -> None:
        if self.inventory:
            self.inventory.refresh()
        for name in slots:
            manager = self.manager(name)
            manager.reset_failures(uncordon=True)
            note = f"--- {time.ctime()}: uncordoned by {who}: {why}\n"
            store.append(manager.ledger.log_path, note.encode(errors="replace"))

    def reset_failures(self) -> None:
        for manager in self._every_manager():
            manager.reset_failures()

    def drain(self, slots: Sequence[str], deadline_s: float, reason: str, only: str = "") -> None:
        for name in slots:
            manager = self._manager_of(name, only) if only else self.manager(name)
            manager.drain(deadline_s, reason, only)

    def note_giving_way(self, slot: str, node_id: str, reason: str, keeps: int) -> None:
        self._manager_of(slot, node_id).note_giving_way(node_id, reason, keeps)

    def hand_on(self, slot: str, node_id: str, gpus: tuple[str, ...]) -> None:
        self.manager(slot).hand_on(node_id, gpus)

    def lower_barrier(self, slot: str, node_id: str) -> None:
        self.machine.ask(self.manager(slot).scope(node_id), control.LowerBarrier())

    def preempt(self, deadline_s: float, why: str) -> None:
        self.preempted = f"{why}, and work has {deadline_s:g} s"
        log.note(self.preempted)
        names = [manager.slot.name for manager in self._every_manager()]
        self.drain([name for name in names if not is_head(name)], deadline_s, self.preempted)

    def fence(self, raised: bool) -> Snapshot:
        self.machine.fence(raised)
        if self.inventory:
            self.inventory.refresh()
        return self.snapshot()

    def forget(self) -> None:
        JobFiles(self._directory).end_all("the cluster was taken down")
        for name in ("private", paths.HEADS_FILES, paths.WORKERS_FILES):
            self.discard(name)
        preloads.end_all(self._directory)
        environments.remove_all(self.settings)
        RunningContainers(self.settings).forget()
        cleanup.forget_setup(self.settings)
        for manager in self._every_manager():
            manager.reset_failures(cached_type=None)

    def supervised(self) -> int:
        own = {manager.ledger.scope for manager in self._every_manager()}
        return sum(scope.partition("/")[0] in own for scope in self.machine.census().scopes)

    def put(self, files: dict[str, str]) -> None:
        for name, text in files.items():
            path = os.path.join(self._directory, name)
            if name.count("/") > 1:  # Keys, which no container gets.
                store.make_dirs(os.path.dirname(path))
                os.chmod(os.path.dirname(path), 0o700)
            store.write_private(path, text.encode())

    def discard(self, name: str) -> None:
        shutil.rmtree(path := os.path.join(self._directory, name), ignore_errors=True)
        store.remove(path)

    def get(self, name: str) -> str:
        return store.tail(os.path.join(self._directory, name), 2**30).decode()

    def history(self) -> tuple[Event, ...]:
        return tuple(event for own in self._slots_managers() for event in own.ledger.history())

    def ledgers(self) -> list[Ledger]:
        return [manager.ledger for manager in self._every_manager()]

    def refresh(self, gpus_of: Sequence[str] = ()) -> None:
        if self.inventory:
            slots = (self.manager(name).slot for name in gpus_of)
            self.inventory.refresh([gpu.index for s in slots for gpu in self._condition.gpus(s)])
        for manager in self._every_manager():
            with log.failure("lock a record", OSError), manager.ledger.locked():
                continue

    def readings(self) -> tuple[Gpu, ...]:
        return self.inventory.gpus if self.inventory else ()

    def preloads(self) -> tuple[PreloadStatus, ...]:
        return preloads.statuses(self._directory)

    def reload_preloads(self, names: Sequence[str], token: str) -> None:
        preloads.reload(self._directory, names, token)

    def starts(self) -> tuple[NodesStarts, ...]:
        nodes = filter(None, (status.node for status in self.snapshot().slots))
        return tuple(NodesStarts(node.id, latest(node.directory)) for node in nodes)

"""Whether a slot's GPUs are fit and free, from readings, locks, cordons and quarantines."""

from __future__ import annotations

import functools
import time
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ray_slots.host.agent.machine import Census, Machine
from ray_slots.host.devices.inventory import Inventory
from ray_slots.host.state.holds import Holds, found_fault
from ray_slots.model.hardware import Gpu, Hold
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Slot
from ray_slots.model.sharing import who
from ray_slots.model.spec import HostSettings
from ray_slots.policy import health
from ray_slots.protocol.records import Record
from ray_slots.system import log, store
from ray_slots.system.errors import HostError

_RELEASE = "`ray-slots uncordon` releases it"


@dataclass(frozen=True)
class Verdict:
    state: State
    reason: str
    fault: Hold | None = None


def describe(hold: Hold) -> str:
    since = time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(hold.since))
    return f"{hold.why} (by {hold.who}, since {since})"


class GpuCondition:
    def __init__(
        self,
        settings: HostSettings,
        machine: Machine,
        inventory: Inventory | None,
        read_only: bool = False,
    ):
        self._machine = machine
        self._runtime = machine.runtime
        self._tolerance = settings.tolerance
        self._inventory = inventory
        self._holds = Holds(settings.state_dir, read_only)
        self._seen: dict[str, Hold] = {}  # The faults in the present readings.
        self._locked_at: dict[str, float] = {}  # By lock: when it was last seen held,
        self._ours_at: dict[str, float] = {}  # and held by us.

    def gpus(self, slot: Slot) -> list[Gpu]:
        known = self._inventory.gpus if self._inventory else ()
        return [gpu for ref in slot.gpus if (gpu := health.find_gpu(known, ref))]

    def keys(self, slot: Slot) -> tuple[str, ...]:
        """What the slot's GPUs are locked by: the UUID wherever there is one."""
        known = self._inventory.gpus if self._inventory else ()
        found = [health.find_gpu(known, ref) for ref in slot.gpus]
        return tuple(gpu.uuid if gpu and gpu.uuid else ref for gpu, ref in zip(found, slot.gpus))

    def _cordon_keys(self, slot: Slot) -> tuple[str, ...]:
        """A slot without a GPU goes by its own name."""
        if slot.gpus or slot.takes_any:
            return self.keys(slot)
        return (slot.name.rpartition("/")[2],)

    def _mark_keys(self, slot: Slot, record: Record) -> set[str]:
        # A GPU that was lost when it was cordoned could be named only by its index.
        held = record.node.gpu_keys if record.node else ()
        return {*self._cordon_keys(slot), *slot.gpus, *held}

    def hold(self, slot: Slot, record: Record) -> Verdict | None:
        """What keeps the slot out of service, whether or not it has a node."""
        marks = {key: self._holds.read(key) for key in sorted(self._mark_keys(slot, record))}
        faults = [
            mark.quarantine
            for key, mark in marks.items()
            if mark.quarantine and not self._clear_if_healed(key, mark.quarantine)
        ]
        faults += filter(None, map(self._present_fault, self.gpus(slot)))
        fault = max(faults, key=health.is_confirmed, default=None)
        if cordons := [mark.cordon for mark in marks.values() if mark.cordon]:
            return Verdict(State.CORDONED, f"{describe(cordons[0])}; {_RELEASE}", fault)
        if fault:
            remedy = f"cordon the slot and reset the GPU; {_RELEASE}"
            if health.is_unread(fault):
                remedy = "it returns when it can be read"
            elif fault.kind in ("reset", "degraded"):
                remedy = "cordon the slot, see to that, and uncordon it"
            return Verdict(State.QUARANTINED, f"{describe(fault)}; {remedy}", fault)
        if self._inventory and slot.gpus:
            gpus = self._inventory.gpus
            problems = [self._inventory.error, *(health.unusable(gpus, ref) for ref in slot.gpus)]
            if problem := next(filter(None, problems), None):
                return Verdict(State.QUARANTINED, problem)
        return None

    def _present_fault(self, gpu: Gpu) -> Hold | None:
        key = gpu.uuid or str(gpu.index)
        accepted = self._holds.read(key).accepted_ecc_errors
        if accepted and gpu.ecc_errors is not None and gpu.ecc_errors < accepted:
            accepted = 0  # The GPU was reset: count afresh.
            with log.failure(f"record that GPU {gpu.index} was reset", OSError, HostError):
                self._holds.update(key, accepted_ecc_errors=0)
        if not (found := health.fault(gpu, accepted)):
            self._seen.pop(key, None)
            return None
        before = self._seen.get(key)
        fault = found_fault(*found, self._runtime)
        self._seen[key] = health.graver(before, fault)
        if self._seen[key] != before:  # On record, its onset outlives this program.
            log.note(fault.why)
            with log.failure(f"record the fault of GPU {gpu.index}", OSError, HostError):
                self._holds.quarantine(key, fault)
        return health.graver(self._holds.read(key).quarantine, self._seen[key])

    def _clear_if_healed(self, key: str, hold: Hold) -> bool:
        healed = hold.boot != store.boot_id()
        gpu = health.find_gpu(self._inventory.gpus, key) if self._inventory else None
        # An XID leaves no trace to read back. Other faults do, in a reading taken after them.
        began = self._runtime.now() - (self._runtime.wall_time() - hold.since)
        if gpu and hold.kind != "xid" and gpu.read_at > began:
            healed = healed or not health.fault(gpu, self._holds.read(key).accepted_ecc_errors)
        if healed:
            with log.failure(f"lift the quarantine of {key}", OSError, HostError):
                self._holds.lift(key, hold)
        return healed

    def neighbour(
        self, slot: Slot, record: Record, own: Collection[str], census: Census
    ) -> str | None:
        """Another cluster's node on a GPU of this slot. `own` has the scopes that do not count."""
        for ref, key in zip(slot.gpus, self.keys(slot)):
            name, now = self._machine.lock_name(key), self._runtime.now()
            if not (holder := census.holders.get(name) or census.near.get(name)):
                continue
            if holder.slot_scope in own:
                self._ours_at[name] = now
            # As our own last node exits, its lock can outlast the name that says whose it is.
            elif holder.slot_scope or now > max(record.ended_at, self._ours_at.get(name, 0)) + 1:
                return f"GPU {ref} has a node of {who(holder.cluster, holder.user)}"
        return None

    def stranger(self, slot: Slot, record: Record, census: Census) -> str | None:
        """Who is on a GPU of this slot, and is no node."""
        fresh = []
        for gpu in self.gpus(slot):
            name = self._machine.lock_name(str(gpu.uuid))
            if name in census.holders or name in census.near:
                self._locked_at[name] = self._runtime.now()
            # A reading from before the last node ended would show that node.
            elif gpu.read_at > max(record.ended_at, self._locked_at.get(name, 0)):
                fresh.append(gpu)
        return self.first_occupant(fresh)

    def first_occupant(self, gpus: Iterable[Gpu]) -> str | None:
        return next(filter(None, (health.occupant(gpu, self._tolerance) for gpu in gpus)), None)

    def cordoned_and_idle(self) -> set[int]:
        """The GPUs that an operator may be about to reset. With MIG, that takes every instance."""

        def cordoned(gpu: Gpu) -> bool:
            return any(self._holds.read(key).cordon for key in (gpu.uuid, str(gpu.index)) if key)

        census = functools.cache(self._machine.census)

        def is_used(gpu: Gpu) -> bool:
            has_node = self._machine.lock_name(str(gpu.uuid)) in census().holders
            return has_node or health.occupant(gpu, self._tolerance) is not None

        gpus = self._inventory.gpus if self._inventory else ()
        return {
            gpu.index
            for gpu in gpus
            if all(cordoned(device) and not is_used(device) for device in gpu.instances or (gpu,))
        }

    def cordon(self, slot: Slot, hold: Hold) -> None:
        for key in self._cordon_keys(slot):
            self._holds.update(key, cordon=hold)

    def uncordon(self, slot: Slot, record: Record) -> None:
        errors = {gpu.uuid: gpu.ecc_errors or 0 for gpu in self.gpus(slot)}
        for key in self._mark_keys(slot, record):
            accepted = errors.get(key, 0)
            self._holds.update(key, cordon=None, quarantine=None, accepted_ecc_errors=accepted)

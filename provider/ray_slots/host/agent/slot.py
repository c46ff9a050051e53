"""One slot on its host: observing it, claiming it, ending its node, recovering from crashes."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Collection
from dataclasses import replace

from ray_slots.host.agent.condition import GpuCondition, Verdict
from ray_slots.host.agent.machine import Census, Machine
from ray_slots.host.agent.recovery import Recovery
from ray_slots.host.node import exit_reason
from ray_slots.host.state import cleanup, occupancy
from ray_slots.host.state.ledger import Ledger, lingering_names
from ray_slots.model.lifecycle import LIVE, READY, State
from ray_slots.model.nodes import Launch, Node, Slot, SlotStatus, in_use
from ray_slots.model.release import VERSION
from ray_slots.model.spec import HostSettings
from ray_slots.policy import health, warming
from ray_slots.protocol import control
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.protocol.records import Damaged, Record
from ray_slots.system import log, ports, programs
from ray_slots.system.errors import HostError, describe

_REFUSAL_S = 10.0
_HAND_ON_S = 10.0
_ENDS_REPORTED = 3


class SlotManager:
    def __init__(
        self,
        settings: HostSettings,
        slot: Slot,
        machine: Machine,
        condition: GpuCondition,
        read_only: bool = False,
    ) -> None:
        self.slot = slot
        self.ledger = Ledger(settings, slot.name, read_only, machine.runtime)
        self.overlapping: list[Ledger] = []  # Those of the slots that share its GPUs.
        self.next_change = 0.0
        self._settings = settings
        self._machine = machine
        self._runtime = machine.runtime
        self._condition = condition
        self._recovery = Recovery(settings, self.ledger, machine)
        self._refusal = ("", 0.0)
        self._last: SlotStatus | None = None
        self._unclear_since = 0.0

    def scope(self, node_id: str) -> str:
        return control.scope_of(self.ledger.scope, node_id)

    def require_in_sight(self, node_id: str) -> None:
        self._recovery.require_in_sight(node_id)

    def observe(self, census: Census) -> SlotStatus:
        """Bring the record in line with the facts. A slot that is being changed is not awaited."""
        try:
            with self.ledger.locked(0.05):
                record = self._recovery.record(census)
                self._last = self._settle(in_use(self.slot, record.node), record, census)[1]
                self._unclear_since = 0.0
                return self._last
        except HostError as error:
            self._look_again()
            if error.soon and self._last:
                return self._last
            trouble, will_pass = str(error), error.soon
        except OSError as error:
            self._look_again()
            trouble, will_pass = _disk_trouble(error), False
        if not self.ledger.read_only:
            parts = self._settings, self.slot, self._machine, self._condition
            seen = SlotManager(*parts, read_only=True).observe(census)
            if seen.is_known and (seen.node or will_pass):
                return seen
            if seen.is_known:
                return SlotStatus(self.slot.name, State.QUARANTINED, trouble, warm=seen.warm)
        log.note(f"cannot tell the state of {self.slot.name}: {trouble}")
        return SlotStatus(self.slot.name, State.QUARANTINED, trouble, is_known=False)

    def _look_again(self) -> None:
        """Nobody announces that a trouble has passed. The longer it lasts, the longer we wait."""
        now = self._runtime.now()
        self._unclear_since = self._unclear_since or now
        self.next_change = now + (now - self._unclear_since)

    def _settle(self, slot: Slot, record: Record, census: Census) -> tuple[Record, SlotStatus]:
        held = self._condition.hold(slot, record)
        now = self._runtime.now()
        self.next_change = record.cool_until if record.cool_until > now else 0
        own = self._own_scopes()
        stranger = self._condition.stranger(slot, record, census)
        neighbour = self._condition.neighbour(slot, record, own, census)
        occupant = ""
        if held and not record.node:
            occupant = neighbour or stranger or ""
            held = replace(held, reason="; ".join(filter(None, [held.reason, occupant])))
        if record.node:
            reason = "; ".join(filter(None, [record.reason, held.reason if held else ""]))
            verdict = Verdict(record.state, reason)
            available = record.state is State.STOPPING and not held and not record.failures
            usable = not held and not (record.failures and record.state is State.STOPPING)
        else:
            alone = held or self._resting(record, stranger, now)
            backing_off = alone.state is State.COOLING and record.failures
            usable = alone.state in (*READY, State.COOLING) and not backing_off
            verdict = held or self._resting(record, neighbour or stranger, now)
            if verdict.state is not record.state:
                if verdict.state is State.COOLING and record.state in READY:
                    verdict = Verdict(record.state, "")
                else:
                    record = self.ledger.move(record, verdict.state, verdict.reason)
            available = usable and not neighbour
        return record, SlotStatus(
            self.slot.name,
            verdict.state,
            verdict.reason,
            available,
            node=record.node,
            warm=record.warm,
            cached_type=record.cached_type,
            failures=record.failures,
            fault=held.fault if held else None,
            blocked_types={} if record.node else self._blocked_types(),
            ended=record.ended[-_ENDS_REPORTED:],
            occupant=occupant,
            usable=usable,
        )

    def _own_scopes(self) -> list[str]:
        return [ledger.scope for ledger in (self.ledger, *self.overlapping)]

    def _resting(self, record: Record, occupant: str | None, now: float) -> Verdict:
        cooling = record.cool_until > now
        failed = f"{record.failures} failed starts, the last because {record.failure}"
        if cooling and record.failures >= health.FAILURES_TO_QUARANTINE:
            return Verdict(State.QUARANTINED, f"{failed}; fix that, then `ray-slots uncordon` it")
        if occupant:
            return Verdict(State.BUSY, f"{occupant}; the slot returns when that ends")
        if lack := self._machine.disk_trouble():
            return Verdict(State.QUARANTINED, lack)
        if self._refusal[1] > now:
            return Verdict(State.BUSY, self._refusal[0])
        if cooling:
            return Verdict(State.COOLING, f"backing off after {failed}" if record.failures else "")
        kept = record.cached_type or (record.warm and record.warm.parked)
        return Verdict(State.CACHED if kept else State.FREE, "")

    def _blocked_types(self) -> dict[str, str]:
        return {
            node_type: f"service port {port} is in use; free it, or change the stage's `base_port`"
            for node_type, wanted in self.slot.service_ports.items()
            if (port := ports.taken(wanted))
        }

    def claim(self, launch: Launch, nodes: int, warm: bool) -> None:
        """Start the node, or prepare it as a warm one. Safe to repeat."""
        try:
            with self.ledger.locked():
                census = self._machine.census()
                record = self._recovery.record()
                slot = in_use(self.slot, record.node) if record.node else launch.slot
                record, status = self._settle(slot, record, census)
                if record.node and (record.node.id, record.node.claim) == (
                    launch.node_id,
                    launch.claim,
                ):
                    return
                self._admit(launch, record, status, warm)
                if not warm:
                    keys = self._condition.keys(launch.slot)
                    with self._machine.lock_gpus(keys, self.ledger.scope) as locks:
                        self._require_no_other_node(keys)
                        self._start(launch, record, nodes, locks)
                elif not record.warm:
                    self._start(launch, record, nodes, None)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise self._refuse(_disk_trouble(error)) from error
        finally:
            self._last = None  # It would hide the new node, should the next look find a lock.

    def _refuse(self, reason: str) -> HostError:
        """Show a reason that only a claim can find, so that the next claims go elsewhere."""
        log.note(f"{self.slot.name} cannot start a node: {reason}")
        self._refusal = (reason, self._runtime.now() + _REFUSAL_S)
        return HostError(reason)

    def _admit(self, launch: Launch, record: Record, status: SlotStatus, warm: bool) -> None:
        if launch.node_id in record.ended:
            raise HostError(f"node {launch.node_id} has already ended: {record.failure or 'done'}")
        is_ready = warming.is_warmable(status) if warm else status.state in READY
        if not is_ready or self._recovery.sweeping:
            detail = f"node {record.node.id}" if record.node else status.reason
            raise HostError(f"{status.state.value}: {detail}", soon=status.available)
        if launch.type in status.blocked_types:
            raise HostError(status.blocked_types[launch.type])

    def _require_no_other_node(self, keys: Collection[str]) -> None:
        """With the locks held. A node whose supervisor was killed can leave processes that hold
        none, and another cluster's node may have handed a GPU on a moment ago."""
        own = self._own_scopes()
        near = self._machine.census().near
        for owner in filter(None, (near.get(self._machine.lock_name(key)) for key in keys)):
            if owner.slot_scope not in own:
                raise HostError("another node has just taken the GPU", soon=True)
        lingering = [Ledger(self._settings, name) for name in lingering_names(self._settings)]
        for ledger in [*self.overlapping, *(other for other in lingering if other.scope in own)]:
            with contextlib.suppress(Damaged):  # Refused below, until it has been rebuilt.
                node = ledger.read().node
                if not node or (node.shape and set(keys).isdisjoint(node.gpu_keys)):
                    continue
            raise HostError(f"{ledger.slot} shares a GPU, and still has a node", soon=True)

    def _start(self, launch: Launch, record: Record, nodes: int, locks: list[int] | None) -> None:
        node = Node(
            launch.node_id,
            launch.type,
            launch.node_ip,
            launch.claim,
            launch.fingerprint,
            launch.recipe.head.epoch if launch.recipe else "",
            launch.tags,
            self._condition.keys(launch.slot),
            shape=launch.slot.shape,
            reused=record.cached_type == launch.type,
            is_behind_barrier=launch.has_barrier,
            release=VERSION,
            code=os.path.basename(programs.CODE_DIR),
            claimed_at=self._runtime.wall_time(),
            image=launch.order.container.image if launch.order else "",
        )
        if record.warm and locks:
            record = self._use_warm(record, launch, node, locks)
            if record.node and not record.warm and record.node.directory:
                return
        gpus = tuple(self._condition.gpus(launch.slot))
        scope, is_warm = self.scope(node.id), locks is None
        spec = NodeSpec(self._settings, launch, node, scope, gpus, is_warm, nodes)
        with contextlib.ExitStack() as stack:
            try:
                try:
                    spec, reserved = stack.enter_context(self._machine.reserve(spec))
                except HostError as error:
                    raise error if error.soon else self._refuse(str(error)) from None
                if locks is None:
                    self.ledger.save(replace(record, warm=spec.node), must=True)
                elif record.node:
                    self.ledger.save(replace(record, node=spec.node), must=True)
                else:
                    self.ledger.move(record, State.STARTING, node=spec.node)
                self._machine.start(spec, reserved, locks or [])
            except (HostError, OSError, subprocess.TimeoutExpired) as error:
                self.ledger.release(node.id, describe(error), failed=True)
                raise

    def _use_warm(self, record: Record, launch: Launch, node: Node, locks: list[int]) -> Record:
        """Release the warm node, or else remove it: the launch then starts cold."""
        warm = record.warm
        assert warm
        scope = self.scope(warm.id)
        is_same = (warm.id, warm.fingerprint) == (node.id, node.fingerprint)
        retypes = warm.parked and (scope, warm.fingerprint) == (self.scope(node.id), launch.retypes)
        if (
            (is_same or retypes)
            and warm.gpu_keys == node.gpu_keys
            and not self._machine.ports_taken(warm)
        ):
            adopted = replace(node, ports=warm.ports, directory=warm.directory, reused=True)
            adopted = replace(adopted, container=warm.container, waiting_for=warm.waiting_for)
            record = self.ledger.move(record, State.STARTING, node=adopted, warm=None)
            is_ready = is_same or (
                launch.recipe
                and self._machine.ask(scope, control.Retype(adopted, launch.recipe), 1)
            )
            if is_ready and self._machine.ask(scope, control.Release(adopted), 1, locks):
                return record
            record = replace(record, node=node)
        log.note(f"killing warm node {warm.id}, which does not fit the launch or is not answering")
        self._machine.sweep(scope, 0)
        occupancy.await_end(self.ledger.directory, warm.id, timeout_s=3)  # It has no GPU.
        cleanup.clear_directory(self.ledger, warm)
        return self.ledger.save(replace(record, warm=None))

    def stop(self, node_id: str, cause: str) -> None:
        """Begin to end a node or a warm node. An id that the slot does not have never starts."""
        with self.ledger.locked():
            record = self._recovery.record()
            warm = record.warm if record.warm and record.warm.id == node_id else None
            if record.node and record.node.id == node_id:
                self.require_in_sight(node_id)
                if record.state in LIVE:
                    why = exit_reason.of_raylet(record.node.directory)
                    self.ledger.move(
                        record, State.STOPPING, f"{cause}; {why.text}" if why else cause
                    )
            elif warm:
                self.require_in_sight(node_id)
            else:
                self._require_not_moved(node_id)
                if node_id not in record.ended:  # Its claim may still be on the way.
                    self.ledger.remember_end(node_id)
                return
        if self._machine.ask(self.scope(node_id), control.Stop(cause)) is None and warm:
            self._recovery.sweep(warm, cause, grace_s=0)

    def _require_not_moved(self, node_id: str) -> None:
        if not self.ledger.covers(node_id):
            raise HostError(f"node {node_id} has just left its slot", soon=True)

    def drain(self, deadline_s: float, reason: str, only: str) -> None:
        with self.ledger.locked():
            record = self._recovery.record()
            if not record.node or only not in ("", record.node.id):
                return
            node_id = record.node.id
            self.require_in_sight(node_id)
            if record.state is State.STARTING and record.node.ray_up:
                # Its start commands have not ended, but Ray may have given it work already.
                record = self.ledger.move(record, State.RUNNING, failures=0, failure="")
            if record.state in (State.RUNNING, State.DRAINING):
                # This comes first, as nobody repeats a drain that is on record. A supervisor that
                # is only slow still finds the request waiting, and keeps the deadline.
                self._machine.ask(self.scope(node_id), control.Drain(deadline_s, reason), 1)
                if record.state is State.RUNNING:
                    self.ledger.move(record, State.DRAINING, reason)
                elif record.node and record.node.gives_way:
                    node = replace(record.node, gives_way=False)
                    self.ledger.save(replace(record, node=node, reason=reason))
                return
        self.stop(node_id, reason)  # It has no work yet, or is ending already.

    def note_giving_way(self, node_id: str, reason: str, keeps: int) -> None:
        with self.ledger.locked():
            record = self._recovery.record()
            if not (record.node and record.node.id == node_id):
                self._require_not_moved(node_id)
                return
            if record.node.keeps is not None and record.node.keeps <= keeps:
                return
            node = replace(record.node, keeps=keeps)
            if record.state is State.STARTING:  # Ray has it, though its start commands go on.
                record = self.ledger.move(record, State.RUNNING, failures=0, failure="")
            if record.state is State.RUNNING and not keeps:
                node = replace(node, gives_way=True)
                self.ledger.move(record, State.DRAINING, reason, node=node)
            else:
                self.ledger.save(replace(record, node=node), must=True)
        self._machine.ask(self.scope(node_id), control.SaveGivingWay(keeps, node.gives_way))

    def hand_on(self, node_id: str, gpus: tuple[str, ...]) -> None:
        keys = self._condition.keys(replace(self.slot, gpus=gpus))
        lock_names = dict(zip(gpus, map(self._machine.lock_name, keys)))
        if not self._machine.ask(self.scope(node_id), control.HandOn(lock_names), _HAND_ON_S):
            raise HostError(f"node {node_id} has not handed on its GPUs; the host's log says why")

    def slot_in_use(self) -> Slot:
        if not self.slot.takes_any:
            return self.slot
        with self.ledger.locked():
            return in_use(self.slot, self._recovery.record().node)

    def set_tags(self, node_id: str, tags: dict[str, str]) -> None:
        with self.ledger.locked():
            record = self._recovery.record()
            if not record.node or record.node.id != node_id:
                return
            tags = {**record.node.tags, **tags}
            self.ledger.save(replace(record, node=replace(record.node, tags=tags)), must=True)
        self._machine.ask(self.scope(node_id), control.SaveTags(tags))

    def reset_failures(self, uncordon: bool = False, **changes: object) -> None:
        with self.ledger.locked():
            record = self._recovery.record()
            if uncordon:
                self._condition.uncordon(in_use(self.slot, record.node), record)
            self._refusal = ("", 0.0)
            if record.failures:
                changes.update(failures=0, failure="", cool_until=0)
            if changes:
                self.ledger.save(replace(record, **changes))  # type: ignore[arg-type]


def _disk_trouble(error: Exception) -> str:
    return f"the host cannot keep its records ({error}); free some space, or set `state_dir`"

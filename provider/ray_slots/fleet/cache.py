"""The node cache: what each host last said, and what we have asked of it since.

Nothing here waits for a host. Readers take no lock, so a tick costs a few lookups per node.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from ray_slots.model.lifecycle import LIVE, State
from ray_slots.model.nodes import (
    Node,
    NodeView,
    Slot,
    SlotStatus,
    Snapshot,
    home_slot,
    host_of,
    in_use,
    lingering_slot,
    lingering_token,
)
from ray_slots.policy.placement import SlotMap, is_at_rest
from ray_slots.system.runtime import Runtime

# A node that has ended is forgotten once it is beyond both.
_REMEMBERED, _REMEMBERED_S = 256, 600.0


@dataclass(frozen=True)
class StopOrder:
    slot: str
    cause: str


@dataclass
class _HostView:
    place: int = 0
    cloud: bool = False
    slots: dict[str, Slot] = field(default_factory=dict)
    snapshot: Snapshot = field(default_factory=Snapshot)
    unseen: tuple[State, str] | None = (State.UNREACHABLE, "connecting")
    resting: tuple[str, float] = ("", 0)
    pending: dict[str, Node] = field(default_factory=dict)  # By slot.
    stopping: dict[str, StopOrder] = field(default_factory=dict)  # By node id, until confirmed.
    # By node id: those that are thought to run, until the host can say. A slot may have two, since
    # Ray takes a while to miss one that has crashed.
    presumed: dict[str, NodeView] = field(default_factory=dict)
    statuses: dict[str, SlotStatus] = field(default_factory=dict)
    lingering: list[SlotStatus] = field(default_factory=list)
    node_ids: set[str] = field(default_factory=set)

    @property
    def is_off(self) -> bool:
        return self.unseen is not None and self.unseen[0] is State.OFF


class FleetCache:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.changed = runtime.condition()
        self.version = 0
        self.live: dict[str, NodeView] = {}
        self._ended: dict[str, NodeView] = {}  # Ray asks about a node just after it has gone.
        self._endings: collections.deque[tuple[float, str]] = collections.deque()
        self._hosts: dict[str, _HostView] = {}

    def node(self, node_id: str) -> NodeView | None:
        return self.live.get(node_id) or self._ended.get(node_id)

    def slot(self, name: str) -> Slot | None:
        return self._hosts[host_of(name)].slots.get(home_slot(name))

    def status(self, name: str) -> SlotStatus | None:
        host = self._hosts.get(host_of(name))
        return host.statuses.get(name) if host else None

    def slots(self, host: str | None = None) -> list[tuple[Slot, SlotStatus]]:
        with self.changed:
            views = [self._hosts[host]] if host else sorted(self._hosts.values(), key=_place)
            return [(slot, v.statuses[slot.name]) for v in views for slot in v.slots.values()]

    def slots_in_use(self, host: str | None = None) -> list[tuple[Slot, SlotStatus]]:
        """As people are shown them: with the nodes that linger, with the GPUs that a node has of
        those that it could have, and without the slots that stand for nothing just now."""
        with self.changed:
            views = [self._hosts[host]] if host else sorted(self._hosts.values(), key=_place)
            return [
                (in_use(slot, status.node), status)
                for view in views
                for name, status in view.statuses.items()
                if (slot := _slot_of(view, name))
                if status.node or status.failures or not slot.is_on_demand
            ]

    def slot_map(self) -> SlotMap:
        with self.changed:
            pairs = self.slots()
            vm_hosts = {name for name, view in self._hosts.items() if view.cloud}
            lingering = [status for view in self._hosts.values() for status in view.lingering]
        slots = {slot.name: slot for slot, _ in pairs}
        statuses = {slot.name: status for slot, status in pairs}
        return SlotMap(slots, statuses, vm_hosts, lingering)

    def snapshot(self, host: str) -> Snapshot:
        return self._hosts[host].snapshot

    def shared_hosts(self) -> dict[str, Snapshot]:
        """Those on which another cluster may be after the same GPUs."""
        with self.changed:
            seen = ((name, view.snapshot) for name, view in self._hosts.items() if not view.unseen)
            return {
                name: snapshot
                for name, snapshot in seen
                if snapshot.notices or not all(holding.is_ours for holding in snapshot.holdings)
            }

    def unseen(self, host: str) -> tuple[State, str] | None:
        return self._hosts[host].unseen

    def wanted(self, host: str) -> bool:
        return bool(self._hosts[host].pending)

    def unconfirmed_stops(self, host: str) -> dict[str, StopOrder]:
        with self.changed:
            return dict(self._hosts[host].stopping)

    def wait(self, condition: Callable[[], object], timeout_s: float) -> bool:
        with self.changed:
            return bool(self.changed.wait_for(condition, timeout_s))

    def await_change(self, version: int, timeout_s: float) -> None:
        self.wait(lambda: self.version != version, max(0, timeout_s))

    def touch(self) -> None:
        with self.changed:
            self.version += 1
            self.changed.notify_all()

    def set_slots(self, host: str, slots: Iterable[Slot], place: int, cloud: bool) -> None:
        with self.changed:
            view = self._hosts.setdefault(host, _HostView())
            view.slots, view.place, view.cloud = {slot.name: slot for slot in slots}, place, cloud
            self._rebuild(host)

    def hear(self, host: str, snapshot: Snapshot) -> None:
        with self.changed:
            view = self._hosts[host]
            unknown = {status.name for status in snapshot.slots if not status.is_known}
            last = (self.live[node_id] for node_id in sorted(view.node_ids) if unknown)
            view.presumed = {v.node.id: v for v in last if v.slot in unknown and not v.pending}
            view.snapshot, view.unseen = snapshot, None
            self._rebuild(host)

    def confirmed_ends(self) -> set[str]:
        """The ids of recent nodes that have no process left, or whose VM is off."""
        with self.changed:
            ended = {
                node_id
                for view in self._hosts.values()
                for status in view.snapshot.slots
                for node_id in status.ended
            }
            off = {name for name, view in self._hosts.items() if view.is_off}
            return ended | {node_id for node_id, node in self._ended.items() if node.host in off}

    def unknown_slots(self) -> list[Slot]:
        """Those that may have a node which their host has not reported."""
        with self.changed:
            return [slot for view in self._hosts.values() for slot in _unknown_slots(view)]

    def assume_running(self, slot: Slot, node: Node) -> None:
        """Take Ray's word for a node on an unknown slot, unless its host has spoken of it."""
        with self.changed:
            view, known = self._hosts[slot.host], self.node(node.id)
            is_news = known is None or known.pending or node.id in view.presumed
            presumed = NodeView(node, slot.host, slot.name, State.RUNNING)
            if is_news and slot in _unknown_slots(view) and view.presumed.get(node.id) != presumed:
                view.presumed[node.id] = presumed
                self._rebuild(slot.host)

    def lose(self, host: str, state: State, reason: str) -> None:
        """Silence is not death: only a host that is known to be off loses its nodes."""
        with self.changed:
            view = self._hosts[host]
            if view.unseen != (state, reason):
                view.unseen = state, reason
                if state is State.OFF:
                    view.snapshot, view.stopping, view.presumed = Snapshot(), {}, {}
                self._rebuild(host)

    def rest(self, host: str, reason: str, seconds: float) -> None:
        """Place nothing on a host for a while."""
        with self.changed:
            self._hosts[host].resting = reason, self._runtime.now() + seconds
            self._rebuild(host)
        self._runtime.later(seconds + 0.01, "ending a host's rest", lambda: self._refresh(host))

    def _refresh(self, host: str) -> None:
        with self.changed:
            self._rebuild(host)

    def reserve(self, slot: str, node: Node) -> NodeView:
        with self.changed:
            host = host_of(slot)
            self._hosts[host].pending[slot] = node
            self._rebuild(host)
            return self.live[node.id]

    def settle(self, view: NodeView) -> None:
        """The node is no longer pending: from here on, its host's word counts."""
        with self.changed:
            if self.pending_tags(view) is not None:
                del self._hosts[view.host].pending[view.slot]
                self._rebuild(view.host)

    def pending_tags(self, view: NodeView) -> dict[str, str] | None:
        node = self._hosts[view.host].pending.get(view.slot)
        return node.tags if node and node.id == view.node.id else None

    def tag_pending(self, view: NodeView, tags: dict[str, str]) -> bool:
        """False if the node is no longer pending, so that its host has to be told."""
        with self.changed:
            before = self.pending_tags(view)
            if before is not None:
                self.reserve(view.slot, replace(view.node, tags={**before, **tags}))
            return before is not None

    def ask_stop(self, host: str, slot: str, node_id: str, cause: str) -> None:
        with self.changed:
            view = self._hosts[host]
            view.stopping[node_id] = StopOrder(slot, cause)
            if slot in view.pending and view.pending[slot].id == node_id:
                del view.pending[slot]
            self._rebuild(host)

    def confirm_stops(self, host: str, node_ids: Iterable[str]) -> None:
        with self.changed:
            for node_id in node_ids:
                self._hosts[host].stopping.pop(node_id, None)
                self._hosts[host].presumed.pop(node_id, None)
            self._rebuild(host)

    def _rebuild(self, host: str) -> None:
        view, now = self._hosts[host], self._runtime.now()
        reported = {status.name: status for status in view.snapshot.slots}
        nodes = {
            node_id: node for node_id, node in view.presumed.items() if node_id not in view.stopping
        }
        presumed = {node.slot: node.node for node in nodes.values()}
        view.statuses = {}
        for name in {**view.slots, **reported, **view.pending, **presumed}:
            status = reported.get(name) or SlotStatus(name, State.FREE)
            if name in presumed and status.state not in LIVE:
                status = replace(status, state=State.RUNNING, node=presumed[name], available=False)
            if status.node and (stop := view.stopping.get(status.node.id)):
                status = replace(status, state=State.STOPPING, reason=stop.cause)
            if status.node and status.state in LIVE:
                nodes[status.node.id] = NodeView(status.node, host, name, status.state)
            status = _as_seen(status, view, now)
            if (node := view.pending.get(name)) and node.id not in nodes:
                nodes[node.id] = NodeView(node, host, name, State.STARTING, pending=True)
                waiting = f"waiting: the slot is {status.state.value}"
                status = replace(status, state=State.STARTING, reason=waiting, node=node)
                status = replace(status, available=False)
            view.statuses[name] = status
        _mark_blocked_slots(view)
        view.lingering = [
            status
            for name, status in view.statuses.items()
            if lingering_token(name) and status.node
        ]
        for node_id in sorted(view.node_ids - nodes.keys()):
            self._ended[node_id] = replace(self.live[node_id], ended=True)
            self._endings.append((now, node_id))
            del self.live[node_id]
        while len(self._endings) > _REMEMBERED and self._endings[0][0] < now - _REMEMBERED_S:
            self._ended.pop(self._endings.popleft()[1], None)
        self.live.update(nodes)
        view.node_ids = set(nodes)
        self.touch()


def _place(view: _HostView) -> int:
    return view.place


def _slot_of(view: _HostView, name: str) -> Slot | None:
    return lingering_slot(name) if lingering_token(name) else view.slots.get(name)


def _mark_blocked_slots(view: _HostView) -> None:
    """Those that share a GPU with a slot that is not at rest."""
    active = collections.defaultdict(list)  # By GPU.
    for name, status in view.statuses.items():
        if not is_at_rest(status) and (slot := _slot_of(view, name)):
            for gpu in in_use(slot, status.node).gpus if status.is_known else slot.gpus:
                active[gpu].append(name)
    for name, slot in view.slots.items():
        others = (other for gpu in slot.gpus for other in active.get(gpu, ()) if other != name)
        behind = () if slot.takes_any else tuple(dict.fromkeys(others))
        if behind and view.statuses[name].available:
            view.statuses[name] = replace(view.statuses[name], available=False, behind=behind)


def _unknown_slots(view: _HostView) -> list[Slot]:
    if view.unseen:
        return [] if view.is_off else list(view.slots.values())
    unknown = (status.name for status in view.snapshot.slots if not status.is_known)
    return [view.slots[name] for name in unknown if name in view.slots]


def _as_seen(status: SlotStatus, view: _HostView, now: float) -> SlotStatus:
    if view.unseen:
        state, reason = view.unseen
        is_off = state is State.OFF
        status = replace(status, state=state, reason=reason, available=is_off, usable=is_off)
    if view.resting[1] > now and status.available:
        state = State.OFF if view.unseen else State.COOLING
        status = replace(status, state=state, reason=view.resting[0], available=False, usable=False)
    return status

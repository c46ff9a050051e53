"""When an idle VM is stopped."""

from __future__ import annotations

from dataclasses import dataclass

from ray_slots.model.nodes import Snapshot
from ray_slots.policy.actions import StopVm, Warn

NOT_OURS = "it was already running before it was needed"
_AGAIN_S = 5.0  # Added to the idle time, should a stop fail.


@dataclass(frozen=True)
class VmState:
    snapshot: Snapshot
    is_ours: bool  # Some cluster of ours started it.
    is_settled: bool  # Its host answers, and it is neither being started nor being stopped.
    is_wanted: bool  # A launch is on its way there.


def decide(
    vm: VmState, stop_after_idle_s: float, idle_since: float | None, now: float
) -> tuple[StopVm | Warn | None, float | None]:
    """The action, and the new `idle_since`."""
    if is_in_use(vm.snapshot, vm.is_wanted) or vm.snapshot.other_nodes or not vm.is_settled:
        return None, None
    if idle_since is None:
        return None, now
    if now - idle_since < stop_after_idle_s:
        return None, idle_since
    if reason := reason_to_stay_on(vm.snapshot, vm.is_ours):
        return Warn(reason), idle_since
    return StopVm(), now + _AGAIN_S


def is_in_use(snapshot: Snapshot, is_wanted: bool) -> bool:
    """A slot whose state cannot be told may have a node."""
    return is_wanted or any(status.node or not status.is_known for status in snapshot.slots)


def reason_to_stay_on(snapshot: Snapshot, is_ours: bool) -> str | None:
    if not is_ours:
        return NOT_OURS
    if snapshot.other_nodes:
        return "another cluster has a node on it"
    return snapshot.foreign_work or None

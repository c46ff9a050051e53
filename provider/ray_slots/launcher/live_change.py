"""What `ray up --no-restart` cannot change under a running autoscaler."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from ray_slots.errors import SlotsError
from ray_slots.model.hardware import Facts
from ray_slots.model.spec import FleetSpec, HostSpec
from ray_slots.protocol.plan import Plan


def require_possible(
    previous: Plan | None,
    fleet: FleetSpec,
    facts: dict[str, Facts],
    types: Collection[str],
) -> None:
    if previous is None:
        raise SlotsError("the running head has lost its plan; run `ray up` without --no-restart")
    old_types = previous.ray["available_node_types"]
    reasons = [f"it adds the type `{name}`" for name in types if name not in old_types]
    reasons += [f"it removes the type `{name}`" for name in old_types if name not in types]
    if bool(fleet.containers) != bool(previous.fleet.containers):
        reasons.append(f"it {'adds' if fleet.containers else 'removes'} the `docker` section")
    if _unreachable_s(fleet) != _unreachable_s(previous.fleet):
        reasons.append("it changes `unreachable_timeout_s`, which Ray reads only as it starts")
    reasons += _moved_hosts(previous, fleet, facts)
    if reasons:
        raise SlotsError(
            f"the running autoscaler cannot take this file: {'; '.join(reasons)}. Nothing has"
            " changed. Run `ray up` without --no-restart, which ends the running work"
        )


def _unreachable_s(fleet: FleetSpec) -> float:
    return fleet.hosts[fleet.head].settings.timing.unreachable_s


def _moved_hosts(previous: Plan, fleet: FleetSpec, facts: dict[str, Facts]) -> Iterator[str]:
    for name, host in fleet.hosts.items():
        if not (before := previous.fleet.hosts.get(name)):
            continue
        if host.settings.state_dir != before.settings.state_dir:
            yield f"it changes `state_dir` of host {name}, where its nodes are recorded"
        machines = {known[name].machine for known in (facts, previous.facts) if name in known}
        if len(machines) > 1 and _where(host) != _where(before):
            yield f"it gives host {name} another address; give the new machine a new name"


def _where(host: HostSpec) -> object:
    return host.vm or (host.login and (host.login.address, host.login.port))

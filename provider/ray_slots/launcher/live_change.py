"""What `ray up --no-restart` cannot change under a running autoscaler."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import Any

from ray_slots.config import shell
from ray_slots.config.cluster import COMMAND_KEYS
from ray_slots.errors import SlotsError
from ray_slots.model.hardware import Facts, Tolerance
from ray_slots.model.spec import FleetSpec, HostSpec
from ray_slots.protocol.plan import READER, Plan


def require_possible(
    previous: Plan | None,
    fleet: FleetSpec,
    facts: dict[str, Facts],
    types: Collection[str],
    config: dict[str, Any],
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
    if previous.reader < READER:
        newer = unknown_to_first_release(fleet, facts, config)
        reasons += [f"it is from an older ray-slots, and {each}" for each in newer]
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
        machines = {each[name].machine for each in (facts, previous.facts) if name in each}
        if len(machines) > 1 and _where(host) != _where(before):
            yield f"it gives host {name} another address; give the new machine a new name"


def _where(host: HostSpec) -> object:
    return host.vm or (host.login and (host.login.address, host.login.port))


def unknown_to_first_release(
    fleet: FleetSpec, facts: dict[str, Facts], ray: dict[str, Any]
) -> Iterator[str]:
    """What its autoscaler, which `ray up --no-restart` leaves running, would get wrong."""
    for name, host in fleet.hosts.items():
        uses = {
            "`temp_dir`": host.settings.temp_dir,
            "`ignore_...` or `idle_gpu_memory`": host.settings.tolerance != Tolerance(),
            "`client: openssh`": host.login and host.login.client == "openssh",
            "slots without a GPU": any(group.count for group in host.groups),
            "its own CUDA_VISIBLE_DEVICES": host.counts_gpus
            and name in facts
            and facts[name].visible_devices is not None,
        }
        yield from (f"host {name} has {what}" for what, is_used in uses.items() if is_used)
    for name, stage in fleet.stages.items():
        if stage.route or stage.ready_path:
            yield f"the stage {name} has `route` or `ready_path`"
    if fleet.preload:
        yield "the file has `preload`"
    if fleet.speedups_off:
        yield "the file has `speedups_off`"
    lists = [ray, *ray["available_node_types"].values()]
    commands = [text for each in lists for key in COMMAND_KEYS for text in each.get(key, ())]
    yield from (f"`{text}` wraps Ray" for text in commands if shell.scoped(text) != text)

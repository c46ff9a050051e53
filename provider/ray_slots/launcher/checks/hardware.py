"""Checks of what no setup command can change: GPUs, memory, folders, ports and logins."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from ray_slots.config.commands import shell
from ray_slots.config.reading import slots as slot_config
from ray_slots.fleet.connection import Connection
from ray_slots.fleet.fleet import Fleet
from ray_slots.launcher.checks.findings import Finding, verdict
from ray_slots.model.hardware import Facts
from ray_slots.model.lifecycle import State
from ray_slots.model.nodes import Slot
from ray_slots.model.spec import WIDTH_WORDS, HostSpec
from ray_slots.policy import health, visibility
from ray_slots.protocol import questions

_GIB = 2**30
_OUT_OF_SERVICE = (State.BUSY, State.CORDONED, State.QUARANTINED)


def check(fleet: Fleet, config: dict[str, Any], connection: Connection) -> Iterator[Finding]:
    host, facts, name = connection.host, connection.facts, connection.host.name
    assert facts
    pairs = [pair for pair in fleet.cache.slots(name) if not pair[0].is_on_demand]
    slots = [slot for slot, _ in pairs]
    if host.groups:
        problems = [*_gpu_problems(host, facts), *slot_config.port_clashes(host, slots)]
        how = "found" if host.settings.check_gpus else "logical, not checked"
        how = how if any(group.width for group in host.groups) else "no GPU is needed"
        yield from verdict(name, "gpus", problems, f"{len(slots)} slots: {how}")
        warnings = [
            f"{slot.name} is {status.state.value}: {status.reason}"
            for slot, status in pairs
            if status.state in _OUT_OF_SERVICE and (status.failures or not slot.is_joined)
        ]
        for text in [*warnings, *_hidden_gpus(slots, facts)] if not problems else ():
            yield Finding(name, "gpus", "warning", text)
    fine = f"{facts.memory / _GIB:.0f} GiB"
    reserve = slot_config.preload_reserve(fleet.spec, host, facts)
    yield from verdict(name, "memory", _memory_problems(slots, facts, reserve), fine, "warning")
    yield from verdict(name, "folders", _folder_problems(fleet, config, connection), "writable")
    yield from _ports(fleet, connection, slots)
    if user := connection.call(questions.KilledAtLogout()):
        text = (
            "systemd's KillUserProcesses=yes ends nodes when the login that started them closes;"
            f" put `KillExcludeUsers=root {user}` under [Login] in /etc/systemd/logind.conf, and"
            " run: sudo systemctl restart systemd-logind"
        )
        yield Finding(name, "logout", "warning", text)
    if unit := connection.call(questions.StoppedOnOom()):
        text = (
            f"systemd stops {unit}, with every node here, when the kernel kills one process for"
            " memory; give that unit `OOMPolicy=continue`, or reach this host by an SSH login"
        )
        yield Finding(name, "memory", "warning", text)


def _gpu_problems(host: HostSpec, facts: Facts) -> Iterator[str]:
    groups = [group for group in host.groups if group.width]
    if not (host.settings.check_gpus and groups):
        return
    if problem := facts.driver_error or (host.counts_gpus and visibility.problem(facts)):
        yield problem
        return
    owners: dict[str | None, str] = {}
    for group in groups:
        refs = slot_config.gpu_refs(host, group, facts)
        if group.gpus is None and group.width > 1 and host.has_sizes:
            continue  # It makes as many slots as there are GPUs for.
        if not refs and facts.gpus:
            yield f"{group.path}: {health.unusable(facts.gpus, str(facts.gpus[0].index))}"
        elif not refs:
            yield f"{group.path}: the host has no GPU; write `count: 1` in place of `gpus`"
        elif group.width not in WIDTH_WORDS.values() and len(refs) % group.width:
            yield f"{group.path}: {len(refs)} GPUs do not make slots of {group.gpus_per_slot}"
        for ref in refs:
            gpu = health.find_gpu(facts.gpus, ref)
            if problem := health.unusable(facts.gpus, ref):
                yield f"{group.path}: {problem}"
            elif gpu and gpu.uuid and owners.setdefault(gpu.uuid, ref) != ref:
                yield f"{group.path}: GPUs {ref} and {owners[gpu.uuid]} are one; list it once"


def _hidden_gpus(slots: list[Slot], facts: Facts) -> Iterator[str]:
    offered = visibility.offered(facts)
    listed = {ref: health.find_gpu(facts.gpus, ref) for slot in slots for ref in slot.gpus}
    if hidden := [ref for ref, gpu in listed.items() if gpu and gpu not in offered]:
        yield (
            f"the host's CUDA_VISIBLE_DEVICES={facts.visible_devices} leaves out GPU"
            f" {', '.join(hidden)}, which the file lists and so will be used; if that is not"
            " meant, write `gpus: all`"
        )


def _memory_problems(slots: list[Slot], facts: Facts, reserve: int) -> Iterator[str]:
    slots = [slot for slot in slots if not slot.is_joined]  # Those have the others' shares.
    stores = sum(slot.object_store_memory for slot in slots if not slot.store_on_disk)
    total = reserve + stores + sum(slot.memory for slot in slots)
    keys = "`memory` or `preload_memory`" if reserve else "`memory`"
    for what, wanted, where, present, key in (
        ("shares", total, "the host", facts.memory, keys),
        ("object stores", stores, "/dev/shm", facts.shm, "`object_store_memory`"),
    ):
        if wanted > present:
            yield (
                f"the slots' {what} add up to {wanted / _GIB:.1f} GiB of {where}'s"
                f" {present / _GIB:.1f} GiB; lower {key}"
            )
    if any(slot.store_on_disk for slot in slots):
        yield (
            f"/dev/shm has only {facts.shm // 2**20} MiB, so object stores are files in `temp_dir`,"
            " which is slower; enlarge it (for Docker, with --shm-size)"
        )


def _folder_problems(fleet: Fleet, config: dict[str, Any], connection: Connection) -> list[str]:
    flags = (
        shell.flag(config[f"{role}_start_ray_commands"], "--temp-dir")
        for role in (("head",) if connection.host.name == fleet.spec.head else ("worker", "head"))
    )
    temp_dir = connection.host.settings.temp_dir or next(filter(None, flags), "")
    paths = ["/tmp", *config["file_mounts"], *config["cluster_synced_files"]]
    if fleet.spec.containers:  # The others are paths in those.
        paths, temp_dir = ["/tmp"], connection.host.settings.temp_dir
    if temp_dir.startswith(("/", "~/")) and "$" not in temp_dir:
        paths.append(temp_dir)
    return [
        f"{path} cannot be written; change its owner, or use another path"
        for path in connection.call(questions.Unwritable(paths))
    ]


def _ports(fleet: Fleet, connection: Connection, slots: list[Slot]) -> Iterator[Finding]:
    name = connection.host.name
    nodes = len(slots) + (name == fleet.spec.head)
    has = sum(bool(status.node or status.warm) for status in fleet.cache.snapshot(name).slots)
    cpus = max((slot.cpus for slot in slots), default=1)
    room = has + connection.call(questions.FreeBlocks(len(slots) + 1, cpus))
    problems = [f"`ports` has room for only {room} of {nodes} nodes; widen or move it"]
    return verdict(
        name, "ports", problems if room < nodes else [], "free", "warning" if room else "failure"
    )

"""`init` and the imports: commands that print a new cluster file."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
import shlex
import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click

from ray_slots.cli import output
from ray_slots.config.generating import cluster_file, diffusers_file
from ray_slots.config.importing import lightx2v, local
from ray_slots.config.reading import fleet as fleet_config
from ray_slots.config.reading import values
from ray_slots.errors import Refused, SlotsError
from ray_slots.fleet.connection import Access, Connection
from ray_slots.fleet.fleet import Fleet
from ray_slots.launcher.checks import network
from ray_slots.launcher.checks.software import Environment
from ray_slots.model.hardware import Facts, Gpu
from ray_slots.policy import visibility

_LOGICAL_SLOTS = 4
_TYPE = "worker"


def _wanted(text: str) -> list[tuple[str, int, int]]:
    wanted: list[tuple[str, int, int]] = []
    for item in filter(str.strip, text.split(",")):
        match = re.fullmatch(r"([^=]+)=\s*([1-9][0-9]{0,3})\s*(?:[xX]\s*([1-9][0-9]?))?\s*", item)
        try:
            if not match:
                raise ValueError(f"{item!r} is not TYPE=SLOTS or TYPE=SLOTSxGPUS, as in wide=2x4")
            if (name := values.types(match[1])[0]) in [slot_type[0] for slot_type in wanted]:
                raise ValueError(f"{name} is given twice")
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--types") from None
        wanted.append((name, int(match[2]), int(match[3] or 1)))
    return wanted


def _find_ray(connection: Connection) -> str | None:
    """The `activate` under which the host has Ray: none, or one of the likely environments."""
    places = (shlex.quote(sys.prefix), "~/venv", "~/.venv")
    for activate in ("", *(f"source {place}/bin/activate" for place in places)):
        with contextlib.suppress(Refused):  # There is no such environment.
            if Environment(activate=activate).installed(connection, ["ray"]).packages["ray"]:
                return activate
    return None


def _shut_out(fleet: Fleet, hosts: dict[str, dict[str, Any]]) -> list[str]:
    """The workers that the head cannot log in to with what it already has."""
    workers = [name for name in list(hosts)[1:] if fleet.spec.hosts[name].login]
    environment = Environment(activate=hosts[fleet.spec.head].get("activate", ""))
    failures = network.from_head(fleet, workers, [], environment).ssh if workers else {}
    return [name for name, failure in failures.items() if failure]


@contextlib.contextmanager
def _surveyed(hosts: dict[str, dict[str, Any]]) -> Iterator[tuple[Fleet, dict[str, Facts]]]:
    trial = {
        name: {**host, "slots": [{"gpus": "all", "types": "x"}]} for name, host in hosts.items()
    }
    with (
        output.progress("Looking for GPUs"),
        contextlib.closing(Fleet(Access(read_only=True))) as fleet,
    ):
        fleet.configure(fleet_config.parse({"hosts": trial}, "init"))
        failures = {name: error.message for name, error in fleet.reach_all().items()}
        facts = {
            name: connection.facts
            for name, connection in fleet.connections.items()
            if connection.facts
        }
        for name, found in facts.items():
            broken = None if found.driver_absent else found.driver_error
            if problem := broken or visibility.problem(found):
                failures[name] = problem
        if failures:
            raise SlotsError("\n".join(f"host {name}: {text}" for name, text in failures.items()))
        yield fleet, facts


def _survey(hosts: dict[str, dict[str, Any]], notes: list[str]) -> dict[str, Facts]:
    """Ask the hosts for their GPUs, and add to each block what it needs to work."""
    with _surveyed(hosts) as (fleet, facts):
        for name, activate in fleet.each(hosts, _find_ray).items():
            if not isinstance(activate, str):
                _warn(notes, f"{name} has no Ray on its PATH: install it, or set its `activate`.")
            elif activate:
                hosts[name]["activate"] = activate
        for name in _shut_out(fleet, hosts):
            if key := fleet.connections[name].key_file:
                hosts[name]["ssh"] = {"key": key}
                notes.append(f"The head has no key for {name}, so `ray up` will copy {key} to it.")
    return facts


def _warn(notes: list[str], text: str) -> None:
    notes.append(text)
    click.echo(f"Warning: {text}", err=True)


def _describe(name: str, found: Facts, notes: list[str]) -> None:
    models = [str(gpu.name or gpu.failure) for gpu in found.gpus]
    gpus = ", ".join(f"{models.count(m)} x {m}" for m in dict.fromkeys(models)) or "no GPU"
    notes.append(f"{name}: {gpus}, {found.cpus} CPUs, {output.gibibytes(found.memory)} GiB.")
    if found.driver_absent:
        _warn(notes, f"{name} has no NVIDIA driver: libnvidia-ml.so.1 was not found.")
    elif found.visible_devices is not None:
        notes.append(f"{name}: only CUDA_VISIBLE_DEVICES={found.visible_devices} is used.")


def init(addresses: tuple[str, ...], types: str, diffusers: str | None) -> None:
    wanted = _wanted(types)
    model = None if diffusers is None else diffusers_file.find(diffusers)
    try:
        hosts = cluster_file.host_blocks(addresses or ["localhost"])
    except ValueError as error:
        raise click.BadParameter(str(error), param_hint="HOST") from None
    notes = ["Check it with `ray-slots doctor FILE`, then start it with `ray up FILE`."]
    facts = _survey(hosts, notes)
    for name, found in facts.items():
        _describe(name, found, notes)
    provider: dict[str, Any] = {}
    if not any(found.gpus for found in facts.values()):
        _warn(notes, "No GPU was found, so the slots are logical ones.")
        provider["check_gpus"] = False
        widest = max((width for _, _, width in wanted), default=1)
        gpus = sum(count * width for _, count, width in wanted)
        gpus_a_host = math.ceil(gpus / (len(facts) * widest)) * widest
        logical = tuple(map(Gpu, range(gpus_a_host or _LOGICAL_SLOTS)))
        facts = {
            n: replace(found, gpus=logical, visible_devices=None) for n, found in facts.items()
        }
    total = sum(len(cluster_file.usable_gpus(found)) for found in facts.values())
    has_sizes, wanted = not wanted, wanted or [(_TYPE, max(total, 1), 1)]
    if spare := max(0, total - sum(count * width for _, count, width in wanted)):
        notes.append(f"--types leaves {spare} of the GPUs unused.")
    slots = cluster_file.split(facts, wanted)
    if model:
        provider.update(diffusers_file.blocks(model, has_gpus="check_gpus" not in provider))
        for entry in itertools.chain(*slots.values()):
            entry["types"] = list(provider["stages"])
    for name, found in facts.items() if has_sizes and not model else ():
        slots[name] += cluster_file.joining_all(found, _TYPE)
    provider["hosts"] = {name: {**host, "slots": slots[name]} for name, host in hosts.items()}
    click.echo(
        cluster_file.render("slots", provider, sum(n for _, n, _ in wanted), notes), nl=False
    )


def own_file(env: dict[str, str]) -> str:
    """For the user's own cluster."""
    with _surveyed({"localhost": {}}) as (_, facts):
        (found,) = facts.values()
    if not (count := len(cluster_file.usable_gpus(found))):
        why = "has no NVIDIA driver" if found.driver_absent else "has no GPU that can be used"
        raise SlotsError(
            f"this machine {why}; to use other machines, or logical GPUs, write a cluster file with"
            " `ray-slots init`, and name it"
        )
    (slots,) = cluster_file.split(facts, [(_TYPE, count, 1)]).values()
    hosts = {"localhost": {"slots": slots + cluster_file.joining_all(found, _TYPE)}}
    notes = ["`ray-slots run` writes this file anew whenever it starts the cluster."]
    return cluster_file.render("personal", {"env": env, "hosts": hosts}, count, notes)


def import_local(path: str, with_gpus: bool) -> None:
    text, changes = local.convert(path, with_gpus)
    click.echo(text, nl=False)
    for item in changes:
        click.echo(output.printable(item), err=True)


def import_lightx2v(path: str) -> None:
    text, left = lightx2v.convert(path)
    click.echo(text, nl=False)
    for item in left:
        click.echo(f"Not carried over: {output.printable(item)}", err=True)

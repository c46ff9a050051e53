"""`init` and `import-lightx2v`: commands that print a new cluster file."""

from __future__ import annotations

import contextlib
import re
import shlex
import sys
from dataclasses import replace
from typing import Any

import click

from ray_slots.cli import output
from ray_slots.config import fleet as fleet_config
from ray_slots.config import generate, lightx2v, values
from ray_slots.config.slots import every_gpu
from ray_slots.core.model import Facts, Gpu
from ray_slots.errors import Refused, SlotsError
from ray_slots.fleet import checks
from ray_slots.fleet.connection import Connection
from ray_slots.fleet.fleet import Fleet

_LOGICAL_SLOTS = 4


def _wanted(text: str) -> list[tuple[str, int, int]]:
    wanted: list[tuple[str, int, int]] = []
    for item in filter(str.strip, text.split(",")):
        match = re.fullmatch(r"([^=]+)=\s*([1-9][0-9]{0,3})\s*(?:[xX]\s*([1-9][0-9]?))?\s*", item)
        try:
            if not match:
                raise ValueError(f"{item!r} is not TYPE=SLOTS or TYPE=SLOTSxGPUS, as in wide=2x4")
            if (name := values.types(match[1])[0]) in [each[0] for each in wanted]:
                raise ValueError(f"{name} is given twice")
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="--types") from None
        wanted.append((name, int(match[2]), int(match[3] or 1)))
    return wanted


def _host_blocks(addresses: tuple[str, ...]) -> dict[str, dict[str, Any]]:
    hosts: dict[str, dict[str, Any]] = {}
    for address in dict.fromkeys(addresses or ["localhost"]):
        try:
            name = re.sub(r"[^\w.-]+", "-", values.address(address)[1]).strip("-._")[:58]
        except ValueError as error:
            raise click.BadParameter(str(error), param_hint="HOST") from None
        name += f"-{len(hosts) + 1}" * (name in hosts)
        hosts[name] = {} if name == address else {"address": address}
    return hosts


def _find_ray(connection: Connection) -> str | None:
    """The `activate` under which the host has Ray: none, or one of the likely environments."""
    places = (shlex.quote(sys.prefix), "~/venv", "~/.venv")
    for activate in ("", *(f"source {place}/bin/activate" for place in places)):
        with contextlib.suppress(Refused):
            if connection.call("probes.versions", 120, packages=["ray"], activate=activate)["ray"]:
                return activate
    return None


def _shut_out(fleet: Fleet, hosts: dict[str, dict[str, Any]]) -> list[str]:
    """The workers that the head cannot log in to with what it already has."""
    workers = [name for name in list(hosts)[1:] if fleet.spec.hosts[name].login]
    activate = hosts[fleet.spec.head].get("activate", "")
    failures = checks.ssh_from_head(fleet, workers, activate) if workers else {}
    return [name for name, failure in failures.items() if failure]


def init(addresses: tuple[str, ...], types: str) -> None:
    wanted, hosts = _wanted(types), _host_blocks(addresses)
    trial = {
        name: {**host, "slots": [{"gpus": "all", "types": "x"}]} for name, host in hosts.items()
    }
    facts: dict[str, Facts] = {}
    with output.progress("Looking for GPUs"), contextlib.closing(Fleet()) as fleet:
        fleet.configure(fleet_config.parse({"hosts": trial}, "init"))
        if failures := fleet.reach_all():
            raise SlotsError("\n".join(f"host {n}: {e.message}" for n, e in failures.items()))
        facts = {name: each.facts for name, each in fleet.connections.items() if each.facts}
        notes = ["Check it with `ray-slots doctor FILE`, then start it with `ray up FILE`."]
        for name, activate in fleet.each(hosts, _find_ray).items():
            if not isinstance(activate, str):
                notes.append(f"{name} has no Ray on its PATH: install it, or set its `activate`.")
                click.echo(f"Warning: {notes[-1]}", err=True)
            elif activate:
                hosts[name]["activate"] = activate
        for name in _shut_out(fleet, hosts):
            if key := fleet.connections[name].key_file:
                hosts[name]["ssh"] = {"key": key}
                notes.append(f"The head has no key for {name}, so `ray up` will copy {key} to it.")
    for name, found in facts.items():
        models = [str(gpu.name or gpu.failure) for gpu in found.gpus]
        gpus = ", ".join(f"{models.count(m)} x {m}" for m in dict.fromkeys(models)) or "no GPU"
        notes.append(f"{name}: {gpus}, {found.cpus} CPUs, {output.gibibytes(found.memory)} GiB.")
    provider: dict[str, Any] = {}
    if not any(found.gpus for found in facts.values()):
        notes.append("No GPU was found, so the slots are logical ones.")
        click.echo(f"Warning: {notes[-1]}", err=True)
        provider["check_gpus"] = False
        widest = max((width for _, _, width in wanted), default=1)
        each = -(-sum(n * width for _, n, width in wanted) // (len(facts) * widest)) * widest
        logical = tuple(map(Gpu, range(each or _LOGICAL_SLOTS)))
        facts = {name: replace(found, gpus=logical) for name, found in facts.items()}
    lost = sum(bool(gpu.failure) for found in facts.values() for gpu in found.gpus)
    total = sum(len(every_gpu(found)) for found in facts.values()) - lost
    wanted = wanted or [("worker", max(total, 1), 1)]
    if spare := max(0, total - sum(count * width for _, count, width in wanted)):
        notes.append(f"--types leaves {spare} of the GPUs unused.")
    slots = generate.split(facts, wanted)
    provider["hosts"] = {name: {**host, "slots": slots[name]} for name, host in hosts.items()}
    click.echo(generate.render("slots", provider, sum(n for _, n, _ in wanted), notes), nl=False)


def import_lightx2v(path: str) -> None:
    text, left = lightx2v.convert(path)
    click.echo(text, nl=False)
    for item in left:
        click.echo(f"Not carried over: {output.printable(item)}", err=True)

"""What a check of a host has found."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import click

from ray_slots.errors import SlotsError
from ray_slots.fleet.connection import Connection
from ray_slots.fleet.fleet import Fleet

HERE = "(here)"  # In place of a host: the launcher's machine.


@dataclass(frozen=True)
class Finding:
    host: str
    check: str
    level: str  # ok, warning or failure. The text of the last two ends with the fix.
    text: str


def verdict(
    host: str, check: str, problems: Iterable[str], fine: str, level: str = "failure"
) -> Iterator[Finding]:
    findings = [Finding(host, check, level, text) for text in problems]
    yield from findings or [Finding(host, check, "ok", fine)]


def report(findings: list[Finding]) -> None:
    for finding in findings:
        if finding.level == "warning":
            where = f"host {finding.host}: " if finding.host != HERE else ""
            click.echo(f"Warning: {where}{finding.text}", err=True)
    if failures := [f"\n  {f.host}: {f.text}" for f in findings if f.level == "failure"]:
        raise SlotsError(f"the hosts cannot run this cluster:{''.join(failures)}")


def on_each(
    fleet: Fleet, check: str, hosts: list[str], ask: Callable[[Connection], Iterable[Finding]]
) -> list[Finding]:
    findings = []
    for name, result in fleet.each(hosts, lambda connection: list(ask(connection))).items():
        if isinstance(result, SlotsError):
            findings.append(Finding(name, check, "failure", result.message))
        else:
            findings += result
    return findings

"""`usage`."""

from __future__ import annotations

import collections
import re
import time

import click

from ray_slots.cli import output
from ray_slots.cli.hosts import connected
from ray_slots.config.reading import file
from ray_slots.errors import SlotsError
from ray_slots.model.sharing import KEPT_DAYS
from ray_slots.protocol import calls

_HOUR_S = 3600
_HOURS = {"h": 1, "d": 24, "w": 168}
_COLUMNS = {"gpu_hours": "GPU-HOURS", "idle_gpu_hours": "IDLE", "waited_gpu_hours": "WAITED"}


def _hours(since: str) -> int:
    if not (found := re.fullmatch(r"\s*([0-9]{1,6})\s*([hdw])\s*", since.lower())):
        problem = "is no span of time; write hours, days or weeks, as in 12h, 7d or 2w"
    elif (hours := int(found[1]) * _HOURS[found[2]]) > 24 * KEPT_DAYS:
        problem = f"is more than the {KEPT_DAYS} days that hosts keep; write {KEPT_DAYS}d or less"
    else:
        return hours
    raise click.BadParameter(f"{since[:40]!r} {problem}", param_hint="--since")


def show(path: str, since: str, as_json: bool) -> None:
    first_hour = int(time.time()) // _HOUR_S - _hours(since)
    with connected(file.load(path).fleet) as fleet:
        hosts = fleet.spec.hosts
        missing = {name: "it is off" for name in hosts if fleet.is_off(name)}
        results = fleet.each(hosts.keys() - missing, lambda e: e.call(calls.Usage(first_hour)))
    sums: dict[tuple[str, ...], list[float]] = collections.defaultdict(lambda: [0, 0, 0])
    for name, result in results.items():
        if isinstance(result, SlotsError):
            missing[name] = result.message
            continue
        for spent in result:
            key, seconds = (spent.user, spent.cluster, spent.type), (spent.held_s, spent.idle_s)
            parts = zip(sums[key], (*seconds, spent.waited_s), strict=True)
            sums[key] = [total + more / _HOUR_S for total, more in parts]
    for name, why in missing.items():
        click.echo(output.printable(f"Warning: host {name} is left out: {why}"), err=True)
    rows = sorted(sums.items(), key=lambda pair: -pair[1][0])
    if as_json:
        keys = ("user", "cluster", "type", *_COLUMNS)
        listed = [dict(zip(keys, (*key, *hours), strict=True)) for key, hours in rows]
        since_s = first_hour * _HOUR_S
        return output.show_json({"since": since_s, "usage": listed, "left_out": sorted(missing)})
    cells = [[*key, *(f"{amount:.3f}" for amount in hours)] for key, hours in rows]
    output.show(
        f"Since {output.moment(first_hour * _HOUR_S)}, on the GPUs of {path}:",
        output.table(["USER", "CLUSTER", "TYPE", *_COLUMNS.values()], cells),
    )

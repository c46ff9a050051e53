"""Tables and progress on a terminal, plain lines in a pipe."""

from __future__ import annotations

import contextlib
import datetime
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import click
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

from ray_slots.protocol.codec import encode

VITALS = ["VERSION", "AGE", "REQUESTS"]
_LAST_SECOND = 2**33  # Others can say any time.
_STYLES = {
    **dict.fromkeys(("running", "ready", "ok"), "green"),
    **dict.fromkeys(("starting", "draining", "stopping", "warning", "busy", "cordoned"), "yellow"),
    **dict.fromkeys(("quarantined", "unreachable", "failure", "failed"), "red"),
    **dict.fromkeys(("cached", "cooling"), "cyan"),
}


def printable(value: object) -> str:
    """Reasons and process names come from other people, and must not drive the terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", "" if value is None else str(value))


def table(headings: Sequence[str], rows: Sequence[Sequence[object]]) -> RenderableType:
    cells = [[printable(cell) for cell in row] for row in rows]
    if not sys.stdout.isatty():
        lines = [list(headings), *cells]
        widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
        return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines)
    drawn = Table(box=None, pad_edge=False)
    for heading in headings:
        drawn.add_column(heading, no_wrap=heading != headings[-1], overflow="fold")
    for row in cells:
        drawn.add_row(*(Text(cell, _STYLES.get(cell, "")) for cell in row))
    return drawn


def show(*parts: RenderableType) -> None:
    for part in parts:
        if isinstance(part, str):
            click.echo(part)
        else:
            Console().print(part)


def show_json(value: Any, indent: int | None = 2) -> None:
    click.echo(json.dumps(encode(value), indent=indent))


@contextlib.contextmanager
def progress(text: str) -> Iterator[None]:
    spinner = Console(stderr=True).status(Text(text))
    with spinner if sys.stderr.isatty() else contextlib.nullcontext():
        yield


def moment(wall_time: float) -> str:
    """The time of day, with the date unless that is today."""
    then = datetime.datetime.fromtimestamp(min(wall_time, _LAST_SECOND))
    return f"{then:%T}" if then.date() == datetime.date.today() else f"{then:%F %T}"


def gibibytes(size: int | None) -> str:
    return "?" if size is None else f"{size / 2**30:.1f}"


def how_started(start: Mapping[str, Any]) -> str:
    return "forked" if start["forked"] else f"fresh: {start['why_fresh']}"


def vitals(instance: Mapping[str, Any]) -> list[object]:
    """The cells under `VITALS`."""
    age, requests = datetime.timedelta(seconds=int(max(0, instance["age_s"]))), instance["requests"]
    return [instance["version"], age, "-" if requests is None else requests]

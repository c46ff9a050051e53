"""Whether each Python that a node has started was a fork. Its stand-ins note that in its folder."""

from __future__ import annotations

import os
from dataclasses import dataclass

from ray_slots.system import store

FILE = "starts"  # Each line has a `Start`'s program, instance and reason, with tabs between.
_KEPT_BYTES = 4096


@dataclass(frozen=True)
class Start:
    program: str
    instance: str  # Its id, if this was in a stage's command.
    why_fresh: str  # Empty for a fork.


@dataclass(frozen=True)
class NodesStarts:
    node_id: str
    starts: tuple[Start, ...]


def latest(node_directory: str) -> tuple[Start, ...]:
    data = store.tail(os.path.join(node_directory, FILE), _KEPT_BYTES)
    lines = data.decode(errors="replace").split("\n")[len(data) == _KEPT_BYTES :]
    return tuple(Start(*parts) for line in lines if len(parts := line.split("\t", 2)) == 3)

"""The steps of a file sync. Either end of a link can be the sender."""

from __future__ import annotations

import os
from dataclasses import dataclass
from typing import Any, Protocol, TypeVar

from ray_slots.protocol.messages import Handlers, Request
from ray_slots.system.files import CHUNK, Files, Listing

_BATCH_FILES = 200
R = TypeVar("R")


@dataclass(frozen=True)
class ListFiles(Request[Listing]):
    source: str
    excludes: list[str]
    filters: list[str]


@dataclass(frozen=True)
class PlanCopy(Request[dict[str, str]]):
    target: str
    listing: Listing


@dataclass(frozen=True)
class FetchPieces(Request[list[bytes]]):
    pieces: list[list[Any]]


@dataclass(frozen=True)
class StorePieces(Request[None]):
    pieces: list[list[Any]]
    tag: str


def serve(handlers: Handlers, files: Files) -> None:
    handlers.add(ListFiles, files.listing)
    handlers.add(PlanCopy, files.plan)
    handlers.add(FetchPieces, files.fetch)
    handlers.add(StorePieces, files.store)


class Side(Protocol):
    def __call__(self, request: Request[R], /) -> R: ...


def copy(
    sender: Side, receiver: Side, source: str, target: str, excludes: list[str], filters: list[str]
) -> None:
    """Send only what differs in size, time or mode. Nothing at the target is deleted."""
    listing = sender(ListFiles(source, excludes, filters))
    entries = listing.entries
    needed = receiver(PlanCopy(target, listing))
    pieces = [(name, at) for name in needed for at in range(0, entries[name][1] or 1, CHUNK)]
    tag = os.urandom(6).hex()
    batch: list[tuple[str, int]] = []
    size = 0
    for number, (name, offset) in enumerate(pieces, 1):
        batch.append((name, offset))
        size += min(CHUNK, entries[name][1] - offset)
        if size >= 4 * CHUNK or len(batch) == _BATCH_FILES or number == len(pieces):
            data = sender(FetchPieces([[os.path.join(listing.root, n), at] for n, at in batch]))
            stored = [[needed[n], at, d, entries[n]] for (n, at), d in zip(batch, data)]
            receiver(StorePieces(stored, tag))
            batch, size = [], 0

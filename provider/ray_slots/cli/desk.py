"""A line to a cluster's queue of jobs. That to the user's own needs no link, and so is quicker."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol, TypeVar

from ray_slots.cli import which_file
from ray_slots.errors import Refused
from ray_slots.model.release import VERSION
from ray_slots.protocol.jobs import JobDesk
from ray_slots.protocol.messages import Handlers, Request
from ray_slots.system import store
from ray_slots.system.errors import HostError

if TYPE_CHECKING:
    from ray_slots.fleet.fleet import Fleet

R = TypeVar("R")


class Ask(Protocol):
    def __call__(self, request: Request[R], /) -> R: ...


def _shortcut_path() -> str:
    return which_file.own().removesuffix(".yaml") + ".folder"


def note_shortcut(host_dir: str) -> None:
    store.write_private(_shortcut_path(), json.dumps({VERSION: host_dir}).encode())


def shortcut(path: str) -> Ask | None:
    """For the user's own cluster, once this release has started it."""
    noted = store.text(_shortcut_path()) if path == which_file.own() else ""
    host_dir = json.loads(noted or "{}").get(VERSION)
    if not (host_dir and os.path.isdir(host_dir) and os.stat(host_dir).st_uid == os.getuid()):
        return None
    handlers = Handlers()
    JobDesk(host_dir).add_to(handlers)

    def ask(request: Request[R]) -> R:
        try:
            return handlers.answer(request)
        except HostError as error:
            raise Refused(str(error), error.soon) from None

    return ask


@contextlib.contextmanager
def linked(path: str) -> Iterator[Fleet]:
    """With the head's host alone."""
    from dataclasses import replace

    from ray_slots.cli.hosts import connected
    from ray_slots.config.reading import file

    spec = file.load(path).fleet
    with connected(replace(spec, hosts={spec.head: spec.hosts[spec.head]})) as fleet:
        yield fleet


@contextlib.contextmanager
def opened(path: str) -> Iterator[Ask]:
    if ask := shortcut(path):
        yield ask
        return
    with linked(path) as fleet:
        yield fleet.connections[fleet.spec.head].insist

"""A line to a cluster's queue of jobs. A head on this machine needs no link, which is quicker."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol, TypeVar

from ray_slots.cli import which_file
from ray_slots.errors import Refused
from ray_slots.model.release import VERSION
from ray_slots.protocol.codec import digest
from ray_slots.protocol.jobs import JobDesk
from ray_slots.protocol.messages import Handlers, Request
from ray_slots.system import store
from ray_slots.system.errors import HostError

if TYPE_CHECKING:
    from ray_slots.fleet.fleet import Fleet

R = TypeVar("R")


class AskDesk(Protocol):
    def __call__(self, request: Request[R], /) -> R: ...


def _shortcut_path(path: str) -> str:
    """The same file may name another machine's head, where a home is shared."""
    name = digest(VERSION, which_file.own(), store.text(path) if os.path.isfile(path) else "")
    return os.path.join(os.path.dirname(which_file.own()), "heads", name)


def note_shortcut(path: str, fleet: Fleet) -> None:
    head = fleet.connections[fleet.spec.head]
    if head.host.login is None and head.facts and os.path.isfile(path):
        with contextlib.suppress(OSError):  # The next command takes a link again.
            store.write_private(_shortcut_path(path), os.fsencode(head.facts.cluster_dir))


def shortcut(path: str) -> AskDesk | None:
    """For a file with which `run` has been used before, and which has not changed since."""
    host_dir = store.text(_shortcut_path(path))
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
    alone = replace(spec, hosts={spec.head: spec.hosts[spec.head]}, stages={}, preload={})
    with connected(alone) as fleet:
        yield fleet


def is_running(fleet: Fleet) -> bool:
    from ray_slots.fleet import releases

    fleet.connections[fleet.spec.head].link()
    head = fleet.head_node()
    if head and head.node.ray_up:
        releases.require_ours(head.node)
    return bool(head and head.node.ray_up)


@contextlib.contextmanager
def opened(path: str) -> Iterator[AskDesk]:
    if ask := shortcut(path):
        yield ask
        return
    with linked(path) as fleet:
        yield fleet.connections[fleet.spec.head].insist

"""Requests to the programs in a container: its resident, and the runner of each node there.

A container has one release's code for life, and only that release's nodes. The resident also
serves `copying`, and a runner some of `control`.
"""

from __future__ import annotations

from dataclasses import dataclass

from ray_slots.model.nodes import Ending
from ray_slots.protocol.control import Done, Exit
from ray_slots.protocol.messages import Request
from ray_slots.protocol.node_shell import NodeSpec

RUNNER_SOCKET, SUPERVISOR_SOCKET = "runner", "supervisor"  # In a node's folder.


@dataclass(frozen=True)
class ShellOutput:
    out: str
    err: str


@dataclass(frozen=True)
class WorkStatus:
    ending: Ending | None
    autoscaler_error: str
    news: tuple[str, ...] = ()  # For the slot's history. Each is told once.
    has_lost_gpus: bool = False  # Its container has.


@dataclass(frozen=True)
class Begun:
    lacks_gpus: str = ""  # If it does, the cause and the remedy. The runner has then ended.


@dataclass(frozen=True)
class Missing:
    """Folders that the image's user may not make."""

    folders: tuple[str, ...]
    owner: str


# To the resident.


@dataclass(frozen=True)
class Begin(Request[Begun]):
    """Start a node's runner. The node's occupancy file comes with the request.

    The connection then stays open, and the node ends when it closes. The runner writes a byte to
    it when a process has ended. The GPU locks are sent into it, where they stay held, unread.
    """

    spec: NodeSpec
    host_shm: int
    temp_dir: str  # Where the host's own is mounted.


@dataclass(frozen=True)
class Probe(Request[ShellOutput]):
    command: list[str]
    given: str  # Its input.
    timeout_s: float


@dataclass(frozen=True)
class MakeFolders(Request[Missing]):
    folders: list[str]


# To a runner.


@dataclass(frozen=True)
class Execute(Request[Exit]):
    """The command's three streams come with the request, and then any caller to watch."""

    command: list[str]
    terminal: str


@dataclass(frozen=True)
class Check(Request[WorkStatus]):
    pass


@dataclass(frozen=True)
class EndRay(Request[Done]):
    grace_s: float

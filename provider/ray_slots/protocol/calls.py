"""What can be asked of a host program, over a link.

A link takes its own copy of the package to the host, so both ends are always one version.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Optional, TypeVar

from ray_slots.model.containers import ContainerOrder
from ray_slots.model.hardware import Facts, Gpu
from ray_slots.model.lifecycle import Event
from ray_slots.model.nodes import Launch, Slot, Snapshot
from ray_slots.model.preloads import PreloadStatus
from ray_slots.model.sharing import Notice, Spent
from ray_slots.model.spec import HostSettings
from ray_slots.protocol.control import Entered
from ray_slots.protocol.messages import Request
from ray_slots.protocol.starts import NodesStarts

R = TypeVar("R")


class Change(Request[R]):
    """Safe to repeat. Its caller gets a snapshot before the reply, and so reads its own writes."""


@dataclass(frozen=True)
class HostCall:
    """One line to the host."""

    id: int
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class Answer:
    """One line from the host: a reply, a snapshot or, with nothing set, a sign of life."""

    id: int | None = None
    value: Any = None
    error: str | None = None
    soon: bool = False
    snapshot: Snapshot | None = None


# Opening a link.


@dataclass(frozen=True)
class Open(Request[Facts]):
    settings: HostSettings
    ask_shell: bool
    read_only: bool


@dataclass(frozen=True)
class Watch(Request[None]):
    """Name the slots, and begin to send snapshots."""

    slots: tuple[Slot, ...]
    spot_notice_s: float


# Nodes and slots.


@dataclass(frozen=True)
class Claim(Change[None]):
    launch: Launch
    warm: bool = False


@dataclass(frozen=True)
class StopNodes(Change[None]):
    """`nodes` has each one's slot, by its id."""

    nodes: dict[str, str]
    cause: str


@dataclass(frozen=True)
class StopNodesRay(Change[None]):
    slot: str
    node_id: str


@dataclass(frozen=True)
class SetTags(Change[None]):
    slot: str
    node_id: str
    tags: dict[str, str]


@dataclass(frozen=True)
class DrainSlots(Change[None]):
    slots: tuple[str, ...]
    deadline_s: float
    reason: str
    only: str = ""  # A node's id. Should the request arrive late, the slot's next node is spared.


@dataclass(frozen=True)
class NoteGivingWay(Change[None]):
    """The node is to hand on all but so many GPUs. With none to keep, it is also to end."""

    slot: str
    node_id: str
    reason: str
    keeps: int


@dataclass(frozen=True)
class HandOnGpus(Change[None]):
    """Ray can no longer give these to any work on the node."""

    slot: str
    node_id: str
    gpus: tuple[str, ...]


@dataclass(frozen=True)
class LowerNodesBarrier(Change[None]):
    """Ray has every node of this one's placement group."""

    slot: str
    node_id: str


@dataclass(frozen=True)
class Post(Change[None]):
    """For other clusters to read, in the place of this link's last."""

    notice: Notice | None


@dataclass(frozen=True)
class RecordUsage(Request[None]):
    run: str
    spent: tuple[Spent, ...]


@dataclass(frozen=True)
class Usage(Request[tuple[Spent, ...]]):
    """Every user's, of the GPUs in this cluster's slots."""

    first_hour: int


@dataclass(frozen=True)
class Cordon(Change[None]):
    slots: tuple[str, ...]
    why: str
    who: str


@dataclass(frozen=True)
class Uncordon(Change[None]):
    slots: tuple[str, ...]
    why: str
    who: str


@dataclass(frozen=True)
class ResetFailures(Change[None]):
    """Forget failed starts: a changed cluster file may have fixed their cause."""


@dataclass(frozen=True)
class ClearCluster(Change[None]):
    """Drop the cluster's secrets and caches. History, logs and cordons stay."""


@dataclass(frozen=True)
class Refresh(Change[None]):
    """Wait out any claim that is under way, so that the snapshot shows its node."""

    gpus_of: tuple[str, ...] = ()  # Slots whose GPUs are to be read afresh.


@dataclass(frozen=True)
class Fence(Request[Snapshot]):
    """Keep new nodes off a host that is about to be powered off."""

    raised: bool


@dataclass(frozen=True)
class CountSupervisors(Request[int]):
    """How many of this cluster's still exist."""


@dataclass(frozen=True)
class History(Request[tuple[Event, ...]]):
    pass


@dataclass(frozen=True)
class Readings(Request[tuple[Gpu, ...]]):
    pass


@dataclass(frozen=True)
class Preloads(Request[tuple[PreloadStatus, ...]]):
    pass


@dataclass(frozen=True)
class ReloadPreloads(Request[None]):
    names: tuple[str, ...]
    token: str  # Tells a repeat from a new request.


@dataclass(frozen=True)
class Starts(Request[tuple[NodesStarts, ...]]):
    pass


# Containers.


@dataclass(frozen=True)
class EnterContainer(Change[Entered]):
    """See `control.Enter`."""

    slot: str
    node_id: str
    order: ContainerOrder
    may_move: bool


@dataclass(frozen=True)
class FillContainers(Request[None]):
    """Copy the files that have just been synced into the workers' running containers."""


@dataclass(frozen=True)
class CopyInContainer(Request[Any]):
    """Pass on one of the requests in `copying`."""

    container: str
    name: str
    arguments: dict[str, Any]


@dataclass(frozen=True)
class RemoveContainers(Change[None]):
    """All of this cluster's that have no node. `engine` is the one that the file names, if any."""

    engine: str


# Small files in the cluster's folder, by the names in `paths`.


@dataclass(frozen=True)
class Put(Change[None]):
    files: dict[str, str]


@dataclass(frozen=True)
class Get(Request[str]):
    name: str


@dataclass(frozen=True)
class Discard(Request[None]):
    name: str


# Logs. Without an offset, all that is kept.


@dataclass(frozen=True)
class LogPart:
    text: str
    offset: int
    ray_logs: str = ""


@dataclass(frozen=True)
class JobOutput:
    text: str
    slot: str
    changed_at: float


@dataclass(frozen=True)
class HostLog(Request[LogPart]):
    offset: int | None


@dataclass(frozen=True)
class SlotLog(Request[LogPart]):
    slot: str
    offset: int | None


@dataclass(frozen=True)
class StageLog(Request[LogPart]):
    stage: str
    offset: int | None


@dataclass(frozen=True)
class JobLog(Request[Optional[JobOutput]]):
    job: str


# Streams, by number.


@dataclass(frozen=True)
class Output:
    """`data` may have `out` and `err`. The last one has a `code`."""

    data: dict[str, bytes]
    code: int | None


@dataclass(frozen=True)
class RunCommand(Request[int]):
    """Start a command as part of a node, in a terminal if its `size` is given."""

    slot: str
    node_id: str
    text: str
    setup: bool
    size: list[int] | None
    on_host: bool = False  # For a node that is in a container.


@dataclass(frozen=True)
class Connect(Request[int]):
    port: int


@dataclass(frozen=True)
class Read(Request[Output]):
    number: int


@dataclass(frozen=True)
class Write(Request[int]):
    number: int
    data: bytes


@dataclass(frozen=True)
class Resize(Request[None]):
    number: int
    size: list[int]


@dataclass(frozen=True)
class Close(Request[None]):
    number: int

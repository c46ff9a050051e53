"""What `ray up` and `doctor` ask of a host. Asking changes nothing."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Optional

from ray_slots.model.containers import Container
from ray_slots.model.hops import Hop
from ray_slots.model.spec import Cloud, HostSpec, RayInvocation, Vm
from ray_slots.protocol.messages import Request


@dataclass(frozen=True)
class Python:
    """How to get to the Python that a node's Ray would have. `activate` replaces the host's own."""

    way_in: RayInvocation
    activate: str
    patience_s: float
    container: Container | None = None  # The cluster's own if it is running, or else a trial one.
    running: str = ""  # The name of a container to ask in its place.


@dataclass(frozen=True)
class Installed:
    """`obstacles` says, by name, why adaptations do not apply to the Ray that was found."""

    python: str
    executable: str
    packages: dict[str, str | None]
    obstacles: dict[str, str]


@dataclass(frozen=True)
class Trial:
    """What the head is to try. It is passed in a private file, since it can hold secrets."""

    workers: dict[str, HostSpec]
    hops_by_host: dict[str, tuple[Hop, ...]]
    vms: dict[str, Vm | None]
    cloud: Cloud


@dataclass(frozen=True)
class Reached:
    """By host: why the head cannot log in to it or read its VM, or None."""

    ssh: dict[str, str | None]
    google: dict[str, str | None]


@dataclass(frozen=True)
class Versions(Request[Installed]):
    packages: list[str]
    python: Python


@dataclass(frozen=True)
class Reach(Request[Reached]):
    """On the head: try the workers, and the Compute API, as the autoscaler will."""

    request_path: str
    python: Python


@dataclass(frozen=True)
class TrySpeedups(Request[dict[str, str]]):
    """On the head. The reply says why each that has failed is to be off."""

    python: Python


@dataclass(frozen=True)
class Inside:
    """What a container of some image is given."""

    gpu_uuids: tuple[str, ...]
    gpu_error: str
    shm: int


@dataclass(frozen=True)
class TryImage(Request[Optional[Inside]]):
    """None if the image has yet to be pulled. A refusal has the cause and the remedy."""

    container: Container
    reads_gpus: bool


@dataclass(frozen=True)
class TryCommand(Request[Optional[str]]):
    """Whether the command starts a shell, as `ssh` does. If not, the reply is its errors."""

    command: list[str]
    timeout_s: float


@dataclass(frozen=True)
class KilledAtLogout(Request[Optional[str]]):
    """This user's name, if systemd would end their nodes along with their login."""


@dataclass(frozen=True)
class StoppedOnOom(Request[Optional[str]]):
    """The unit that systemd would stop, with the nodes in it, if the kernel killed one process."""


@dataclass(frozen=True)
class FreeBlocks(Request[int]):
    nodes: int
    cpus: int


@dataclass(frozen=True)
class Unwritable(Request[list[str]]):
    paths: list[str]


@dataclass(frozen=True)
class Listen(Request[int]):
    """Open a port of the cluster's range until the link closes, for workers to try."""

    ip: str


@dataclass(frozen=True)
class Dial(Request[Optional[str]]):
    """The reply is the failure, if there is one."""

    ip: str
    port: int

"""Slots and nodes, as hosts and their callers know them."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from ray_slots.model.containers import ContainerOrder
from ray_slots.model.hardware import Hold
from ray_slots.model.lifecycle import State
from ray_slots.model.packing import NARROW_LABEL, NOT_NARROW
from ray_slots.model.preloads import Preload
from ray_slots.model.sharing import Holding, Notice

# The head takes no GPU, but it is supervised and recorded like a slot of this name.
HEAD = "head"
HEAD_PORTS = {
    "gcs": 6379,
    "dashboard": 8265,
    "client": 10001,
    "autoscaler_metrics": 44217,
    "dashboard_metrics": 44227,
    "agent_http": 52365,
}
TYPE_LABEL = "ray-slots/type"
HOST_LABEL = "ray-slots/host"
SLOT_LABEL = "ray-slots/slot"
NODE_LABEL = "ray.io/node-id"
VERSION_LABEL = "ray-slots/version"  # Of a node's files, image and environment.
LEAST_OBJECT_STORE = 80 * 2**20
OBJECT_STORE_ON_DISK = 2 * 2**30  # At most.
PORT_UNIT = 20  # Ports are locked in aligned runs of this many, and a node needs at least one run.
_LINGERING = "~"  # Between a slot's name and a node's token.


@dataclass(frozen=True)
class Shape:
    """What one node has. It is chosen at the launch, within what its slot allows."""

    gpus: tuple[str, ...]
    cpus: int
    memory: int
    is_part: bool = False  # It was started for a `PACK` group that no one node could take.


@dataclass(frozen=True)
class Slot:
    name: str
    host: str
    gpus: tuple[str, ...]
    types: tuple[str, ...]
    rank: int = 0
    cpus: int = 1
    memory: int = 0
    object_store_memory: int = 0
    store_on_disk: bool = False
    env: dict[str, str] = field(default_factory=dict)
    service_ports: dict[str, tuple[int, ...]] = field(default_factory=dict)
    overlaps: tuple[str, ...] = ()  # The slots with which it shares a GPU.
    is_joined: bool = False  # Some of those are narrower.
    joins_up_to: int = 0  # The GPUs of the widest of them all, and of itself.
    is_part: bool = False  # See `Shape`.
    # Each of its nodes has some of `gpus`. Its shares are then those for one GPU.
    takes_any: bool = False
    # Of the slot that a host has for work without a GPU, and that has no `types`: the type whose
    # setup its nodes have.
    borrowed_type: str = ""
    # How far a node's shares may grow for work that asks for more. 0 if the file states them.
    most_cpus: int = 0
    most_memory: int = 0

    @property
    def node_types(self) -> tuple[str, ...]:
        return (self.borrowed_type,) if self.borrowed_type else self.types

    @property
    def is_on_demand(self) -> bool:
        """Whether it stands for nothing until it has a node."""
        return self.takes_any or bool(self.borrowed_type)

    @property
    def shape(self) -> Shape:
        """Of a slot that is `shaped`."""
        return Shape(self.gpus, self.cpus, self.memory, self.is_part)

    def usual_shape(self, gpus: tuple[str, ...] | None = None) -> Shape:
        gpus = self.gpus if gpus is None else gpus
        parts = len(gpus) if self.takes_any else 1
        return Shape(gpus, parts * self.cpus, parts * self.memory)

    def narrow_label(self, shape: Shape) -> dict[str, str]:
        """See `packing.py`."""
        if not self.joins_up_to:
            return {}
        is_narrow = len(shape.gpus) < self.joins_up_to and not shape.is_part
        return {NARROW_LABEL: str(len(shape.gpus)) if is_narrow else NOT_NARROW}

    def shaped(self, shape: Shape | None) -> Slot:
        """As one launch has it."""
        if shape is None:
            return self
        parts = len(shape.gpus) if self.takes_any else 1
        return replace(
            self,
            gpus=shape.gpus,
            cpus=shape.cpus,
            memory=shape.memory,
            is_part=shape.is_part,
            object_store_memory=parts * self.object_store_memory,
        )


@dataclass(frozen=True)
class HeadRun:
    """One run of Ray on one head."""

    epoch: str
    ip: str
    port: int
    token: str | None = None
    temp_dir: str = ""  # Its `--temp-dir`, which in Ray applies to workers too.


@dataclass(frozen=True)
class Setup:
    commands: tuple[str, ...] = ()
    key: str = ""  # The name of having run them.
    shared_with_head: int = 0  # How many of them the head's own container has had.


@dataclass(frozen=True)
class Offer:
    """What a node advertises to Ray, beyond its slot's shares."""

    resources: dict[str, float] = field(default_factory=dict)
    labels: dict[str, str] = field(default_factory=dict)
    cpus: int = 0  # If the file overrides its slot's share.


@dataclass(frozen=True)
class Preloading:
    # For the node's own type, and those that it could still change to while it is warm.
    modules: tuple[Preload, ...] = ()
    ray: Preload | None = None
    agents: Preload | None = None
    all_names: tuple[str, ...] = ()  # All that the file has. The host ends any other.


@dataclass(frozen=True)
class Recipe:
    """How a worker joins its head."""

    head: HeadRun
    start: tuple[str, ...]
    env: dict[str, str] = field(default_factory=dict)
    setup: Setup = Setup()  # Where Ray runs.
    host_setup: Setup = Setup()  # On the host, before a container starts.
    offer: Offer = Offer()
    preloading: Preloading = Preloading()
    version: str = ""  # Of what a service gets from its node: files, image and environment.


@dataclass(frozen=True)
class Launch:
    """A request for a node. Without a recipe the node waits for its caller's commands."""

    node_id: str
    slot: Slot
    type: str
    node_ip: str
    claim: str = ""  # Tells a repeat of this request from a rival's.
    tags: dict[str, str] = field(default_factory=dict)
    recipe: Recipe | None = None
    fingerprint: str = ""  # A warm node serves a launch with the same fingerprint.
    wanted_ports: dict[str, int] = field(default_factory=dict)
    order: ContainerOrder | None = None
    retypes: str = ""  # The fingerprint of a warm node of another type that can serve it too.
    has_barrier: bool = False


@dataclass(frozen=True)
class Node:
    id: str
    type: str
    ip: str = ""
    claim: str = ""
    fingerprint: str = ""
    epoch: str = ""
    tags: dict[str, str] = field(default_factory=dict)
    gpu_keys: tuple[str, ...] = ()
    ports: dict[str, int] = field(default_factory=dict)
    directory: str = ""
    ray_up: bool = False
    parked: bool = False
    reused: bool = False
    is_behind_barrier: bool = False  # It takes no task until the rest of its group has come.
    drain_announced: bool = False
    gives_way: bool = False  # Its drain has no deadline.
    shape: Shape | None = None  # An earlier release did not record it.
    keeps: int | None = None  # Once it has been told to hand GPUs on: how many it may keep.
    handed_on: tuple[str, ...] = ()
    claimed_at: float = 0
    up_at: float = 0
    # Of the release that started it, which its processes run for as long as it lives:
    release: str = "0.1.0"  # That one did not record it.
    code: str = ""  # The name of its copy of the package.
    autoscaler_error: str = ""  # On a head, for as long as its autoscaler keeps failing.
    image: str = ""  # Of a node that runs in a container,
    container: str = ""  # and the name of that, once the node is in it.
    waiting_for: str = ""  # A slow step of its start, while that lasts.
    notice: str = ""  # The last thing that it has come through, such as a head's restart.

    @property
    def gpus(self) -> tuple[str, ...]:
        """Those that it still has."""
        launched_with = self.shape.gpus if self.shape else ()
        return tuple(gpu for gpu in launched_with if gpu not in self.handed_on)


@dataclass(frozen=True)
class Ending:
    """How a process that its node cannot do without has ended."""

    text: str
    is_drained: bool = False  # By the autoscaler, which is no failure.


@dataclass(frozen=True)
class SlotStatus:
    name: str
    state: State
    reason: str = ""
    available: bool = False  # A node could start here now, or once the slot has cooled.
    node: Node | None = None
    warm: Node | None = None
    cached_type: str | None = None
    failures: int = 0
    fault: Hold | None = None
    blocked_types: dict[str, str] = field(default_factory=dict)
    is_known: bool = True  # Otherwise it may have a node that is not shown.
    ended: tuple[str, ...] = ()  # The ids of its last nodes, of which no process is left.
    occupant: str = ""  # Who else is on its GPUs, while it is held out of service.
    usable: bool = False  # Nothing but nodes, of any cluster, keeps a new node off it.
    behind: tuple[str, ...] = ()  # Slots that share its GPUs, and are not at rest.


@dataclass(frozen=True)
class Snapshot:
    slots: tuple[SlotStatus, ...] = ()
    synced: str = ""
    other_nodes: int = 0  # Nodes of other clusters, whoever runs them.
    foreign_work: str = ""
    setups: tuple[str, ...] = ()  # The `key` of each list of setup commands that has run.
    holdings: tuple[Holding, ...] = ()  # Of the GPUs in this cluster's slots,
    notices: tuple[Notice, ...] = ()  # and about them.


def gpu_key(host: str, gpu: str) -> str:
    """Names a GPU within the whole fleet."""
    return f"{host}/{gpu}"


def gpu_keys(slot: Slot, gpus: tuple[str, ...] | None = None) -> tuple[str, ...]:
    """What only one node can have, of the slot or of these of its GPUs. A slot without a GPU goes
    by its own name."""
    if not slot.gpus:
        return (slot.name,)
    return tuple(gpu_key(slot.host, gpu) for gpu in (slot.gpus if gpus is None else gpus))


def slot_name_for(host: str, gpus: tuple[str, ...]) -> str:
    return f"{host}/{'+'.join(gpu[:12] for gpu in gpus)}"


def slot_label(slot_name: str) -> str:
    """A label's value may hold neither / nor +, and at most 63 characters."""
    return slot_name.replace("/", "_").replace("+", "-")[-63:].lstrip("._-")


def lingering_name(slot_name: str, node_id: str) -> str:
    """What stands for the slot of a node that has handed on GPUs, and so has left its own."""
    return f"{home_slot(slot_name)}{_LINGERING}{token_of(node_id)}"


def home_slot(slot_name: str) -> str:
    return slot_name.partition(_LINGERING)[0]


def lingering_token(slot_name: str) -> str:
    """Empty for a slot of the file."""
    return slot_name.partition(_LINGERING)[2]


def in_use(slot: Slot, node: Node | None) -> Slot:
    """The slot, with just the GPUs that it stands for now."""
    return replace(slot, gpus=node.gpus if node else ()) if slot.takes_any else slot


def lingering_slot(name: str) -> Slot:
    return Slot(name, host_of(name), gpus=(), types=(), is_joined=True, takes_any=True)


def is_head(slot_name: str) -> bool:
    return slot_name.rpartition("/")[2] == HEAD


def token_of(node_id: str) -> str:
    """What a node keeps of its id if, while warm, it changes type."""
    return node_id.rpartition("-")[2]


def node_number(node_id: str) -> int:
    """A stand-in address for autoscaler v1, which tells nodes apart by address alone."""
    return int(token_of(node_id), 16) % 2**36 + 1


@dataclass(frozen=True)
class NodeView:
    node: Node
    host: str
    slot: str
    state: State
    pending: bool = False  # Placed, but not yet claimed on its host.
    ended: bool = False


def node_id_stem(slot: Slot, node_type: str) -> str:
    return f"{node_type}-{slot.name.replace('/', '-').replace('+', '-')}"


def make_node_id(slot: Slot, node_type: str, token: str) -> str:
    """`token` is new for each launch: ten hexadecimal digits."""
    return f"{node_id_stem(slot, node_type)}-{token}"


def host_of(slot_name: str) -> str:
    return slot_name.partition("/")[0]

"""The validated cluster file."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field, replace

from ray_slots.model.containers import Container
from ray_slots.model.hardware import Tolerance
from ray_slots.model.nodes import HEAD


@dataclass(frozen=True)
class Timing:
    cooldown_s: float = 5
    grace_s: float = 30
    start_timeout_s: float = 90
    unreachable_s: float = 300
    always_cools: bool = False  # The file has `reuse_cooldown_s`.

    def pause_s(self, is_clean: bool) -> float:
        """Before a slot is used again. `is_clean`: its ports and GPU memory were seen free."""
        return 0 if is_clean and not self.always_cools else self.cooldown_s


@dataclass(frozen=True)
class HostSettings:
    cluster: str
    name: str
    state_dir: str = ""
    check_gpus: bool = True
    cache: bool = True
    first_port: int = 20000
    last_port: int = 29999
    activate: str = ""
    env: dict[str, str] = field(default_factory=dict)
    timing: Timing = Timing()
    on_gce: bool = False
    temp_dir: str = ""
    tolerance: Tolerance = Tolerance()
    preload_memory: int = 0

    def preload_allowance(self, hosts_memory: int) -> int:
        return self.preload_memory or hosts_memory // 4


@dataclass(frozen=True)
class RayInvocation:
    """How start commands get to Ray, as shell text."""

    steps: str = ""  # What sets up the environment.
    wrapper: str = ""  # What stands before Ray in the command that starts it.
    program: str = "ray"


WHOLE_HOST = 2**20  # `gpus_per_slot: all`, until the host's GPUs have been counted.
ANY_WIDTH = WHOLE_HOST + 1  # `gpus_per_slot: any`.
WIDTH_WORDS = {"all": WHOLE_HOST, "any": ANY_WIDTH}


@dataclass(frozen=True)
class SlotGroup:
    """One entry under `slots`. A share of 0 is left to the host's size."""

    path: str
    gpus: tuple[str, ...] | None  # None is `all`.
    types: tuple[str, ...]
    gpus_per_slot: int = 1
    cpus: int = 0
    memory: int = 0
    object_store_memory: int = 0
    rank: int | None = None
    env: dict[str, str] = field(default_factory=dict)
    count: int = 0  # Of slots without a GPU.

    @property
    def width(self) -> int:
        return 0 if self.count else self.gpus_per_slot

    @property
    def takes_any(self) -> bool:
        return self.width == ANY_WIDTH

    @property
    def listed_slots(self) -> int:
        least_width = 2 if self.takes_any else self.gpus_per_slot
        return self.count or len(self.gpus or ()) // least_width


@dataclass(frozen=True)
class Login:
    """What the cluster file says about SSH. What it leaves empty, `~/.ssh/config` decides."""

    address: str
    user: str = ""
    port: int = 0
    key: str = ""
    jump: str = ""
    proxy_command: str = ""
    client: str = "paramiko"


@dataclass(frozen=True)
class Vm:
    project: str
    zone: str
    instance: str

    def __str__(self) -> str:
        return f"{self.project}/{self.zone}/{self.instance}"


@dataclass(frozen=True)
class HostSpec:
    settings: HostSettings
    login: Login | None  # None: this machine, without SSH.
    groups: tuple[SlotGroup, ...] = ()
    node_ip: str = ""
    vm: Vm | None = None

    @property
    def name(self) -> str:
        return self.settings.name

    @property
    def has_sizes(self) -> bool:
        """Whether any of its entries share a GPU."""
        entries = [group.gpus for group in self.groups if group.width]
        listed = [ref for gpus in entries for ref in gpus or ()]
        return len(entries) > 1 and (None in entries or len(set(listed)) < len(listed))

    @property
    def counts_gpus(self) -> bool:
        """Whether it has `gpus: all`, so that only the host can tell its slots."""
        return any(group.gpus is None for group in self.groups)


@dataclass(frozen=True)
class Policy:
    min: int = 1
    max: int = 2**16
    up_utilisation: float = 80
    up_queue: float = 2
    down_utilisation: float = 20
    cooldown_s: float | None = None  # As with each None here, it then follows what is measured.
    warmup_s: float = 0
    target_requests: float | None = None
    max_requests: int = 0  # No limit.
    turn_s: float | None = None


@dataclass(frozen=True)
class Stage:
    command: str
    sidecar: str = ""
    sidecar_grace_s: float = 60
    base_port: int = 0
    ready_base_port: int = 0
    workdir: str = ""
    policy: Policy | None = None
    queue_url: str = ""
    queue_metric: str = ""
    queue_command: str = ""
    route: str = ""
    ready_path: str = ""
    slot_type: str = ""
    models: tuple[str, ...] = ()
    gpu_share: float = 1
    gpu_bytes: int = 0  # In its place, where the GPUs' size is known.
    start_timeout_s: float = 0  # The file sets none.
    job_id: str = ""
    env: dict[str, str] = field(default_factory=dict)
    activate: str = ""
    served_model: str = ""
    sleep_path: str = ""
    wake_path: str = ""
    is_step: bool = False  # Of a pipeline.

    @property
    def is_served(self) -> bool:
        """By the front door."""
        return bool(self.route or self.models or self.is_step)

    @property
    def has_queue(self) -> bool:
        return bool(self.queue_url or self.queue_command)

    def scaled_like(self, other: Stage) -> Stage:
        names = ("policy", "queue_url", "queue_metric", "queue_command")
        return replace(self, **{name: getattr(other, name) for name in names})

    def ports(self, rank: int) -> tuple[int, ...]:
        bases = dict.fromkeys(base for base in (self.base_port, self.ready_base_port) if base)
        return tuple(base + rank for base in bases)


class Api(enum.Enum):
    """The calls of OpenAI's that the door checks, and answers with a pipeline."""

    IMAGES = "images"
    VIDEOS = "videos"


@dataclass(frozen=True)
class Pipeline:
    steps: tuple[str, ...]
    route: str = ""
    models: tuple[str, ...] = ()
    api: Api | None = None


@dataclass(frozen=True)
class Http:
    """The front door. It is open only if a stage has a route or models."""

    ip: str = "127.0.0.1"
    port: int = 8000
    token_file: str = ""  # On the machine that runs `ray up`.
    is_open: bool = False  # The file says `auth: none`.


@dataclass(frozen=True)
class Cloud:
    stop_after_idle_s: float = 300
    api_endpoint: str = ""
    discard_local_ssd: bool = False
    use_internal_ips: bool = False
    credentials_type: str = ""
    credentials: str = ""


@dataclass(frozen=True)
class FleetSpec:
    cluster: str
    head: str
    hosts: dict[str, HostSpec]
    stages: dict[str, Stage] = field(default_factory=dict)
    cloud: Cloud = Cloud()
    warm_slots_per_host: int = 8
    speedups_off: tuple[str, ...] = ()
    containers: dict[str, Container] = field(default_factory=dict)  # By type, and under `HEAD`.
    preload: dict[str, tuple[str, ...]] = field(default_factory=dict)  # By type or by stage.
    http: Http = Http()
    share: float = 1
    pipelines: dict[str, Pipeline] = field(default_factory=dict)

    @property
    def has_door(self) -> bool:
        return any(stage.is_served for stage in self.stages.values())

    @property
    def has_slots_without_gpus(self) -> bool:
        return any(group.count for host in self.hosts.values() for group in host.groups)

    def preload_type(self, name: str) -> str:
        """The type of the slots on which that preload is used."""
        return name if name in self.types else self.stages[name].slot_type

    @property
    def head_slot(self) -> str:
        return f"{self.head}/{HEAD}"

    @property
    def types(self) -> list[str]:
        groups = (group for host in self.hosts.values() for group in host.groups)
        return list(dict.fromkeys(node_type for group in groups for node_type in group.types))

"""A host's GPUs, as read and as judged."""

from __future__ import annotations

from dataclasses import dataclass

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"


@dataclass(frozen=True)
class Tolerance:
    """What a host's GPUs may show, beyond the usual, and still be free and healthy."""

    processes: tuple[str, ...] = ()
    idle_memory: int | None = None
    xids: tuple[int, ...] = ()


@dataclass(frozen=True)
class GpuProcess:
    pid: int
    names: tuple[str, ...] = ()  # Its program's first. Empty if the process cannot be seen.
    user: str = ""
    memory: int | None = None
    computes: bool = True  # Otherwise it only draws.


@dataclass(frozen=True)
class Gpu:
    """One reading of a GPU or a MIG instance. None means that the driver did not say."""

    index: int
    uuid: str | None = None
    name: str | None = None
    mig: bool = False
    mig_mode: bool = False  # On a whole GPU, which then serves only through its instances.
    instances: tuple[Gpu, ...] = ()
    instance_id: int | None = None
    failure: str | None = None
    failure_kind: str = "lost"  # As for a `Hold`.
    ecc_errors: int | None = None
    recovery_action: int | None = None  # What the driver says that the card needs. 0 is nothing.
    memory_used: int | None = None
    memory_total: int | None = None
    utilisation: int | None = None
    processes: tuple[GpuProcess, ...] = ()
    cpus: tuple[int, ...] = ()
    bus: str | None = None
    nvlinks: tuple[str, ...] = ()
    read_at: float = 0


@dataclass(frozen=True)
class Facts:
    cpus: int
    memory: int
    shm: int
    cluster_dir: str = ""
    machine: str = ""
    gpus: tuple[Gpu, ...] = ()
    driver_error: str | None = None
    ssh_server_ip: str | None = None
    ssh_client_ip: str | None = None
    driver_absent: bool = False  # As opposed to installed and broken.
    visible_devices: str | None = None  # The host's own CUDA_VISIBLE_DEVICES,
    device_order: str | None = None  # and its CUDA_DEVICE_ORDER.


@dataclass(frozen=True)
class Hold:
    """Why a GPU is out of service. Its `kind` is one of these:

    cordon          an operator said so
    lost, ecc, xid  a fault is confirmed
    reset           the driver says that all work has to leave it
    degraded        the driver says that work may finish on it, but that none should start
    silent          the driver hangs or crashes when asked about it, which may soon pass
    unreadable      the driver's library does not work, which says nothing about the GPU
    """

    kind: str
    why: str
    who: str
    since: float
    boot: str = ""

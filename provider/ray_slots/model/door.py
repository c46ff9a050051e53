"""What the stage controller tells the front door, and what that reports."""

from __future__ import annotations

from dataclasses import dataclass, field

from ray_slots.model.instances import Courier
from ray_slots.model.measures import Tally
from ray_slots.model.spec import Http, Pipeline


@dataclass(frozen=True)
class Backend:
    """An instance, as the door knows it."""

    id: str
    slot: str
    address: str
    secret: str = ""
    is_open: bool = True  # Otherwise it only finishes its requests and its jobs.


@dataclass(frozen=True)
class DoorStage:
    name: str
    route: str = ""
    models: tuple[str, ...] = ()
    served_model: str = ""
    job_id: str = ""
    private_paths: tuple[str, ...] = ()  # Only its holder may call these.
    backends: tuple[Backend, ...] = ()
    max_requests: int = 0  # For one instance. 0 is no limit.
    queue_above: int = 0  # The same for now, so that others can take their part.
    concurrency: int = 1
    service_s: float | None = None
    quiet_s: float = 30  # A finished job or a WebSocket counts for this long after its last word.
    refusal: str = ""  # With this, a request that finds no instance is not held.


@dataclass(frozen=True)
class DoorTable:
    serial: int = 0
    http: Http = Http()
    token: str = ""
    stages: tuple[DoorStage, ...] = ()
    pipelines: dict[str, Pipeline] = field(default_factory=dict)
    couriers: tuple[Courier, ...] = ()


@dataclass(frozen=True)
class LaneCounts:
    held: int = 0
    requests: int = 0  # With those that are held.
    peak: int = 0  # Since the last report.
    busy: dict[str, int] = field(default_factory=dict)  # In flight. One with only jobs has 0.
    # Of a step:
    held_back: int = 0  # Runs that wait until there is room for its reply.
    steps_before: int | None = None  # That the nearest run on its way here has yet to pass.
    # Since the last report:
    used: tuple[str, ...] = ()  # The instances that have had a request,
    conversing: tuple[str, ...] = ()  # and those on which a client counts for its next one.
    tallies: dict[str, Tally] = field(default_factory=dict)  # See `policy/concurrency.py`.
    firsts: Tally = Tally()
    arrived: int = 0  # Without those that only ask about a job.

    @property
    def has_events(self) -> bool:
        """Whether it is news, even if the last report was just the same."""
        return bool(self.used or self.conversing or self.arrived or self.tallies)


@dataclass(frozen=True)
class DoorReport:
    serial: int = 0  # Of its table.
    lanes: dict[str, LaneCounts] = field(default_factory=dict)
    trouble: str = ""  # Why it does not listen.

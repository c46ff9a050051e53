"""A job, as the queue keeps it and as the scheduler sees it."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from ray_slots.model.demand import Bundle, Condition

MOST_WAITING = 10_000


class JobState(enum.Enum):
    WAITING = "waiting"
    STARTING = "starting"  # It has been given its GPUs.
    RUNNING = "running"
    SUCCEEDED = "succeeded"
    FAILED = "failed"
    CANCELLED = "cancelled"

    @property
    def is_over(self) -> bool:
        return self in (JobState.SUCCEEDED, JobState.FAILED, JobState.CANCELLED)


@dataclass(frozen=True)
class JobPlace:
    slot: str
    node_id: str
    gpus: tuple[str, ...] = ()
    ray_node_id: str = ""


@dataclass(frozen=True)
class JobEnd:
    state: JobState
    cause: str
    exit_code: int | None = None  # As a shell gives it.
    is_plain_exit: bool = False  # The exit code says it all.
    is_out_of_time: bool = False
    kept_folder: str = ""  # Its `working_dir`, if something was written there.


@dataclass(frozen=True)
class Job:
    """It has no secrets. Times are by the head's wall clock."""

    number: int  # Its place among all the jobs that this cluster has had.
    id: str
    name: str
    command: str
    epoch: str
    submitted_at: float
    resources: dict[str, float] = field(default_factory=dict)  # With none, it runs on the head.
    selector: dict[str, str] = field(default_factory=dict)  # In the syntax of Ray's labels.
    time_s: float = 0  # Its limit, if it has one.
    token: str = ""  # Tells a repeat of its submission from another job.
    state: JobState = JobState.WAITING
    pin: dict[str, str] = field(default_factory=dict)  # The label of the node that it was given.
    is_reserved: bool = False  # Waiting tasks could take that, so it is held by a placement group.
    runner: str = ""  # The name of its actor.
    place: JobPlace | None = None
    started_at: float | None = None
    cancelled_by: str = ""
    end: JobEnd | None = None
    ended_at: float | None = None
    # While it waits:
    position: int = 0
    why: str = ""

    @property
    def gpus(self) -> float:
        return self.resources.get("GPU", 0)

    @property
    def needs_a_slot(self) -> bool:
        return bool(self.resources or self.selector)


@dataclass(frozen=True)
class JobCommand:
    """What runs. It is secret, and is kept only until the job has ended."""

    words: tuple[str, ...]
    # Of `ray-slots run`:
    folder: str = ""
    env: dict[str, str] | None = None
    # Of Ray's own API, as JSON:
    runtime_env: str = "{}"
    metadata: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class QueuedJob:
    number: int
    id: str
    resources: dict[str, float]
    selector: dict[str, str] = field(default_factory=dict)
    pin: dict[str, str] = field(default_factory=dict)
    longest_s: float | None = None  # For which it could have its GPUs.
    ends_by: float | None = None  # Once it runs, by the head's monotonic clock.
    is_running: bool = False
    unlisted: int = 0  # The waiting jobs of its size that follow it, if it is the last one listed.

    @property
    def bundle(self) -> Bundle:
        """With its pin, if it has one."""
        return self._selecting({**self.selector, **self.pin})

    @property
    def size(self) -> Bundle:
        return self._selecting(self.selector)

    def _selecting(self, selector: dict[str, str]) -> Bundle:
        conditions = tuple(sorted(_condition(*pair) for pair in selector.items()))
        return Bundle(tuple(sorted(self.resources.items())), (conditions,) if conditions else ())


def _condition(label: str, text: str) -> Condition:
    """From `a`, `!a`, `in(a,b)` or `!in(a,b)`."""
    values = text.removeprefix("!")
    if values.startswith("in(") and values.endswith(")"):
        values = values[3:-1]
    among = tuple(sorted(value.strip() for value in values.split(",")))
    return Condition(label, among, is_among=not text.startswith("!"))


@dataclass(frozen=True)
class JobNeeds:
    basis: int = 0  # It changes when a job is admitted or sent back, so none is admitted twice.
    newest: int = 0
    waiting: tuple[QueuedJob, ...] = ()  # In order: the first few of each size.
    admitted: tuple[QueuedJob, ...] = ()

    @property
    def is_waiting(self) -> bool:
        return bool(self.waiting) or not all(job.is_running for job in self.admitted)


class Ruling(enum.Enum):
    WAITS = "waits"
    HOPELESS = "hopeless"  # No slot could ever serve it.
    ADMITTED = "admitted"
    PLACED = "placed"  # Ray has given it its resources.
    LOST = "lost"  # Its node has gone to other work.


@dataclass(frozen=True)
class JobVerdict:
    number: int
    ruling: Ruling
    why: str = ""
    pin: dict[str, str] = field(default_factory=dict)
    is_reserved: bool = False


@dataclass(frozen=True)
class JobOrders:
    basis: int = -1
    newest: int = 0
    verdicts: tuple[JobVerdict, ...] = ()

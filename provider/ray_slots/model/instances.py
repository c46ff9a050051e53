"""A stage's instance: its lifecycle, and what is said about it between the head and its slot."""

from __future__ import annotations

import enum
from dataclasses import dataclass

from ray_slots.model.spec import Stage


class Step(enum.Enum):
    PLANNED = "planned"
    STARTING = "starting"
    READY = "ready"
    SILENT = "silent"
    CRASHED = "crashed"
    LEAVING = "leaving"
    STOPPING = "stopping"
    GONE = "gone"


RUNNING = (Step.READY, Step.SILENT)
COMING = (Step.PLANNED, Step.STARTING, Step.CRASHED)
GOING = (Step.LEAVING, Step.STOPPING)
TRANSITIONS: dict[tuple[Step, Step], str] = {
    (Step.PLANNED, Step.STARTING): "its slot has a node, and its share is free",
    (Step.STARTING, Step.READY): "its service answers",
    (Step.READY, Step.SILENT): "`ready_path` has not answered for a while",
    (Step.SILENT, Step.READY): "it answers again",
    **{(step, Step.CRASHED): "it has exited or hung, for the first time" for step in RUNNING},
    (Step.CRASHED, Step.STARTING): "it is started again",
    **{
        (step, Step.LEAVING): "it has failed, or is to take no more requests"
        for step in (Step.STARTING, *RUNNING, Step.CRASHED)
    },
    (Step.LEAVING, Step.STOPPING): "the door has nothing left on it",
    **{
        (step, Step.GONE): "nothing of it is left, or its node has died"
        for step in Step
        if step is not Step.GONE
    },
}


@dataclass(frozen=True)
class Wish:
    """A service that a slot's holder is to run. It stops any other."""

    id: str
    name: str
    stage: Stage
    share: float
    by_hand: bool
    version: str
    attempt: int = 0  # A new one starts it again.


@dataclass(frozen=True)
class Wishes:
    """All that one holder is told."""

    services: tuple[Wish, ...] = ()
    asleep: tuple[str, ...] = ()  # The instances whose services may sleep, and need not end.


@dataclass(frozen=True)
class ServiceReport:
    wish: Wish
    address: str = ""  # Once it has been ready.
    secret: str = ""  # Of its relay, if it has one.
    exposed_at: str = ""  # Where other machines can reach it without the door.
    why_fresh: str = ""
    was_asleep: bool = False
    silence: str = ""  # What it has not done for a while, if it is silent.
    has_callers: bool = False  # While it is silent: whether anybody is connected to it.
    failure: str = ""
    output: str = ""  # The end of its log, after a failure.
    is_port_taken: bool = False
    utilisation: float | None = None  # Over the last seconds,
    utilisation_now: float | None = None  # and at the last look.
    queue: float | None = None


@dataclass(frozen=True)
class Sleeper:
    """The service of an instance that has given way. Its stage's next one there wakes it."""

    id: str  # Of that instance.
    stage: str
    version: str


@dataclass(frozen=True)
class Courier:
    """The part of a holder that runs the steps of pipelines."""

    slot: str
    address: str
    secret: str

    @property
    def host(self) -> str:
        return self.slot.partition("/")[0]


@dataclass(frozen=True)
class HolderReport:
    """From the actor that holds one slot for the stages."""

    id: str
    slot: str
    node_id: str
    node_type: str
    ray_node_id: str = ""
    version: str = ""  # Of its node's files, image and environment.
    rank: int = 0
    has_utilisation: bool = False
    drain_s: float | None = None  # Time left, once its slot is draining.
    serial: int = 0  # Of the last wishes that it has had.
    services: tuple[ServiceReport, ...] = ()
    sleepers: tuple[Sleeper, ...] = ()  # The least recently used first.
    courier: Courier | None = None  # Once it has had a step.


@dataclass
class Instance:
    id: str
    stage: str
    slot: str
    slot_type: str
    share: float
    by_hand: bool
    since: float  # In its present step. Every time here is by the head's monotonic clock.
    step: Step = Step.PLANNED
    serial: int = 0  # The pool's, when it took that step.
    wish: Wish | None = None
    service: ServiceReport | None = None
    replaces: str = ""
    is_rollout: bool = False
    is_awaited: bool = False  # By whoever has asked for it.
    must_restart: bool = False
    ready_at: float | None = None  # The first time.
    crashed_at: float | None = None
    used_at: float = 0  # When it last had a request, or while it is silent, a caller.
    conversed_at: float | None = None  # When a client last counted on finding it again.
    leave_by: float = 0
    may_sleep: bool = False  # It is leaving only to make room for another stage.

"""The actor that holds one slot's resources, and keeps one stage's service running there."""

from __future__ import annotations

import collections
import threading
import time
from dataclasses import dataclass, field, replace
from statistics import fmean

import ray

from ray_slots.model.hardware import Gpu
from ray_slots.model.spec import Stage
from ray_slots.protocol import control
from ray_slots.protocol.codec import digest
from ray_slots.protocol.node_shell import own_spec
from ray_slots.protocol.paths import host_dir
from ray_slots.stages import signals
from ray_slots.stages.service import Service
from ray_slots.system import log
from ray_slots.system.errors import HostError
from ray_slots.system.runtime import REAL, Task

_SAMPLE_S = 0.5
_SAMPLES_AVERAGED = 10
_LONGEST_BACKOFF_S = 60.0
_PROBE_S = 1.0
_SILENCE_S = 5.0  # After this it gets no new requests. It may only be busy, so it is left running.


@dataclass(frozen=True)
class Report:
    id: str
    type: str
    slot: str
    slot_types: tuple[str, ...]
    rank: int
    node_id: str
    ray_node_id: str
    created: float
    has_utilisation: bool
    version: str
    by_hand: bool
    address: str = ""
    secret: str = field(default="", repr=False)  # Of its relay, if it has one.
    exposed_at: str = ""
    why_fresh: str = ""
    ready: bool = False
    is_silent: bool = False  # It runs, but its `ready_path` has stopped answering.
    drain_s: float | None = None  # Time left, once its slot is draining.
    utilisation: float | None = None
    queue: float | None = None


def version(stage: Stage, nodes_version: str) -> str:
    """Whatever would change a running service changes this."""
    ports = stage.base_port, stage.ready_base_port, stage.ready_path
    return digest(stage.command, stage.sidecar, stage.workdir, ports, nodes_version)[:8]


def _has_utilisation(gpu: Gpu) -> bool:
    """By the reading at its node's start. Drivers report none for a MIG instance."""
    return not gpu.mig and gpu.utilisation is not None


class InstanceActor:
    def __init__(self, instance_id: str, stage: Stage, by_hand: bool) -> None:
        self._spec = spec = own_spec()
        log.begin(host_dir(spec.settings), f"instance on {spec.launch.slot.name}")
        self._stage = stage
        self._service = Service(spec, stage, instance_id)
        self._stopping = threading.Event()
        self._changed = threading.Condition()
        self._threads: list[Task] = []
        self._answered_at = self._probed_at = 0.0
        slot = spec.launch.slot
        self._report = Report(
            instance_id,
            spec.node.type,
            slot.name,
            slot.types,
            slot.rank,
            spec.node.id,
            ray.get_runtime_context().get_node_id(),
            time.time(),
            bool(spec.gpus) and all(_has_utilisation(gpu) for gpu in spec.gpus),
            version(stage, spec.launch.recipe.version if spec.launch.recipe else ""),
            by_hand,
        )

    def _update(self, **changes: object) -> None:
        with self._changed:
            self._report = replace(self._report, **changes)  # type: ignore[arg-type]
            self._changed.notify_all()

    def report(self, known: Report | None = None) -> Report:
        """Waits a little for news, so that the controller hears of a crash at once."""
        with self._changed:
            self._changed.wait_for(lambda: self._report != known, 5)
            return self._report

    def rescale(self, stage: Stage) -> None:
        """Take on `scale` from a changed cluster file, which needs no new instance."""
        sources = ("policy", "queue_url", "queue_metric", "queue_command")
        self._stage = replace(self._stage, **{name: getattr(stage, name) for name in sources})

    def taken_port(self) -> int | None:
        return self._service.taken_port()

    def start(self) -> Report:
        self._service.start(self._spec.settings.timing.start_timeout_s, self._stopping)
        self._answered_at = time.monotonic()
        self._update(**self._whereabouts(), ready=True, created=time.time())
        self._threads = [REAL.spawn("keeping the service running", self._keep_running)]
        REAL.spawn("measuring the service", self._sample)
        return self._report

    def _whereabouts(self) -> dict[str, str]:
        names = ("address", "secret", "exposed_at", "why_fresh")
        return {name: getattr(self._service, name) for name in names}

    def _keep_running(self) -> None:
        pause, up_since = 0.5, time.monotonic()
        while not self._stopping.wait(0.05):
            if not (failure := self._service.exited() or self._hung()):
                continue
            self._update(ready=False, is_silent=False, utilisation=None, queue=None)
            self._service.stop()
            if time.monotonic() - up_since > _LONGEST_BACKOFF_S:
                pause = 0.5
            while failure:
                pause = min(2 * pause, _LONGEST_BACKOFF_S)
                self._service.log(f"{failure.splitlines()[0]}; restarting in {pause:g} s")
                if self._stopping.wait(pause):
                    return
                failure = self._restart()
            up_since = self._answered_at = time.monotonic()
            self._update(**self._whereabouts(), ready=True)

    def _hung(self) -> str | None:
        if not self._stage.ready_path or time.monotonic() < self._probed_at + _PROBE_S:
            return None
        lack, self._probed_at = self._service.unready(), time.monotonic()
        self._answered_at = self._answered_at if lack else self._probed_at
        silence_s = self._probed_at - self._answered_at
        if (is_silent := silence_s > _SILENCE_S) != self._report.is_silent:
            self._service.log(f"{lack} for {silence_s:.0f} s" if lack else "it is ready again")
            self._update(ready=not is_silent, is_silent=is_silent)
        limit_s = self._spec.settings.timing.start_timeout_s
        return f"it has hung: {lack} for {limit_s:g} s" if silence_s > limit_s else None

    def _restart(self) -> str | None:
        with log.failure("ask whether the node is ending", OSError, HostError):
            if control.ask(self._spec.scope, control.Describe()).ending:
                return "the node is ending"
        if port := self._service.taken_port():
            return f"port {port} is in use"
        try:
            self._service.start(self._spec.settings.timing.start_timeout_s, self._stopping)
        except RuntimeError as error:
            return str(error)
        return None

    def _sample(self) -> None:
        recent: collections.deque[float] = collections.deque(maxlen=_SAMPLES_AVERAGED)
        while not self._stopping.wait(_SAMPLE_S):
            with log.failure("ask about a drain", OSError, HostError):
                self._update(drain_s=control.ask(self._spec.scope, control.Describe()).drain_s)
            if self._stage.policy and self._report.ready:
                if (percent := self._utilisation()) is None:
                    recent.clear()
                else:
                    recent.append(percent)
                queue = signals.queue_depth(self._stage, self._service.env)
                self._update(utilisation=fmean(recent) if recent else None, queue=queue)

    def _utilisation(self) -> float | None:
        if self._report.has_utilisation:
            with log.failure("read the GPUs", OSError, HostError):
                return control.ask(self._spec.scope, control.ReadUtilisation(), 60).percent
        return None

    def stop(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        self._update(ready=False)
        self._service.stop()
        self._service.await_closed_ports()

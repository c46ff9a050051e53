"""The actor that holds one slot's resources for the stages, and runs the services it is told to.

It decides nothing. Stages take turns in it, so a swap starts no node.
"""

from __future__ import annotations

import collections
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import fmean
from typing import Any

import ray

from ray_slots.model.instances import HolderReport, ServiceReport, Wish
from ray_slots.protocol import control
from ray_slots.protocol.node_shell import NodeSpec, own_spec
from ray_slots.protocol.paths import host_dir
from ray_slots.stages import signals
from ray_slots.stages.service import PortTaken, Service, StartFailed
from ray_slots.system import log
from ray_slots.system.errors import HostError
from ray_slots.system.runtime import REAL

_SAMPLE_S = 0.5
_SAMPLES_AVERAGED = 10
_PROBE_S = 1.0
_SILENCE_S = 5.0  # After this it gets no new requests. It may only be busy, so it is left running.


class Holder:
    def __init__(self, holder_id: str) -> None:
        self._spec = spec = own_spec()
        log.begin(host_dir(spec.settings), f"holder of {spec.launch.slot.name}")
        self._changed = threading.Condition()
        self._runs: dict[str, _Run] = {}
        self._cool_at = 0.0
        self._utilisation: collections.deque[float] = collections.deque(maxlen=_SAMPLES_AVERAGED)
        self._report = HolderReport(
            id=holder_id,
            slot=spec.launch.slot.name,
            node_id=spec.node.id,
            node_type=spec.node.type,
            ray_node_id=ray.get_runtime_context().get_node_id(),
            version=spec.launch.recipe.version if spec.launch.recipe else "",
            rank=spec.launch.slot.rank,
            # By the reading at the node's start. Drivers report none for a MIG instance.
            has_utilisation=bool(spec.gpus)
            and all(not gpu.mig and gpu.utilisation is not None for gpu in spec.gpus),
        )
        REAL.spawn("measuring the slot", self._sample)

    def _update(self, **changes: Any) -> None:
        with self._changed:
            mean = fmean(self._utilisation) if self._utilisation else None
            latest = self._utilisation[-1] if self._utilisation else None
            services = tuple(
                replace(run.report, utilisation=mean, utilisation_now=latest)
                for run in self._runs.values()
            )
            self._report = replace(self._report, services=services, **changes)
            self._changed.notify_all()

    def report(self, known: HolderReport | None) -> HolderReport:
        """Waits a little for news, so that the controller hears of it at once."""
        with self._changed:
            self._changed.wait_for(lambda: self._report != known, 5)
            return self._report

    def want(self, serial: int, wishes: tuple[Wish, ...]) -> None:
        """It is safe to repeat, and to arrive late."""
        with self._changed:
            if serial < self._report.serial:
                return
            wanted = {wish.id: wish for wish in wishes}
            for key, run in self._runs.items():
                run.follow(wanted.pop(key, None))
            for wish in wanted.values():
                service = Service(self._spec, wish, self._spare_port())
                run = self._runs[wish.id] = _Run(self._spec, wish, service, self._update)
                REAL.spawn("running a service", self._run, run)
            self._update(serial=serial)

    def _spare_port(self) -> int:
        """Ray's workers take theirs from the other end of the node's block."""
        ports = self._spec.node.ports
        taken = {run.service.port for run in self._runs.values()}
        choices = [ports["service"], *range(ports["last_worker"], ports["first_worker"], -1)]
        return next((port for port in choices if port not in taken), choices[0])

    def _run(self, run: _Run) -> None:
        try:
            run.until_unwanted(self._cool_at)
            is_clean = run.service.await_closed_ports() and self._await_memory()
            self._cool_at = time.monotonic() + self._spec.settings.timing.pause_s(is_clean)
        finally:
            with self._changed:
                del self._runs[run.report.wish.id]
                self._utilisation.clear()  # It was that service's.
                self._update()

    def _await_memory(self) -> bool:
        if not self._spec.gpus:
            return not self._spec.has_unread_gpus
        with log.failure("wait for the GPUs' memory", OSError, HostError):
            return control.ask(self._spec.scope, control.AwaitMemory(), 30).is_back
        return False

    def _sample(self) -> None:
        while True:
            changes, percent = {}, None
            with log.failure("ask about a drain", OSError, HostError):
                changes["drain_s"] = control.ask(self._spec.scope, control.Describe()).drain_s
            runs = list(self._runs.values())
            if self._report.has_utilisation and any(run.report.wish.stage.policy for run in runs):
                with log.failure("read the GPUs", OSError, HostError):
                    percent = control.ask(self._spec.scope, control.ReadUtilisation(), 60).percent
            with self._changed:
                if percent is None:
                    self._utilisation.clear()
                else:
                    self._utilisation.append(percent)
                self._update(**changes)
            time.sleep(_SAMPLE_S)


class _Run:
    """One instance's service, through each of its attempts."""

    def __init__(
        self, spec: NodeSpec, wish: Wish, service: Service, on_change: Callable[[], None]
    ) -> None:
        self.report, self.service = ServiceReport(wish), service
        self._spec, self._on_change = spec, on_change
        self._wish: Wish | None = wish
        self._interrupted = threading.Event()  # This attempt is no longer wanted.

    def follow(self, wish: Wish | None) -> None:
        if self._wish:
            was, self._wish = self._wish, wish
            if not wish or wish.attempt != was.attempt:
                self._interrupted.set()

    def _say(self, **changes: Any) -> None:
        if self.report != (report := replace(self.report, **changes)):
            self.report = report
            self._on_change()

    def until_unwanted(self, not_before: float) -> None:
        self._interrupted.wait(max(0, not_before - time.monotonic()))
        while True:
            self._interrupted.clear()
            if not (wish := self._wish):
                return
            self.report = ServiceReport(wish)
            try:
                self._attempt(wish)
            except Exception as error:  # Or the controller would wait for it for ever.
                log.crash("running a service")
                self._say(failure=f"its holder failed ({error})")
            if self._is_node_ending():  # Many servers exit at once on a second SIGTERM.
                threading.Event().wait()
            self.service.stop()
            self._interrupted.wait()

    def _attempt(self, wish: Wish) -> None:
        service = self.service
        try:
            timeout_s = wish.stage.start_timeout_s or self._spec.settings.timing.start_timeout_s
            service.start(timeout_s, self._interrupted)
        except StartFailed as error:
            is_taken = isinstance(error, PortTaken)
            return self._say(failure=str(error), output=service.output(), is_port_taken=is_taken)
        self._say(
            address=service.address,
            secret=service.secret,
            exposed_at=service.exposed_at,
            why_fresh=service.why_fresh,
        )
        is_over = threading.Event()
        REAL.spawn("probing a service", self._probe, is_over)
        REAL.spawn("reading a service's queue", self._read_queue, is_over)
        while not (failure := service.exited()) and not self._interrupted.wait(0.05):
            continue
        is_over.set()
        if failure and not self._is_node_ending():  # That would be no failure of the service's.
            service.log(failure)
            self._say(failure=failure, output=service.output())

    def _is_node_ending(self) -> bool:
        with log.failure("ask whether the node is ending", OSError, HostError):
            return control.ask(self._spec.scope, control.Describe()).ending
        return False

    def _probe(self, is_over: threading.Event) -> None:
        answered_at = time.monotonic()
        while self.report.wish.stage.ready_path and not is_over.wait(_PROBE_S):
            lack = self.service.unready()
            answered_at = answered_at if lack else time.monotonic()
            silence = lack if lack and time.monotonic() - answered_at > _SILENCE_S else ""
            if is_over.is_set():
                return
            if bool(silence) != bool(self.report.silence):
                self.service.log(f"{lack} for {_SILENCE_S:g} s" if silence else "it is ready again")
            self._say(silence=silence, has_callers=bool(silence) and self.service.has_callers())

    def _read_queue(self, is_over: threading.Event) -> None:
        while wish := self._wish:
            queue = signals.queue_depth(wish.stage, self.service.env)
            if is_over.is_set():
                return
            self._say(queue=queue)
            is_over.wait(_SAMPLE_S)

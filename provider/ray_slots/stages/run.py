"""One instance's service in its holder, through each of its attempts."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ray_slots.model.instances import ServiceReport, Wish
from ray_slots.policy import instances
from ray_slots.protocol import control
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.stages import signals
from ray_slots.stages.service import PortTaken, Service, StartFailed
from ray_slots.stages.sleepers import Asleep, Sleepers
from ray_slots.system import log
from ray_slots.system.errors import HostError
from ray_slots.system.runtime import REAL

_QUEUE_S = 0.5
_PROBE_S = 1.0
_SILENCE_S = 5.0  # After this it gets no new requests. It may only be busy, so it is left running.


class ServiceRun:
    def __init__(
        self,
        spec: NodeSpec,
        wish: Wish,
        service: Service,
        asleep: Asleep | None,
        sleepers: Sleepers,
        on_change: Callable[[], None],
    ) -> None:
        """`asleep` is there if the service has only to be woken."""
        self.report, self.service = ServiceReport(wish), service
        self._spec, self._on_change = spec, on_change
        self._asleep, self._sleepers = asleep, sleepers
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

    def until_unwanted(self, not_before: float) -> bool:
        """Whether the service has been left asleep."""
        self._interrupted.wait(max(0, not_before - time.monotonic()))
        while True:
            self._interrupted.clear()
            if not (wish := self._wish):
                self.service.stop()  # It may have been taken from its sleep.
                return False
            self.report = ServiceReport(wish)
            try:
                self._attempt(wish)
            except Exception as error:  # Or the controller would wait for it for ever.
                log.crash("running a service")
                self._say(failure=f"its holder failed ({error})")
            if self._is_node_ending():  # Many servers exit at once on a second SIGTERM.
                threading.Event().wait()
            if self._may_sleep(wish) and self._sleepers.put_to_sleep(wish, self.service):
                return True
            self.service.stop()
            self._interrupted.wait()

    def _may_sleep(self, wish: Wish) -> bool:
        is_well = self.report.address and not (self.report.failure or self.report.silence)
        is_allowed = wish.stage.sleep_path and wish.id in self._sleepers.allowed
        return bool(is_well and is_allowed and not self._wish)

    def _wake(self, wish: Wish) -> bool:
        asleep, self._asleep = self._asleep, None
        if not asleep:
            return False
        self._sleepers.make_room(wish, self.service, asleep.released)
        return self.service.wake(self._interrupted)

    def _start(self, wish: Wish) -> None:
        timeout_s = instances.start_timeout_s(wish.stage)
        self._sleepers.make_room(wish, self.service, released=None)
        try:
            self.service.start(timeout_s, self._interrupted)
        except StartFailed:
            why = f"{wish.name} has failed to start beside it"
            if self._interrupted.is_set() or not self._sleepers.end_all(why):
                raise
            self.service.start(timeout_s, self._interrupted)

    def _attempt(self, wish: Wish) -> None:
        service = self.service
        try:
            if not (was_asleep := self._wake(wish)):
                self._start(wish)
        except StartFailed as error:
            is_taken = isinstance(error, PortTaken)
            return self._say(failure=str(error), output=service.output(), is_port_taken=is_taken)
        self._say(
            address=service.address,
            secret=service.secret,
            exposed_at=service.exposed_at,
            why_fresh=service.why_fresh,
            was_asleep=was_asleep,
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
            is_over.wait(_QUEUE_S)

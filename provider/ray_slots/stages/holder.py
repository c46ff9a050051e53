"""The actor that holds one slot's resources for the stages, and runs the services it is told to.

It decides nothing. Stages take turns in it, so a swap starts no node.
"""

from __future__ import annotations

import collections
import os
import threading
import time
from dataclasses import replace
from statistics import fmean
from typing import Any

import ray

from ray_slots.model.instances import Courier, HolderReport, Wishes
from ray_slots.protocol import control
from ray_slots.protocol.node_shell import own_spec
from ray_slots.protocol.paths import KEPT_REPLIES, host_dir
from ray_slots.stages.run import ServiceRun
from ray_slots.stages.service import Service
from ray_slots.stages.sleepers import Sleepers, await_gpu_memory
from ray_slots.system import log
from ray_slots.system.errors import HostError
from ray_slots.system.runtime import REAL

_SAMPLE_S = 0.5
_SAMPLES_AVERAGED = 10


class Holder:
    def __init__(self, holder_id: str) -> None:
        self._spec = spec = own_spec()
        log.begin(host_dir(spec.settings), f"holder of {spec.launch.slot.name}")
        self._changed = threading.Condition()
        self._runs: dict[str, ServiceRun] = {}
        self._sleepers = Sleepers(spec, self._update)
        self._cool_at = 0.0
        self._courier_port: int | None = None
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
            sleepers = self._sleepers.listed()
            self._report = replace(self._report, services=services, sleepers=sleepers, **changes)
            self._changed.notify_all()

    def report(self, known: HolderReport | None) -> HolderReport:
        """Waits a little for news, so that the controller hears of it at once."""
        with self._changed:
            self._changed.wait_for(lambda: self._report != known, 5)
            return self._report

    def want(self, serial: int, wishes: Wishes) -> None:
        """It is safe to repeat, and to arrive late."""
        with self._changed:
            if serial < self._report.serial:
                return
            wanted = {wish.id: wish for wish in wishes.services}
            self._sleepers.allowed = wishes.asleep
            for key, run in self._runs.items():
                run.follow(wanted.pop(key, None))
            for wish in wanted.values():
                asleep = self._sleepers.take(wish)
                service = (
                    asleep.service if asleep else Service(self._spec, wish, self._spare_port())
                )
                run = ServiceRun(self._spec, wish, service, asleep, self._sleepers, self._update)
                self._runs[wish.id] = run
                REAL.spawn("running a service", self._run, run)
            if self._courier_port is None and any(wish.stage.is_step for wish in wishes.services):
                self._start_courier()
            if any(sleeper.id not in wishes.asleep for sleeper in self._sleepers.listed()):
                REAL.spawn("ending sleepers", self._sleepers.tend)
            self._update(serial=serial)

    def _start_courier(self) -> None:
        from ray_slots.stages.courier import CourierServer  # Other holders do without aiohttp.

        spec, port = self._spec, self._spare_port()
        folder = os.path.join(host_dir(spec.settings), KEPT_REPLIES)
        with log.failure("start the courier", OSError):
            server = CourierServer(spec.node.ip, port, folder, self._local_address)
            self._courier_port = port
            self._update(courier=Courier(spec.launch.slot.name, server.address, server.secret))

    def _local_address(self, instance: str) -> str | None:
        run = self._runs.get(instance)
        return run.service.local_address if run and run.report.address else None

    def _spare_port(self) -> int:
        """Ray's workers take theirs from the other end of the node's block."""
        ports = self._spec.node.ports
        taken = {run.service.port for run in self._runs.values()} | self._sleepers.ports()
        choices = [ports["service"], *range(ports["last_worker"], ports["first_worker"], -1)]
        return next(
            (port for port in choices if port not in {*taken, self._courier_port}), choices[0]
        )

    def _run(self, run: ServiceRun) -> None:
        try:
            is_asleep = run.until_unwanted(self._cool_at)
            is_clean = is_asleep or (
                run.service.await_closed_ports() and await_gpu_memory(self._spec)
            )
            self._cool_at = time.monotonic() + self._spec.settings.timing.pause_s(is_clean)
        finally:
            with self._changed:
                del self._runs[run.report.wish.id]
                self._utilisation.clear()  # It was that service's.
                self._update()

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
            self._sleepers.tend()
            time.sleep(_SAMPLE_S)

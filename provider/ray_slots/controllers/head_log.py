"""What goes wrong in the autoscaler, where `ray-slots logs`, `status` and `doctor` can find it."""

from __future__ import annotations

import contextlib
import logging

from ray_slots.protocol import control
from ray_slots.protocol.node_shell import NodeSpec, own_spec
from ray_slots.ray_compat import ray_autoscaler
from ray_slots.system.errors import HostError, describe
from ray_slots.system.log import Log

# An exception that one of these logs has cost a whole round.
_LOOPS = (*ray_autoscaler.LOOP_LOGGERS, "ray_slots.controllers.loop")


class _Handler(logging.Handler):
    def __init__(self, spec: NodeSpec) -> None:
        super().__init__()
        self._scope = spec.scope
        self._log = Log(spec.log_path, "autoscaler")

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.ERROR or record.name.startswith("ray_slots"):
            self._log.note(self.format(record))
        if record.name in _LOOPS and record.exc_info and record.exc_info[1]:
            with contextlib.suppress(OSError, HostError):  # The log has it all the same.
                error = describe(record.exc_info[1])
                control.ask(self._scope, control.AutoscalerFailed(error), 0.5)


def attach() -> None:
    handler = _Handler(own_spec())
    for name in ("ray_slots", "ray.autoscaler"):
        logging.getLogger(name).addHandler(handler)

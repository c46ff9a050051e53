"""Writes down what the next `ray up` needs to know."""

from __future__ import annotations

import json

from ray_slots.controllers.context import Context
from ray_slots.protocol import paths
from ray_slots.protocol.codec import encode
from ray_slots.protocol.plan import View


class ViewController:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._written: View | None = None

    def step(self) -> None:
        view = View(cleaned=tuple(filter(self._is_done_with, sorted(self._context.cleaned))))
        if view != self._written:
            self._context.write(paths.VIEW_FILE, json.dumps(encode(view)))
            self._written = view

    def _is_done_with(self, host: str) -> bool:
        power = self._context.fleet.power.get(host)
        return power is None or power.vm.is_off

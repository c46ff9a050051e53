"""The plan: all that `ray up` tells the head. It lives in the head host's private folder."""

from __future__ import annotations

import contextlib
import json
from dataclasses import dataclass, field
from typing import Any

from ray_slots.model.demand import Limits
from ray_slots.model.hardware import Facts
from ray_slots.model.hops import Hop
from ray_slots.model.spec import FleetSpec, HostSpec
from ray_slots.protocol import records
from ray_slots.protocol.codec import decode
from ray_slots.system.errors import HostError

PLAN_KEY = "_plan"  # In the autoscaler's `provider` block, in place of the fleet.


@dataclass(frozen=True)
class Plan:
    fleet: FleetSpec
    facts: dict[str, Facts]
    routes: dict[str, tuple[Hop, ...]]  # Each host's SSH hops, under their name in format 1.
    ray: dict[str, Any]  # The cluster file without `provider` and `auth`, its types complete.
    epoch: str  # New each time that Ray starts on the head. Workers of another cannot rejoin.
    head_ip: str
    head_port: int
    ray_version: str
    v1: bool = False
    token_auth: bool = False
    mounts_version: str = ""
    written_resources: dict[str, Any] = field(default_factory=dict)
    written_limits: dict[str, int] = field(default_factory=dict)  # Before the cap at the slots.
    retired: tuple[HostSpec, ...] = ()
    speedups: tuple[str, ...] = ()  # Those that the file allows, and that suit the head's Ray.
    edition: str = ""  # New at each `ray up`.
    content: str = ""  # New at each `ray up` that changes anything.

    @property
    def types(self) -> dict[str, dict[str, Any]]:
        every = self.ray["available_node_types"]
        return {name: entry for name, entry in every.items() if name != self.ray["head_node_type"]}

    @property
    def limits(self) -> Limits:
        least = {name: entry.get("min_workers", 0) for name, entry in self.types.items()}
        most = {name: entry["max_workers"] for name, entry in self.types.items()}
        return Limits(least, most, self.ray["max_workers"])

    @property
    def synced_paths(self) -> list[str]:
        return [*self.ray["file_mounts"], *self.ray["cluster_synced_files"]]


@dataclass(frozen=True)
class View:
    """What the autoscaler tells the next `ray up`."""

    cleaned: tuple[str, ...] = ()  # Retired hosts with nothing left on them.


def read(path: str) -> Plan:
    with contextlib.suppress(records.Damaged):  # Said below.
        if plan := records.load(Plan, path):
            return plan
    raise HostError(f"the cluster's plan, {path}, is missing or damaged; run `ray up` again")


def read_view(text: str) -> View:
    try:
        return decode(View, json.loads(text))
    except ValueError:  # It has yet to be written, or is damaged. Its writer will replace it.
        return View()

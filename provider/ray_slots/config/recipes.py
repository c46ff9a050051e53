"""How each worker joins the cluster, worked out from the plan."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
from dataclasses import dataclass
from typing import NamedTuple

from ray_slots.config import node_types, shell
from ray_slots.model.containers import Order
from ray_slots.model.nodes import HEAD, Recipe, Slot, node_number
from ray_slots.model.preloads import RAY_ALONE, Preload
from ray_slots.protocol.codec import digest
from ray_slots.protocol.plan import Plan
from ray_slots.ray_compat import adaptations, variables
from ray_slots.system import envvars

_SHARES = ("CPU", "GPU", "memory", "object_store_memory")  # A node gets its slot's real ones.


class _Setup(NamedTuple):
    commands: list[str]
    key: str  # The name of having run them.
    shared_with_head: int = 0


def _common(one: list[str], other: list[str]) -> int:
    """How many commands the two lists begin with alike."""
    return sum(1 for _ in itertools.takewhile(bool, map(operator.eq, one, other)))


@dataclass(frozen=True)
class Recipes:
    plan: Plan
    token: str | None

    @property
    def warm_limit(self) -> int:
        trusted = adaptations.WARM_NODES.name in self.plan.speedups
        trusted = trusted and shell.safe_to_warm(self.plan.ray["worker_start_ray_commands"])
        cache = self.plan.fleet.hosts[self.plan.fleet.head].settings.cache
        return self.plan.fleet.warm_slots_per_host if trusted and cache else 0

    @property
    def _heads_temp_dir(self) -> str:
        return shell.flag(self.plan.ray["head_start_ray_commands"], "--temp-dir") or ""

    @property
    def _written_cpus(self) -> int:
        """A number that only the shell knows, such as `$(nproc)`, may be the whole host."""
        written = shell.flag(self.plan.ray["worker_start_ray_commands"], "--num-cpus") or "0"
        return int(written) if written.isdecimal() else sys.maxsize

    def order(self, node_type: str) -> Order | None:
        containers = self.plan.fleet.containers
        if not containers:
            return None
        wanted, files = tuple(dict.fromkeys(containers.values())), tuple(self.plan.synced_paths)
        return Order(containers[node_type], self.plan.edition, wanted, files)

    def awaited_setups(self, host: str, node_type: str) -> set[str]:
        """The keys of the setups that have to have run before a slot can be warm."""
        on_host, inside = self._setups(host, node_type)
        return {each.key for each in (on_host, inside) if each.commands[each.shared_with_head :]}

    def _setups(self, host: str, node_type: str) -> tuple[_Setup, _Setup]:
        """What runs before the container starts, and what runs where Ray does."""
        ray, fleet = self.plan.ray, self.plan.fleet
        entry, settings = self.plan.types[node_type], fleet.hosts[host].settings
        first = entry.get("initialization_commands", ray["initialization_commands"])
        second = entry.get("worker_setup_commands", ray["worker_setup_commands"])
        heads_first, heads_second = ray["initialization_commands"], ray["head_setup_commands"]
        if host != fleet.head:  # Otherwise `ray up` has just run these on the same disk.
            heads_first, heads_second = [], []
        given = self.plan.mounts_version, settings.activate, settings.env
        if not (container := fleet.containers.get(node_type)):
            both = [*first, *second]
            both = both[_common(both, [*heads_first, *heads_second]) :]
            return _Setup([], ""), _Setup(both, digest(both, *given))
        first = first[_common(first, heads_first) :]
        shared = _common(second, heads_second) if container == fleet.containers[HEAD] else 0
        on_host = _Setup(first, digest(first, *given))
        return on_host, _Setup(second, digest(second, *given, container), shared)

    def alike(self, slot: Slot, node_type: str) -> list[str]:
        """The slot's types that a warm node of this one can still take, with this one."""

        def start_of(each: str) -> object:
            written = self.plan.written_resources.get(each, {})
            shares = [written.get(name) for name in _SHARES]
            return self._setups(slot.host, each), self.plan.fleet.containers.get(each), shares

        allowed = len(slot.types) > 1 and adaptations.RETYPING.name in self.plan.speedups
        if not (allowed and shell.safe_to_retype(self.plan.ray["worker_start_ray_commands"])):
            return [node_type]
        known = (each for each in slot.types if each in self.plan.types)
        return [each for each in known if start_of(each) == start_of(node_type)]

    @functools.cached_property
    def _preloads(self) -> dict[str, Preload]:
        """By type. Those that list no module share one, if their slots are kept warm at all."""
        plan, fleet, found = self.plan, self.plan.fleet, {}
        environments = [
            (host.settings, [group.env for group in host.groups]) for host in fleet.hosts.values()
        ]
        start = plan.ray["worker_start_ray_commands"]
        given = digest(plan.epoch, plan.speedups, environments, start)
        for name in plan.types if adaptations.PRELOAD.name in plan.speedups else ():
            container = fleet.containers.get(name)
            if modules := fleet.preload.get(name):
                stage = fleet.stages.get(name)
                folders = (stage.workdir, "~") if stage and stage.workdir else ("~",)
                version = digest(given, container, plan.mounts_version)
                found[name] = Preload(name, version, modules, folders)
            elif self.warm_limit and adaptations.PRELOAD_RAY.name in plan.speedups:
                suffix = f"-{digest(container)[:8]}" if container else ""
                found[name] = Preload(RAY_ALONE + suffix, given)
        return found

    def version(self, slot: Slot, node_type: str) -> str:
        fleet = self.plan.fleet
        settings = fleet.hosts[slot.host].settings
        environment = {**settings.env, **slot.env}, settings.activate
        return digest(environment, self.plan.mounts_version, fleet.containers.get(node_type))

    def recipe(self, slot: Slot, node_type: str, node_id: str) -> Recipe:
        entry = self.plan.types[node_type]
        on_host, setup = self._setups(slot.host, node_type)
        resources = {k: v for k, v in entry["resources"].items() if k not in _SHARES}
        resources.update(self.plan.written_resources.get(node_type, {}))
        env = variables.identity(node_id, node_type)
        env["RAY_AUTH_MODE"] = "token" if self.token else "disabled"
        env[envvars.SPEEDUPS] = ",".join(self.plan.speedups)
        if self.plan.v1:
            resources[variables.V1_NODE_RESOURCE] = node_number(node_id)
        labels = {**node_types.labels(slot, node_type), **entry["labels"]}
        return Recipe(
            self.plan.epoch,
            self.plan.head_ip,
            self.plan.head_port,
            self.token,
            tuple(map(shell.scoped, setup.commands)),
            setup.key,
            tuple(map(shell.scoped, self.plan.ray["worker_start_ray_commands"])),
            env,
            resources,
            labels,
            self._heads_temp_dir,
            math.ceil(resources.get("CPU", self._written_cpus)),
            tuple(map(shell.scoped, on_host.commands)),
            on_host.key,
            setup.shared_with_head,
            {t: self._preloads[t] for t in self.alike(slot, node_type) if t in self._preloads},
            tuple(sorted({each.name for each in self._preloads.values()})),
            self.version(slot, node_type),
        )

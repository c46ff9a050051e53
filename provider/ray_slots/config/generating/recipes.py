"""How each worker joins the cluster, worked out from the plan."""

from __future__ import annotations

import functools
import itertools
import math
import operator
import sys
from dataclasses import dataclass, replace

from ray_slots.config.commands import services, shell
from ray_slots.config.reading import node_types
from ray_slots.model.containers import ContainerOrder
from ray_slots.model.nodes import (
    HEAD,
    VERSION_LABEL,
    HeadRun,
    Offer,
    Preloading,
    Recipe,
    Setup,
    Slot,
    node_number,
)
from ray_slots.model.placing import NodeKind, SlotFacts
from ray_slots.model.preloads import Invocation, Preload, PreloadKind
from ray_slots.policy import health
from ray_slots.protocol.codec import digest
from ray_slots.protocol.plan import Plan
from ray_slots.ray_compat import adaptations, ray_autoscaler, variables
from ray_slots.ray_compat.adaptations import Adaptation
from ray_slots.system import envvars

_SHARES = ("CPU", "GPU", "memory", "object_store_memory")  # A node gets its slot's real ones.


def _setup(commands: list[str], given: tuple[object, ...], shared_with_head: int = 0) -> Setup:
    return Setup(tuple(map(shell.scoped, commands)), digest(commands, *given), shared_with_head)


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

    @functools.cached_property
    def _flagged_shares(self) -> set[str]:
        flags = {"CPU": "--num-cpus", "memory": "--memory"}
        commands = self.plan.ray["worker_start_ray_commands"]
        return {name for name, flag in flags.items() if shell.flag(commands, flag)}

    def stated_shares(self, node_type: str) -> set[str]:
        """Those of CPU and memory that its nodes advertise whatever their slot has."""
        written = self.plan.written_resources.get(node_type, {})
        return self._flagged_shares | {"CPU", "memory"}.intersection(written)

    @functools.cached_property
    def _is_policy_followed(self) -> bool:
        return ray_autoscaler.can_follow_a_policy(self.plan.v1)

    def gives_way_to_groups(self, node_type: str) -> bool:
        """Whether the scheduler can replace its idle nodes. If not, a group has to use them."""
        return self._is_policy_followed and not self.plan.limits.least.get(node_type)

    def order(self, node_type: str) -> ContainerOrder | None:
        containers = self.plan.fleet.containers
        if not containers:
            return None
        wanted, files = tuple(dict.fromkeys(containers.values())), tuple(self.plan.synced_paths)
        return ContainerOrder(containers[node_type], self.plan.edition, wanted, files)

    def awaited_setups(self, host: str, node_type: str) -> set[str]:
        """The keys of the setups that have to have run before a slot can be warm."""
        on_host, inside = self._setups(host, node_type)
        return {
            setup_list.key
            for setup_list in (on_host, inside)
            if setup_list.commands[setup_list.shared_with_head :]
        }

    def _setups(self, host: str, node_type: str) -> tuple[Setup, Setup]:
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
            return Setup(), _setup(both, given)
        first = first[_common(first, heads_first) :]
        shared = _common(second, heads_second) if container == fleet.containers[HEAD] else 0
        return _setup(first, given), _setup(second, (*given, container), shared)

    def alike(self, slot: Slot, node_type: str) -> list[str]:
        """The slot's types that a warm node of this one can still take, with this one."""

        def start_of(other_type: str) -> object:
            written = self.plan.written_resources.get(other_type, {})
            shares = [written.get(name) for name in _SHARES]
            return (
                self._setups(slot.host, other_type),
                self.plan.fleet.containers.get(other_type),
                shares,
            )

        allowed = len(slot.types) > 1 and adaptations.RETYPING.name in self.plan.speedups
        if not (allowed and shell.safe_to_retype(self.plan.ray["worker_start_ray_commands"])):
            return [node_type]
        known = (other_type for other_type in slot.types if other_type in self.plan.types)
        return [other_type for other_type in known if start_of(other_type) == start_of(node_type)]

    @functools.cached_property
    def _preloads_version(self) -> str:
        plan = self.plan
        hosts = plan.fleet.hosts.values()
        environments = [(host.settings, [group.env for group in host.groups]) for host in hosts]
        start = plan.ray["worker_start_ray_commands"]
        return digest(plan.epoch, plan.speedups, environments, start)

    def _shared_preload(
        self, kind: PreloadKind, speedup: Adaptation, node_type: str
    ) -> Preload | None:
        """One for each image, if slots are kept warm at all."""
        if not (self.warm_limit and speedup.name in self.plan.speedups):
            return None
        container = self.plan.fleet.containers.get(node_type)
        suffix = f"-{digest(container)[:8]}" if container else ""
        return Preload(f"_{kind.value}{suffix}", self._preloads_version, kind=kind)

    @functools.cached_property
    def _modules_preloads(self) -> list[Preload]:
        plan, fleet, found = self.plan, self.plan.fleet, []
        for name, modules in (
            fleet.preload.items() if adaptations.PRELOAD.name in plan.speedups else ()
        ):
            # A type's preload serves its stages too, so it is made for the first that has no other.
            users = (
                s for n, s in fleet.stages.items() if s.slot_type == name and n not in fleet.preload
            )
            service = Invocation()
            if stage := fleet.stages.get(name) or next(users, None):
                service = services.invocation(stage.command, stage.workdir)
                env = {**envvars.of_route(stage.route), **stage.env, **service.env}
                service = replace(service, env=env)
            found.append(Preload(name, plan.content, modules, fleet.preload_type(name), service))
        return found

    @functools.cached_property
    def _rays_preloads(self) -> dict[str, tuple[Preload | None, Preload | None]]:
        """By type: that of Ray's workers, and that of Ray's agents."""
        return {
            other_type: (
                self._shared_preload(PreloadKind.RAY, adaptations.PRELOAD_RAY, other_type),
                self._shared_preload(PreloadKind.AGENTS, adaptations.PRELOAD_AGENTS, other_type),
            )
            for other_type in self.plan.types
        }

    def _preloading(self, slot: Slot, node_type: str) -> Preloading:
        alike = self.alike(slot, node_type)
        modules = tuple(preload for preload in self._modules_preloads if preload.type in alike)
        every = [*self._modules_preloads, *itertools.chain(*self._rays_preloads.values())]
        names = tuple(sorted({preload.name for preload in every if preload}))
        return Preloading(modules, *self._rays_preloads[node_type], names)

    def version(self, slot: Slot, node_type: str) -> str:
        fleet = self.plan.fleet
        settings = fleet.hosts[slot.host].settings
        environment = {**settings.env, **slot.env}, settings.activate
        return digest(environment, self.plan.mounts_version, fleet.containers.get(node_type))

    def for_stages(self, slot: Slot) -> SlotFacts:
        facts = self.plan.facts.get(slot.host)
        gpus = [health.find_gpu(facts.gpus if facts else (), name) for name in slot.gpus]
        kinds = {name: self._kind(slot, name) for name in slot.types if name in self.plan.types}
        return SlotFacts(slot.name, kinds, sum(gpu.memory_total or 0 for gpu in gpus if gpu))

    def _kind(self, slot: Slot, node_type: str) -> NodeKind:
        plan = self.plan
        alike = tuple(self.alike(slot, node_type))
        # A node counts against its own type's `max_workers`, so none may have a lower one.
        lowest_limit = min((plan.written_limits.get(other, 0) for other in alike), default=0)
        return NodeKind(
            version=self.version(slot, node_type),
            gpus=plan.types[node_type]["resources"].get("GPU", 0),
            alike=alike if lowest_limit >= plan.ray["max_workers"] else (),
        )

    def _offer(self, slot: Slot, node_type: str, node_id: str) -> Offer:
        entry = self.plan.types[node_type]
        resources = {k: v for k, v in entry["resources"].items() if k not in _SHARES}
        resources.update(self.plan.written_resources.get(node_type, {}))
        labels = {**node_types.labels(slot, node_type), **entry["labels"]}
        labels[VERSION_LABEL] = self.version(slot, node_type)
        if self.gives_way_to_groups(node_type):
            labels.update(slot.narrow_label(slot.shape))
        if slot.borrowed_type:
            resources = node_types.hosts_shares(slot)
            labels = node_types.labels(slot, node_type)
        if self.plan.v1:
            resources[variables.V1_NODE_RESOURCE] = node_number(node_id)
        return Offer(resources, labels, math.ceil(resources.get("CPU", self._written_cpus)))

    def recipe(self, slot: Slot, node_type: str, node_id: str) -> Recipe:
        plan = self.plan
        on_host, setup = self._setups(slot.host, node_type)
        env = variables.identity(node_id, node_type)
        env["RAY_AUTH_MODE"] = "token" if self.token else "disabled"
        env[envvars.SPEEDUPS] = ",".join(plan.speedups)
        return Recipe(
            HeadRun(plan.epoch, plan.head_ip, plan.head_port, self.token, self._heads_temp_dir),
            start=tuple(map(shell.scoped, plan.ray["worker_start_ray_commands"])),
            env=env,
            setup=setup,
            host_setup=on_host,
            offer=self._offer(slot, node_type, node_id),
            preloading=self._preloading(slot, node_type),
            version=self.version(slot, node_type),
        )

"""The `provider` block as a `FleetSpec`, or all of its mistakes."""

from __future__ import annotations

import collections
from dataclasses import replace
from typing import Any

from ray_slots.config.commands import shell
from ray_slots.config.reading import pipelines, schema, slot_groups, slots, stages, values
from ray_slots.config.reading.schema import checked, choose
from ray_slots.errors import ConfigError
from ray_slots.model.containers import Container
from ray_slots.model.hardware import VISIBLE_GPUS, Tolerance
from ray_slots.model.spec import (
    WIDTH_WORDS,
    Cloud,
    FleetSpec,
    HostSettings,
    HostSpec,
    Login,
    SlotGroup,
    Timing,
    Vm,
)

AUTH_KEY = "_auth"  # Ray gives a provider only its own block, so bootstrapping puts `auth` in it.
# Bootstrapping also leaves these there, for the parts of `ray up` that Ray does not cache.
WRITTEN_KEY = "_written_types"
MOUNTS_KEY = "_mount_sources"
PORTS_KEY = "_head_ports"
CONTAINERS_KEY = "_containers"
_NOT_THE_USERS = (
    AUTH_KEY,
    WRITTEN_KEY,
    MOUNTS_KEY,
    PORTS_KEY,
    CONTAINERS_KEY,
    "_config_cache_path",
)
_THIS_MACHINE = ("localhost", "127.0.0.1", "::1")


def parse(provider: Any, cluster: Any, auth: Any = None) -> FleetSpec:
    mistakes: list[str] = []
    fleet = read(provider, cluster, auth, mistakes)
    if mistakes:
        raise ConfigError(mistakes)
    return fleet


def read(provider: Any, cluster: Any, auth: Any, mistakes: list[str]) -> FleetSpec:
    """As much of the fleet as makes sense. What does not is added to `mistakes`."""
    cluster = checked(values.name, cluster, "cluster_name", mistakes)
    containers = {}
    if isinstance(provider, dict):
        containers = {k: Container(**v) for k, v in provider.get(CONTAINERS_KEY, {}).items()}
        auth = auth or provider.get(AUTH_KEY)
        provider = {key: value for key, value in provider.items() if key not in _NOT_THE_USERS}
    auth = dict(auth) if isinstance(auth, dict) else {}
    for key, parser in (("ssh_user", values.login_name), ("ssh_private_key", values.expanded)):
        if auth.get(key):
            auth[key] = checked(parser, auth[key], f"auth.{key}", mistakes)
    block = schema.read(schema.ProviderBlock, provider, "provider", mistakes)
    hosts: dict[str, HostSpec] = {}
    total = 0
    before = len(mistakes)
    for key, raw in (block.hosts or {}).items():
        path = f"provider.hosts.{key}"
        name = checked(values.name, key, path, mistakes) or str(key)
        if name in hosts:
            mistakes.append(f"{path}: given twice; keep one")
        hosts[name] = _host(block, cluster, name, raw, auth, mistakes)
        groups = hosts[name].groups
        total += sum(g.count for g in groups) + len({r for g in groups for r in g.gpus or ()})
        if total > values.MOST_SLOTS:
            raise ConfigError([f"{path}: the fleet passes the limit of {values.MOST_SLOTS} GPUs"])
    hosts = _one_spelling_per_type(hosts)
    cloud = _cloud(block, mistakes)
    warm, speedups_off = block.warm_slots_per_host, block.speedups_off
    fleet = FleetSpec(cluster, "", hosts, {}, cloud, warm, speedups_off, containers)
    if not fleet.types and block.hosts is not None and len(mistakes) == before:
        mistakes.append("provider.hosts: no host has a slot; add `slots: [{gpus: 0, types: gpu0}]`")
    head = choose(block.head, hosts, "provider.head", "host", mistakes) if block.head else None
    found = stages.read(block, fleet.types, pipelines.steps(block), mistakes)
    fleet = replace(
        fleet,
        head=head or next(iter(hosts), ""),
        stages=found,
        pipelines=pipelines.read(block, found, mistakes),
        share=block.share,
        http=stages.read_http(block, mistakes),
        preload=_preload(block, [*dict.fromkeys([*fleet.types, *found])], mistakes),
    )
    _check_across_hosts(fleet, mistakes)
    return fleet


def _host(
    provider: schema.ProviderBlock,
    cluster: str,
    name: str,
    raw: Any,
    auth: dict[str, Any],
    mistakes: list[str],
) -> HostSpec:
    path = f"provider.hosts.{name}"
    block = schema.read(schema.HostBlock, raw, path, mistakes)

    def inherited(key: str) -> Any:
        return getattr(block if key in block.model_fields_set else provider, key)

    vm = None
    if block.gce is not None:
        vm = Vm(**dict(schema.read(schema.VmBlock, block.gce, f"{path}.gce", mistakes)))
    settings = HostSettings(
        cluster,
        name,
        inherited("state_dir"),
        inherited("check_gpus"),
        provider.cache_stopped_nodes,
        first_port=inherited("ports")[0],
        last_port=inherited("ports")[1],
        activate=inherited("activate"),
        env={**provider.env, **block.env},
        timing=Timing(
            provider.reuse_cooldown_s,
            provider.terminate_grace_s,
            provider.start_timeout_s,
            provider.unreachable_timeout_s,
            "reuse_cooldown_s" in provider.model_fields_set,
        ),
        on_gce=vm is not None,
        temp_dir=inherited("temp_dir"),
        tolerance=Tolerance(
            provider.ignore_processes + block.ignore_processes,
            inherited("idle_gpu_memory"),
            provider.ignore_xids + block.ignore_xids,
        ),
        preload_memory=inherited("preload_memory"),
    )
    if problem := shell.ray_in_activate(settings.activate):
        where = path if "activate" in block.model_fields_set else "provider"
        mistakes.append(f"{where}.activate: {problem}")
    groups = slot_groups.read(block.slots, settings, path, mistakes)
    # A VM's GPUs are read all the same: it must not be stopped under someone else's work.
    if groups and not vm and not any(group.width for group in groups):
        settings = replace(settings, check_gpus=False)
    return HostSpec(settings, _login(block, name, auth, mistakes), groups, block.node_ip, vm)


def _login(
    block: schema.HostBlock, name: str, auth: dict[str, Any], mistakes: list[str]
) -> Login | None:
    path = f"provider.hosts.{name}"
    user, address, port = block.address or (None, "" if block.gce is not None else name, None)
    if address.lower() in _THIS_MACHINE and block.ssh is None and not (user or port):
        return None
    ssh = schema.read(schema.SshBlock, block.ssh, f"{path}.ssh", mistakes)
    for key, inline in (("user", user), ("port", port)):
        if inline and getattr(ssh, key) not in ("", 0, inline):
            mistakes.append(f"{path}.ssh.{key}: `address` says {inline}; keep one of the two")
    return Login(
        address,
        ssh.user or user or str(auth.get("ssh_user") or "").strip(),
        ssh.port or port or 0,
        ssh.key or str(auth.get("ssh_private_key") or "").strip(),
        ssh.jump,
        "" if ssh.jump else str(auth.get("ssh_proxy_command") or ""),
        ssh.client,
    )


def _one_spelling_per_type(hosts: dict[str, HostSpec]) -> dict[str, HostSpec]:
    """`Encoder` and `encoder` are one type: lower case if that occurs, else as first written."""
    spelling: dict[str, str] = {}
    for name in (t for host in hosts.values() for group in host.groups for t in group.types):
        if name == name.lower() or name.lower() not in spelling:
            spelling[name.lower()] = name

    def respelled(group: SlotGroup) -> SlotGroup:
        return replace(group, types=tuple(dict.fromkeys(spelling[t.lower()] for t in group.types)))

    return {
        name: replace(host, groups=tuple(map(respelled, host.groups)))
        for name, host in hosts.items()
    }


def _cloud(block: schema.ProviderBlock, mistakes: list[str]) -> Cloud:
    given = schema.read(schema.CloudBlock, block.gce, "provider.gce", mistakes)
    cloud = Cloud(**dict(given), use_internal_ips=block.use_internal_ips)
    if block.gcp_credentials is None:
        return cloud
    path = "provider.gcp_credentials"
    secret = schema.read(schema.CredentialsBlock, block.gcp_credentials, path, mistakes)
    return replace(cloud, credentials_type=secret.type, credentials=secret.credentials)


def _preload(
    block: schema.ProviderBlock, types: list[str], mistakes: list[str]
) -> dict[str, tuple[str, ...]]:
    modules: dict[str, tuple[str, ...]] = {}
    for key, raw in block.preload.items():
        path = f"provider.preload.{key}"
        names = checked(values.modules, raw, path, mistakes)
        node_type = choose(key, types, path, "type", mistakes)
        if node_type in modules:
            mistakes.append(f"{path}: given twice; keep one")
        elif node_type and names:
            modules[node_type] = tuple(names)
    if modules and not block.cache_stopped_nodes:
        mistakes.append(
            "provider.preload: `cache_stopped_nodes: false` keeps nothing on a host between nodes;"
            " remove one of the two"
        )
    return modules


def _check_across_hosts(fleet: FleetSpec, mistakes: list[str]) -> None:
    widths: dict[str, SlotGroup] = {}
    vms: dict[Vm, str] = {}
    by_host = slots.fleet_slots(fleet, {}) if fleet.stages else {}
    for name, host in fleet.hosts.items():
        path = f"provider.hosts.{name}"
        for group in host.groups:
            for node_type in group.types:
                first = widths.setdefault(node_type, group)
                if first.width != group.width:
                    key = "gpus_per_slot" if first.width and group.width else "types"
                    words = (word for word, number in WIDTH_WORDS.items() if number == first.width)
                    width = next(words, first.width)
                    mistakes.append(
                        f"{group.path}.{key}: `{node_type}` has {width} GPUs a slot in"
                        f" {first.path}; the slots of a type have equal GPU counts"
                    )
        mistakes += _gpus_in_env(fleet, host)
        if host.login is None and fleet.hosts[fleet.head].login is not None:
            mistakes.append(
                f"{path}.address: the head, on {fleet.head}, cannot reach this machine as"
                " localhost; give its real address, or make it the head"
            )
        if host.vm and vms.setdefault(host.vm, name) != name:
            mistakes.append(f"{path}.gce: {vms[host.vm]} is the same VM; make them one host")
        mistakes += slots.port_clashes(host, by_host.get(name, []))[:5]
    mistakes += stages.door_clashes(fleet, by_host.get(fleet.head, []))
    kept: collections.Counter[str] = collections.Counter()  # In thousandths of a slot, by type.
    for name, stage in fleet.stages.items():
        node_type, least = stage.slot_type, stage.policy.min if stage.policy else 0
        count = sum(node_type in slot.types for host in by_host.values() for slot in host)
        kept[node_type] += 0 if stage.gpu_bytes else least * int(1000 * stage.gpu_share)
        is_short = least > count or (least and kept[node_type] > 1000 * count)
        if node_type in widths and widths[node_type].takes_any:
            mistakes.append(
                f"provider.stages.{name}: the slots of `{node_type}` have no fixed size, which a"
                " stage needs; give it a type whose `gpus_per_slot` is a number"
            )
        elif is_short and not uncounted(fleet, node_type):
            path = f"provider.stages.{name}.scale.min"
            mistakes.append(f"{path}: the type has only {count} slots; lower it or add slots")


def _gpus_in_env(fleet: FleetSpec, host: HostSpec) -> list[str]:
    """Only the head takes this variable from `env`."""
    places = [group.path for group in host.groups if VISIBLE_GPUS in group.env]
    if host.settings.env.get(VISIBLE_GPUS) != fleet.hosts[fleet.head].settings.env.get(
        VISIBLE_GPUS
    ):
        places += [f"provider.hosts.{host.name}"] if VISIBLE_GPUS in host.settings.env else []
    return [
        f"{place}.env: {VISIBLE_GPUS} is set for each node from its slot; remove it"
        for place in places
    ]


def uncounted(fleet: FleetSpec, node_type: str) -> bool:
    """Whether only a host can tell how many slots the type has."""
    groups = (group for host in fleet.hosts.values() for group in host.groups)
    return any(group.gpus is None and node_type in group.types for group in groups)

"""A whole cluster file: Ray's keys checked together with ours, and what Ray needs filled in."""

from __future__ import annotations

import copy
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import jsonschema

from ray_slots.config.commands import shell
from ray_slots.config.reading import containers, node_types, schema, slots, values
from ray_slots.config.reading import fleet as fleet_config
from ray_slots.config.reading.offers import offers_of
from ray_slots.errors import ConfigError
from ray_slots.model.hardware import Facts
from ray_slots.model.nodes import HEAD, HEAD_PORTS
from ray_slots.model.spec import FleetSpec
from ray_slots.policy.scheduling import scheduler
from ray_slots.protocol.codec import encode
from ray_slots.ray_compat import installed

MODULE = "ray_slots.StaticSlotNodeProvider"
SETUP_KEYS = ("setup_commands", "head_setup_commands", "worker_setup_commands")
START_KEYS = ("head_start_ray_commands", "worker_start_ray_commands")
COMMAND_KEYS = (*SETUP_KEYS, "initialization_commands", *START_KEYS)
OLDER_KEYS = ("head_node", "worker_nodes")
_PORT_FLAGS = {
    "gcs": "--port",
    "dashboard": "--dashboard-port",
    "client": "--ray-client-server-port",
}
_RAISE_LIMIT = 'ulimit -n "$(ulimit -Hn)" 2>/dev/null; '
_DEFAULTS: dict[str, Any] = {
    "auth": {},
    "file_mounts": {},
    "cluster_synced_files": [],
    "initialization_commands": [],
    "rsync_exclude": [],
    "rsync_filter": [],
    "idle_timeout_minutes": 5,
    "head_start_ray_commands": [
        f"{_RAISE_LIMIT}ray start --head --autoscaling-config=~/ray_bootstrap_config.yaml"
    ],
    "worker_start_ray_commands": [f"{_RAISE_LIMIT}ray start"],
}


@dataclass(frozen=True)
class Cluster:
    fleet: FleetSpec
    config: dict[str, Any]  # Complete, as Ray's launcher wants it.
    min_workers: int = 0  # Ray's older, top-level key.


def complete(written: dict[str, Any], mistakes: list[str] | None = None) -> Cluster:
    """Raises ConfigError with every mistake, after any that the caller has found."""
    mistakes = list(mistakes or ())
    config = {key: value for key, value in written.items() if value is not None}
    provider = config.get("provider")
    fleet = fleet_config.read(provider, config.get("cluster_name"), config.get("auth"), mistakes)
    for key in OLDER_KEYS:
        if config.pop(key, None):
            mistakes.append(
                f"{key}: describes VMs for Ray to create, which slots are not; remove it"
            )
    if isinstance(docker := config.get("docker"), dict):  # A list may be all comments.
        config["docker"] = {key: value for key, value in docker.items() if value is not None}
    least = config.pop("min_workers", 0)
    head_type = str(config.get("head_node_type", HEAD))
    given = config.pop("available_node_types", {})
    if head_type in installed.PLACEHOLDER_TYPES and not _is_written(given, head_type):
        head_type = HEAD
    config = _without_invalid({**config, "provider": {"type": "external"}}, mistakes)
    most = config.get("max_workers", values.MOST_SLOTS)
    types = _written_types(given, fleet, head_type, mistakes)
    was_completed = isinstance(provider, dict) and fleet_config.WRITTEN_KEY in provider
    if not was_completed:
        mistakes += _stated_gpus(types, fleet)
    # Ray does not get these: `ray down` would stop any container of that name, whoever made it.
    by_type = {name: block for name, entry in types.items() if (block := entry.pop("docker", {}))}
    if "docker" in config or (by_type and "docker" not in written):
        found = containers.read(config.pop("docker", {}), by_type, fleet.types, mistakes)
        fleet = replace(fleet, containers=found)
    if problem := _apply_min_workers(least, fleet, types):
        mistakes.append(f"min_workers: {problem}")
    config["head_node_type"], config["cluster_name"] = head_type, fleet.cluster
    config["available_node_types"] = node_types.derive(
        fleet, {}, types, {**config, "max_workers": most}
    )
    mistakes += count_mistakes(config["available_node_types"], most, least)
    if not (mistakes or any(host.counts_gpus for host in fleet.hosts.values())):
        mistakes += clashing_minimums(fleet, {}, config["available_node_types"])
    _check_commands({**config, "available_node_types": types}, mistakes)
    if mistakes:
        raise ConfigError(mistakes)
    assert isinstance(provider, dict)
    # Ray's schema wants these in their strict forms, and no empty key.
    provider = {str(k).strip().lower(): v for k, v in provider.items() if v is not None}
    provider.update(
        cache_stopped_nodes=fleet.hosts[fleet.head].settings.cache,
        use_internal_ips=fleet.cloud.use_internal_ips,
    )
    config["provider"] = {
        **provider,
        fleet_config.AUTH_KEY: config["auth"],
        fleet_config.WRITTEN_KEY: types,
        fleet_config.MOUNTS_KEY: dict(config["file_mounts"]),
        fleet_config.PORTS_KEY: _head_ports(config["head_start_ray_commands"]),
    }
    if fleet.containers:
        config["provider"][fleet_config.CONTAINERS_KEY] = encode(fleet.containers)
    return Cluster(fleet, config, least)


def _head_ports(start_commands: list[str]) -> dict[str, int]:
    given = {role: shell.flag(start_commands, flag) or "" for role, flag in _PORT_FLAGS.items()}
    return {**HEAD_PORTS, **{role: int(port) for role, port in given.items() if port.isdigit()}}


def missing_files(provider: dict[str, Any], fleet: FleetSpec) -> list[str]:
    """Files that `ray up` needs on this machine. No other command does."""
    mounts = provider.get(fleet_config.MOUNTS_KEY, {})
    needed = {f"file_mounts.{target}": path for target, path in mounts.items()}
    for name, host in fleet.hosts.items():
        if host.login and host.login.key:
            shared = provider.get(fleet_config.AUTH_KEY, {}).get("ssh_private_key") or ""
            is_shared = host.login.key == values.expanded(shared)
            where = "auth.ssh_private_key" if is_shared else f"provider.hosts.{name}.ssh.key"
            needed[where] = host.login.key
    return [
        f"{where}: {path} does not exist on this machine; correct the path"
        for where, path in needed.items()
        if not os.path.exists(os.path.expanduser(str(path)))
    ]


def _is_written(types: Any, name: str) -> bool:
    entry = types.get(name) if isinstance(types, dict) else None
    return isinstance(entry, dict) and bool(set(entry) - {"min_workers", "max_workers"})


def _without_invalid(
    config: dict[str, Any], mistakes: list[str], rules: Any = None, path: str = ""
) -> dict[str, Any]:
    """Apply Ray's own schema, reporting in our words and putting defaults in place of faults."""
    whole = installed.cluster_schema()
    rules = {**(rules or whole), "definitions": whole["definitions"], "required": []}
    config = _with_text_keys(config)
    valid = dict(config)
    for error in jsonschema.Draft7Validator(rules).iter_errors(config):
        where = ".".join(filter(None, [path, *map(str, error.path)]))
        faulty = list(error.path)[:1]
        if error.validator == "additionalProperties":
            known = error.schema["properties"]
            extra = [key for key in error.instance if key not in known]
            mistakes += [schema.unknown_key(where, key, "", known) for key in extra]
            faulty = faulty or extra
        elif where != "cluster_name":
            wanted: Any = error.validator_value
            wanted = (
                f"of type {wanted}" if error.validator == "type" else f"{error.validator} {wanted}"
            )
            if isinstance(error.instance, str) and error.validator_value in ("integer", "number"):
                wanted += ", without quotes"
            mistakes.append(
                f"{where}: {values.shown(error.instance)} will not do; Ray wants {wanted}"
            )
        for key in faulty:
            valid.pop(key, None)
    return valid if path else {**copy.deepcopy(_DEFAULTS), **valid}


def _with_text_keys(value: Any) -> Any:
    if isinstance(value, dict):
        return {str(key): _with_text_keys(item) for key, item in value.items()}
    return value


def _written_types(
    given: Any, fleet: FleetSpec, head_type: str, mistakes: list[str]
) -> dict[str, Any]:
    if head_type in fleet.types:
        mistakes.append(f"head_node_type: `{head_type}` has slots, but the head takes no GPU")
    if not isinstance(given, dict):
        mistakes.append("available_node_types: must map each type's name to its settings")
        return {}
    rules = installed.cluster_schema()["properties"]["available_node_types"]
    types = {}
    for key, entry in given.items():
        path = f"available_node_types.{key}"
        if key in installed.PLACEHOLDER_TYPES and not _is_written(given, key):
            continue
        name = schema.choose(key, [head_type, *fleet.types], path, "type", mistakes)
        if not isinstance(entry, dict):
            mistakes.append(f"{path}: must be `key: value` pairs; write {{}} for none")
        elif name:
            types[name] = _without_invalid(entry, mistakes, rules["patternProperties"][".*"], path)
    return types


def _stated_gpus(types: dict[str, Any], fleet: FleetSpec) -> Iterator[str]:
    for name, entry in types.items():
        groups = [g for host in fleet.hosts.values() for g in host.groups if name in g.types]
        width = groups[0].width if groups else 0
        if entry.get("resources", {}).get("GPU", width) != width:
            path = f"available_node_types.{name}.resources.GPU"
            yield f"{path}: its slots decide that; remove it, or set `gpus_per_slot`"


def _apply_min_workers(least: Any, fleet: FleetSpec, types: dict[str, Any]) -> str | None:
    """Give Ray's older, top-level key to the only type, or say why that cannot be done."""
    if type(least) is not int or least < 0:
        return f"{values.shown(least)} will not do; write a whole number, without quotes"
    if not least or not fleet.types:
        return None
    if len(fleet.types) > 1:
        return (
            f"there are several types ({', '.join(fleet.types[:20])}), so say which is meant:"
            f" `available_node_types: {{{fleet.types[0]}: {{min_workers: {least}}}}}`"
        )
    entry = types.setdefault(fleet.types[0], {})
    if entry.get("min_workers", least) != least:
        return f"`available_node_types` says {entry['min_workers']}; keep one of the two"
    entry["min_workers"] = least
    return None


def count_mistakes(types: dict[str, Any], most: int, top_level: Any = 0) -> list[str]:
    def place(name: str) -> str:
        is_top = len(types) == 2 and types[name]["min_workers"] == top_level
        return "min_workers" if is_top else f"available_node_types.{name}.min_workers"

    mistakes = [
        f"{place(name)}: {entry['min_workers']} is above the"
        f" {entry['max_workers']} that its slots and `max_workers` allow; lower it or add slots"
        for name, entry in types.items()
        if entry["min_workers"] > entry["max_workers"]
    ]
    if not mistakes and (least := sum(entry["min_workers"] for entry in types.values())) > most:
        mistakes.append(f"max_workers: {most} is below the types' {least} `min_workers`; raise it")
    return mistakes


def clashing_minimums(
    fleet: FleetSpec, facts: Mapping[str, Facts], types: dict[str, Any]
) -> list[str]:
    """The scheduler itself is asked to start them all, on an empty cluster."""
    least = {name: types[name]["min_workers"] for name in fleet.types if types[name]["min_workers"]}
    if not (least and any(host.has_sizes for host in fleet.hosts.values())):
        return []
    every = [slot for found in slots.fleet_slots(fleet, facts).values() for slot in found]
    started = scheduler.minimums_met(offers_of(every, types, {}, {}, lambda _: ()), least)
    return [
        f"available_node_types.{name}.min_workers: only {started[name]} of {count} can run beside"
        " the other minimums, since their slots share GPUs; lower one of them"
        for name, count in least.items()
        if started[name] < count
    ]


def command_problem(key: str, command: str) -> str | None:
    problem = shell.unscopable(command)
    if not problem and key not in START_KEYS and "start" in shell.ray_verbs(command):
        return "setup runs once per host, so move `ray start` to the start commands"
    return problem


def _check_commands(config: dict[str, Any], mistakes: list[str]) -> None:
    lists = {key: config.get(key, []) for key in COMMAND_KEYS}
    for name, entry in config["available_node_types"].items():
        path = f"available_node_types.{name}"
        lists.update({f"{path}.{key}": entry[key] for key in COMMAND_KEYS if key in entry})
    shared = lists["setup_commands"]
    for key, commands in lists.items():
        # Ray has put `setup_commands` in front of these two before we see them.
        if key in SETUP_KEYS[1:] and commands[: len(shared)] == shared:
            commands = commands[len(shared) :]
        for place, command in enumerate(commands):
            if problem := command_problem(key, command):
                mistakes.append(f"{key}[{place}]: {problem}")
    for key in START_KEYS:
        if not lists[key]:
            mistakes.append(f"{key}: is empty, so Ray would never start; remove the key")
    head = lists["head_start_ray_commands"]
    if "start" in shell.ray_verbs("\n".join(head)) and "--autoscaling-config" not in " ".join(head):
        mistakes.append(
            "head_start_ray_commands: this head could not scale; add"
            " --autoscaling-config=~/ray_bootstrap_config.yaml to its `ray start`"
        )

"""A cluster file for Ray's `local` provider, whose nodes are whole machines, as one of ours."""

from __future__ import annotations

import json
import re
from collections.abc import Callable
from typing import Any, TypeVar

import yaml

from ray_slots.config.commands import shell
from ray_slots.config.generating import cluster_file
from ray_slots.config.reading import cluster, document, file, values
from ray_slots.errors import ConfigError
from ray_slots.ray_compat import installed

_TYPE = "worker"

_SLOTS_A_HOST = 64  # More than `gpus: all` finds, even on eight GPUs that MIG splits in seven.
_WHOLE_MACHINE_FLAGS = ("--num-gpus", "--num-cpus", "--memory", "--object-store-memory")
_SCALING_FLAG = "--autoscaling-config=~/ray_bootstrap_config.yaml"
_LEFT_OUT = {
    "upscaling_speed": "it would start the slots one at a time",
    "available_node_types": "types now come from the slots",
    "head_node_type": "types now come from the slots",
}
T = TypeVar("T")


def _read(parser: Callable[[Any], T], value: Any, where: str) -> T:
    try:
        return parser(value)
    except ValueError as error:
        raise ConfigError([f"{where}: {error}"]) from None


def _address(value: Any) -> str:
    values.address(value)
    return values.text(value)


class _LocalImport:
    def __init__(self, config: dict[str, Any], with_gpus: bool) -> None:
        self.notes: list[str] = []
        self._old = {key: value for key, value in config.items() if value not in (None, [], {})}
        self._with_gpus = with_gpus

    def _changed(self, where: str, how: str) -> None:
        self.notes.append(f"Changed: {where}: {how}.")

    def _dropped(self, where: str, why: str) -> None:
        self.notes.append(f"Not carried over: {where}: {why}.")

    def text(self) -> str:
        hosts = self._hosts(dict(self._old.pop("provider")))
        name = self._name()
        hosts = self._allowed(hosts)
        most, least = self._counts(len(hosts))
        keys = self._rays_keys()
        if least:
            keys["available_node_types"] = {_TYPE: {"min_workers": least}}
        title = "Imported from a file for Ray's `local` provider. Check it with `ray-slots doctor`."
        return cluster_file.render(name, {"hosts": hosts}, most, [title, *self.notes], keys)

    def _hosts(self, provider: dict[str, Any]) -> dict[str, dict[str, Any]]:
        head = _read(_address, provider.pop("head_ip", None), "provider.head_ip")
        outside = _read(
            _address, provider.pop("external_head_ip", None) or head, "provider.external_head_ip"
        )
        listed = _read(values.items, provider.pop("worker_ips", None) or [], "provider.worker_ips")
        workers = [_read(_address, address, "provider.worker_ips") for address in listed]
        hosts = cluster_file.host_blocks(
            [outside, *(address for address in workers if address != head)]
        )
        if outside != head:
            self._through_head(list(hosts.values()), head, outside)
        for key in provider.keys() - {"type"}:
            self._dropped(f"provider.{key}", "ray-slots has no use for it")
        share = "each GPU is a slot" if self._with_gpus else "each host is one slot without a GPU"
        joins = ". GPUs are joined for work that asks for several" if self._with_gpus else ""
        self._changed(
            "provider",
            f"{share}, of the type `{_TYPE}`{joins}. The head takes no work, so its host has slots"
            " too, and runs the worker commands for them",
        )
        slots = (
            [{"gpus": "all", "types": _TYPE}] if self._with_gpus else [{"count": 1, "types": _TYPE}]
        )
        slots += [cluster_file.joining("all", _TYPE)] if self._with_gpus else []
        return {name: {**host, "slots": slots} for name, host in hosts.items()}

    def _through_head(self, hosts: list[dict[str, Any]], inside: str, outside: str) -> None:
        head, *workers = hosts
        try:
            head["node_ip"] = values.ip(inside)
        except ValueError:
            self._dropped(
                "provider.head_ip", f"set the head's `node_ip` to the address of {inside}"
            )
        auth = self._old["auth"] if isinstance(self._old.get("auth"), dict) else {}
        if workers and not auth.get("ssh_proxy_command"):
            has_user = "@" in outside or not auth.get("ssh_user")
            for worker in workers:
                worker["ssh"] = {"jump": outside if has_user else f"{auth['ssh_user']}@{outside}"}
            self._changed(
                "provider.external_head_ip",
                "this machine now contacts the workers too, through the head; remove `jump` where"
                " it can reach them directly",
            )

    def _name(self) -> str:
        written = str(self._old.pop("cluster_name", "default")).strip()
        name = re.sub(r"[^A-Za-z0-9._-]+", "-", written)[:63].strip("-._") or "default"
        if name != written:
            self._changed("cluster_name", f"{name}, which is safe in a shell")
        return name

    def _count(self, key: str) -> int | None:
        count = self._old.pop(key, None)
        if count is not None and (type(count) is not int or count < 0):
            raise ConfigError(
                [f"{key}: {values.shown(count)} will not do; write a whole number, without quotes"]
            )
        return count

    def _allowed(self, hosts: dict[str, dict[str, Any]]) -> dict[str, dict[str, Any]]:
        """Ray's `max_workers` counted whole machines beside the head, which no slot count can."""
        most = self._count("max_workers")
        if most is None or most >= len(hosts) - 1:
            return hosts
        names = list(hosts)
        self._dropped(
            f"provider.worker_ips, {', '.join(names[most + 1 :])}",
            f"`max_workers` allowed only {most} beside the head; add a host to use its GPUs",
        )
        return {name: hosts[name] for name in names[: most + 1]}

    def _counts(self, host_count: int) -> tuple[int, int]:
        """The new `max_workers` and `min_workers`, which count slots."""
        slots = host_count * (_SLOTS_A_HOST if self._with_gpus else 1)
        self._changed("max_workers", f"{slots}, as it now counts slots and is to allow them all")
        least = self._count("min_workers")
        if least is None:
            self._changed(
                "min_workers", "none, so slots start on demand; Ray started every machine"
            )
        elif least:
            kept = min(least, host_count)  # Each host has a slot, the head's too.
            how = f"{kept} under `available_node_types`; it now counts slots"
            if kept < least:
                how += f", and only {kept} are sure to exist"
            self._changed("min_workers", how)
            least = kept
        return slots, least or 0

    def _rays_keys(self) -> dict[str, Any]:
        keys: dict[str, Any] = {"idle_timeout_minutes": 5}
        for key, value in self._old.items():
            if key in _LEFT_OUT or key not in installed.cluster_schema()["properties"]:
                self._dropped(str(key), _LEFT_OUT.get(key, "this Ray has no such key"))
            elif key not in cluster.COMMAND_KEYS or not _is_commands(value):
                keys[key] = value
            elif commands := self._commands(key, value):
                keys[key] = commands
        return keys

    def _commands(self, key: str, written: list[str]) -> list[str]:
        kept = []
        for place, command in enumerate(written):
            where = f"{key}[{place}]"
            if problem := cluster.command_problem(key, command):
                self._dropped(f"{where}, {json.dumps(command)}", problem)
            else:
                kept.append(self._for_a_slot(key, where, command))
        had_start, has_start = ("start" in shell.ray_verbs("\n".join(c)) for c in (written, kept))
        if key in cluster.START_KEYS and had_start and not has_start:
            self._changed(key, "a plain `ray start` follows what is left")
            kept.append(f"ray start --head {_SCALING_FLAG}" if "head" in key else "ray start")
        return kept

    def _for_a_slot(self, key: str, where: str, command: str) -> str:
        if "start" not in shell.ray_verbs(command):
            return command
        is_head = key == "head_start_ray_commands"
        added = [_SCALING_FLAG] if is_head and "--autoscaling-config" not in command else []
        removed = _WHOLE_MACHINE_FLAGS[:2] if is_head else _WHOLE_MACHINE_FLAGS
        command, taken = shell.with_flags(command, added, removed)
        if added:
            self._changed(where, f"{_SCALING_FLAG} is added, for the head to start the slots")
        if taken:
            self._dropped(f"{where}, {' '.join(taken)}", "each slot gets its share of its host")
        if "CUDA_VISIBLE_DEVICES" in command:
            self._dropped(f"{where}, CUDA_VISIBLE_DEVICES", "to leave GPUs out, list `gpus`")
        if shell.flag([command], "--resources") and not is_head:
            self._changed(where, "every slot, not every machine, now advertises these --resources")
        return command


def _is_commands(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(command, str) for command in value)


def convert(path: str, with_gpus: bool) -> tuple[str, list[str]]:
    """The cluster file, and what was changed or could not be carried over."""
    oddities: list[str] = []
    config = document.read(path, oddities)
    provider = config.get("provider")
    if not isinstance(provider, dict) or provider.get("type") != "local":
        raise ConfigError([f"provider.type: is not `local`, so {path} cannot be imported"])
    if provider.get("coordinator_address"):
        raise ConfigError(
            [
                "provider.coordinator_address: only the coordinator knows these machines; write"
                " `head_ip` and `worker_ips` in its place, or run `ray-slots init HOST ...`"
            ]
        )
    job = _LocalImport(config, with_gpus)
    job.notes += [f"Taken as Ray takes it: {oddity.rpartition(';')[0]}." for oddity in oddities]
    text = job.text()
    file.check(yaml.safe_load(text), path)
    return text, job.notes

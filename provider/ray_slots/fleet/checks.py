"""Whether the hosts can run the cluster. `ray up` and `ray-slots doctor` ask the same questions."""

from __future__ import annotations

import json
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from ray_slots.config import slots as slot_config
from ray_slots.core import health
from ray_slots.core.codec import encode
from ray_slots.core.lifecycle import State
from ray_slots.errors import Refused, SlotsError, TransientError
from ray_slots.fleet import credentials
from ray_slots.fleet.connection import Connection
from ray_slots.fleet.fleet import Fleet

_GIB = 2**30
_PROBE_S = 120.0
_TRIAL_KEYS = "private/trial-keys"
_OUT_OF_SERVICE = (State.BUSY, State.CORDONED, State.QUARANTINED)


@dataclass(frozen=True)
class Finding:
    host: str
    check: str
    level: str  # ok, warning or failure. The text of the last two ends with the fix.
    text: str


def _verdict(
    host: str, check: str, problems: list[str], fine: str, level: str = "failure"
) -> Iterator[Finding]:
    yield from (Finding(host, check, level, text) for text in problems)
    if not problems:
        yield Finding(host, check, "ok", fine)


class Checks:
    def __init__(self, fleet: Fleet, config: dict[str, Any]) -> None:
        self.head_versions: dict[str, Any] = {}
        self._fleet = fleet
        self._config = config

    def _run(self, check: str, hosts: list[str], ask: Any) -> list[Finding]:
        results = self._fleet.each(hosts, lambda connection: list(ask(connection)))
        return [
            finding
            for name, result in results.items()
            for finding in (
                [Finding(name, check, "failure", result.message)]
                if isinstance(result, SlotsError)
                else result
            )
        ]

    def _listed(self) -> list[str]:
        return [name for name in self._fleet.reachable() if name in self._fleet.spec.hosts]

    def hardware(self, strict: bool) -> list[Finding]:
        """What no setup command can change. Unless `strict`, a worker may be away for now."""
        fleet, findings = self._fleet, []
        unreachable = fleet.reach_all()
        for name, host in fleet.spec.hosts.items():
            if error := unreachable.get(name):
                needed = name == fleet.spec.head or any(g.gpus is None for g in host.groups)
                away = isinstance(error, TransientError)
                level = "warning" if away and not (strict or needed) else "failure"
                fix = "; check that the host is up and that `ssh` reaches it" * away
                findings.append(Finding(name, "ssh", level, error.message + fix))
            elif fleet.is_off(name):
                findings.append(Finding(name, "vm", "ok", "off; it is checked only while it is on"))
            else:
                findings.append(
                    Finding(name, "ssh", "ok", "connected" if host.login else "not needed")
                )
        return findings + self._run("hardware", self._listed(), self._hardware)

    def _hardware(self, connection: Connection) -> Iterator[Finding]:
        host, facts, name = connection.host, connection.facts, connection.host.name
        assert facts
        pairs = self._fleet.board.slots(name)
        slots = [slot for slot, _ in pairs]
        if host.groups:
            problems = list(self._gpu_problems(connection)) + slot_config.port_clashes(host, slots)
            how = "found" if host.settings.check_gpus else "logical, not checked"
            yield from _verdict(name, "gpus", problems, f"{len(slots)} slots: {how}")
            for slot, status in pairs if not problems else ():
                if status.state in _OUT_OF_SERVICE:
                    text = f"{slot.name} is {status.state.value}: {status.reason}"
                    yield Finding(name, "gpus", "warning", text)
        stores = sum(slot.object_store_memory for slot in slots)
        total = stores + sum(slot.memory for slot in slots)
        problems = [
            f"the slots' {what} add up to {wanted / _GIB:.1f} GiB of {where}'s"
            f" {present / _GIB:.1f} GiB; lower {key}"
            for what, wanted, where, present, key in (
                ("shares", total, "the host", facts.memory, "`memory`"),
                ("object stores", stores, "/dev/shm", facts.shm, "`object_store_memory`"),
            )
            if wanted > present
        ]
        yield from _verdict(name, "memory", problems, f"{facts.memory / _GIB:.0f} GiB", "warning")
        paths = ["/tmp", *self._config["file_mounts"], *self._config["cluster_synced_files"]]
        problems = [
            f"{path} cannot be written; change its owner, or use another path"
            for path in connection.call("probes.unwritable", paths=paths)
        ]
        yield from _verdict(name, "folders", problems, "writable")
        nodes = len(slots) + (name == self._fleet.spec.head)
        has = sum(bool(s.node or s.warm) for s in self._fleet.board.snapshot(name).slots)
        cpus = max((slot.cpus for slot in slots), default=1)
        free = connection.call("probes.free_blocks", nodes=len(slots) + 1, cpus=cpus)
        problems = [f"`ports` has room for only {has + free} of {nodes} nodes; widen or move it"]
        level = "warning" if has + free else "failure"
        yield from _verdict(name, "ports", problems * (has + free < nodes), "free", level)

    def _gpu_problems(self, connection: Connection) -> Iterator[str]:
        host, facts = connection.host, connection.facts
        assert facts
        if not host.settings.check_gpus:
            return
        if facts.driver_error:
            yield facts.driver_error
            return
        owners: dict[str | None, str] = {}
        for group in host.groups:
            refs = group.gpus or slot_config.every_gpu(facts)
            if not refs or len(refs) % group.gpus_per_slot:
                yield f"{group.path}: {len(refs)} GPUs do not make slots of {group.gpus_per_slot}"
            for ref in refs:
                gpu = health.find_gpu(facts.gpus, ref)
                if problem := health.unusable(facts.gpus, ref):
                    yield f"{group.path}: {problem}"
                elif gpu and gpu.uuid and owners.setdefault(gpu.uuid, ref) != ref:
                    yield f"{group.path}: GPUs {ref} and {owners[gpu.uuid]} are one; list it once"

    def software(self, head_is_set_up: bool) -> list[Finding]:
        """Python and Ray. Where setup commands are still to run, a fault is only a warning."""
        fleet, config = self._fleet, self._config
        head = fleet.spec.head
        if head not in fleet.reachable():
            return []
        wanted = ["ray", "aiohttp"]
        others = [host for name, host in fleet.spec.hosts.items() if name != head]
        for_head = ["paramiko"] * any(host.login for host in others)
        for_head += ["google-api-python-client"] * any(host.vm for host in others)
        versions = fleet.each(
            self._listed(),
            lambda c: c.call(
                "probes.versions", _PROBE_S, packages=wanted + for_head * (c.host.name == head)
            ),
        )
        self.head_versions = found if isinstance(found := versions[head], dict) else {}
        # The user's own start commands may enter an environment that we cannot see.
        lists = [config, *config["available_node_types"].values()]
        findings: list[Finding] = []
        for name, found in versions.items():
            role = "head" if name == head else "worker"
            keys = ["initialization_commands", "setup_commands", f"{role}_setup_commands"]
            later = any(each.get(key) for each in lists for key in keys)
            later = later and not (name == head and head_is_set_up)
            unseen = "activate" in " ".join(config[f"{role}_start_ray_commands"])
            level = "warning" if later or unseen else "failure"
            problems = self._software_problems(found)
            fine = "" if problems else f"Python {found['python']}, Ray {found['ray']}"  # type: ignore[index]
            findings += _verdict(name, "software", problems, fine, level)
        return findings

    def _software_problems(self, found: Any) -> list[str]:
        if isinstance(found, SlotsError):
            return [f"Python does not start ({found.message}); correct `activate`"]
        head = self.head_versions
        missing = [name for name, version in found.items() if version is None]
        ray = f"ray[default]=={head['ray']}" if head.get("ray") else "ray[default]"
        install = f"{found['executable']} -m pip install"
        if missing:
            names = dict.fromkeys(ray if name in ("ray", "aiohttp") else name for name in missing)
            return [f"{', '.join(names)} is missing; run there: {install} {shlex.join(names)}"]
        if head.get("ray") and found["ray"] != head["ray"]:
            return [
                f"Ray is {found['ray']} but {head['ray']} on the head; run there: {install} '{ray}'"
            ]
        if head and found["python"] != head["python"]:
            return [
                f"Python is {found['python']} but {head['python']} on the head, and Ray needs them"
                " to match; choose another with `activate`"
            ]
        return []

    def network(self) -> list[Finding]:
        """The head must reach each worker's SSH server, and each worker the head."""
        fleet = self._fleet
        head = fleet.connections[fleet.spec.head]
        workers = [n for n in self._listed() if n != head.host.name and fleet.spec.hosts[n].login]
        if not workers or not head.up:
            return []
        ip = fleet.node_ip(head.host.name)
        try:
            port = head.call("probes.listen", ip=ip)
        except Refused as error:
            return [Finding(head.host.name, "head", "failure", error.message)]

        def dial(connection: Connection) -> Iterator[Finding]:
            failure = connection.call("probes.dial", ip=ip, port=port)
            text = (
                f"it cannot connect to the head at {ip}:{port} ({failure}); open the `ports` range"
                " and 6379 between the hosts, or set the head's `node_ip`"
            )
            return _verdict(connection.host.name, "head", [text] * bool(failure), f"reaches {ip}")

        findings = self._run("head", workers, dial)
        if not self.head_versions.get("paramiko"):
            return findings
        for name, failure in ssh_from_head(fleet, workers).items():
            text = f"{failure}. The head gets only the keys that the cluster file names"
            findings += _verdict(name, "ssh from head", [text] * bool(failure), "connected")
        return findings


def ssh_from_head(fleet: Fleet, workers: list[str], activate: str = "") -> dict[str, str | None]:
    """For each worker, why the head cannot log in to it, or None."""
    head = fleet.connections[fleet.spec.head]
    routes, keys = credentials.for_head(fleet, _TRIAL_KEYS)
    request = {name: {"host": fleet.spec.hosts[name], "route": routes[name]} for name in workers}
    try:
        head.call("put", files=keys)
        failures = head.call(
            "probes.reach", _PROBE_S, request=json.dumps(encode(request)), activate=activate
        )
    except Refused as error:
        failures = dict.fromkeys(workers, error.message)
    finally:
        head.call("discard", name=_TRIAL_KEYS)
    return dict(failures)

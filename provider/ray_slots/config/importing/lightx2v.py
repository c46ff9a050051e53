"""A LightX2V controller's `disagg_config` as a cluster file."""

from __future__ import annotations

import collections
import json
import re
import shlex
from pathlib import Path
from typing import Any

import yaml

from ray_slots.config.generating import cluster_file
from ray_slots.config.reading import cluster, values
from ray_slots.errors import SlotsError

_STAGES = ("encoder", "transformer", "decoder")
_REQUEST_PORT = 12788
_READY_PORT = 7788
_SIDECAR_PORT = 26000
_START_S = 300  # As LightX2V's own controller allows.
# For Ray's nodes. The services' data ports run upwards from 17788, through our default range.
_PORTS = "13000-17699"
_MODEL_ARGUMENTS = ("model_cls", "task", "model_path")
_CONFIG_FOLDER = "~/ray-slots-lightx2v"
_SIDECAR_ADDRESSES = {"push": "LIGHTX2V_SIDECAR_PUSH_ADDR", "req": "LIGHTX2V_SIDECAR_REQ_ADDR"}
# A slot's own key, and the key for all slots that it overrides.
_OVERRIDES = {
    "workdir": "remote_workdir",
    "python_executable": "remote_python_executable",
    "activate_cmd": "remote_activate_cmd",
    "ssh_user": "ssh_user",
    "ssh_options": "ssh_options",
}
_SSH_FLAGS = {"-i": "key", "-p": "port", "-l": "user", "-J": "jump"}
_SSH_OPTIONS = {"identityfile": "key", "port": "port", "user": "user", "proxyjump": "jump"}


class _ControllerImport:
    def __init__(self, config: dict[str, Any], path: str) -> None:
        self.left: list[str] = []
        self.mounts: dict[str, str] = {}
        self._path = Path(path).absolute()
        self._config = dict(config)
        self._shared = {own: self._config.pop(key, None) for own, key in _OVERRIDES.items()}
        self._hosts: dict[str, dict[str, Any]] = {}
        self._head = self._config.pop("bootstrap_addr", None)
        self._sidecar_port = int(self._config.pop("sidecar_base_port", _SIDECAR_PORT))

    def provider(self, model: dict[str, Any]) -> dict[str, Any]:
        config = self._config
        listed, ranks = config.pop("static_instance_slots", None), config.pop("ranks", None)
        by_role = {kind: config.pop(f"{kind}_engine_rank", None) for kind in _STAGES}
        if not listed and ranks is None and any(rank is not None for rank in by_role.values()):
            # A role that is left out has the rank that LightX2V gives it.
            ranked = ((k, n if r is None else r) for n, (k, r) in enumerate(by_role.items()))
            listed = [{"instance_type": kind, "engine_rank": rank} for kind, rank in ranked]
        elif not listed:
            if not str(ranks).isdigit() or not 0 < int(ranks) <= values.MOST_GPU_INDEX:
                raise ValueError(
                    "it has no `static_instance_slots`, no number of `ranks` and no"
                    " `encoder_engine_rank`; add one of them"
                )
            listed = [{"host": "localhost", "engine_rank": rank} for rank in range(int(ranks))]
        elif ranks not in (None, len(listed)):
            self.left.append(f"ranks: {ranks}, as the {len(listed)} static slots decide")
        for place, slot in enumerate(listed):
            try:
                self._add(dict(slot), f"static_instance_slots[{place}]", place)
            except (ValueError, TypeError) as error:
                raise ValueError(f"static_instance_slots[{place}]: {error}") from None
        env = values.env(config.pop("service_env", None) or {})
        env.update({f"LIGHTX2V_{k.upper()}": str(model.get(k) or "") for k in _MODEL_ARGUMENTS})
        self.left += [f"disagg_config.{key}: {json.dumps(value)}" for key, value in config.items()]
        head = _host_name(self._head) if self._head else None
        if head and head not in self._hosts:
            self.left.append(f"bootstrap_addr: {self._head} has no slot, so it is not the head")
        return {
            **({"head": head} if head in self._hosts else {}),
            "env": env,
            "ports": _PORTS,
            "start_timeout_s": _START_S,
            "hosts": self._hosts,
            "stages": self._stages(),
        }

    def _add(self, slot: dict[str, Any], where: str, place: int) -> None:
        kind = slot.pop("instance_type", None)
        rank = int(slot.pop("engine_rank", place))
        device = slot.pop("cuda_device", None)
        gpus = values.gpus(rank if device is None else device) or ()
        address = values.text(slot.pop("host", None) or self._head or "localhost")
        own = {
            key: slot.pop(key, None) or slot.pop(shared, None) for key, shared in _OVERRIDES.items()
        }
        env = values.env({**(slot.pop("service_env", None) or {}), **(slot.pop("env", None) or {})})
        # A stage has one command, so what differs between its slots travels in their environment.
        env.update(
            {f"LIGHTX2V_{k.upper()}": own[k] for k in ("workdir", "python_executable") if own[k]}
        )
        for offset, (kind_of_port, name) in enumerate(_SIDECAR_ADDRESSES.items()):
            port = slot.pop(f"sidecar_{kind_of_port}_port", self._sidecar_port + 2 * rank + offset)
            env[name] = f"tcp://127.0.0.1:{int(port)}"
        host = self._host(address, {key: own[key] or self._shared[key] for key in own}, where)
        refs = [int(ref) if ref.isdigit() else ref for ref in gpus]
        entry: dict[str, Any] = {"gpus": refs[0] if len(refs) == 1 else refs}
        entry.update({"gpus_per_slot": len(refs)} if len(refs) > 1 else {})
        entry.update(types=values.name(kind).lower() if kind else list(_STAGES), rank=rank)
        twin = next(
            (slot_entry for slot_entry in host["slots"] if slot_entry["gpus"] == entry["gpus"]),
            None,
        )
        if twin:
            twin["types"] = list(
                values.types([*values.types(twin["types"]), *values.types(entry["types"])])
            )
            self.left.append(
                f"{where}: its GPU is shared, so one slot serves both, as rank {twin['rank']}"
            )
        else:
            host["slots"].append({**entry, "env": env})
        self.left += [f"{where}.{key}: {json.dumps(value)}" for key, value in slot.items()]

    def _host(self, address: str, settings: dict[str, Any], where: str) -> dict[str, Any]:
        name = _host_name(address)
        wanted: dict[str, Any] = {} if name in (address, "localhost") else {"address": address}
        if name != "localhost" and (ssh := self._ssh(settings)):
            wanted["ssh"] = ssh
        if settings["activate_cmd"]:
            wanted["activate"] = settings["activate_cmd"]
        host = self._hosts.setdefault(name, {**wanted, "slots": []})
        self.left += [
            f"{where}: its own {key}, {json.dumps(value)}, as a host has only one"
            for key, value in wanted.items()
            if host.get(key) != value
        ]
        return host

    def _ssh(self, settings: dict[str, Any]) -> dict[str, Any]:
        ssh = {"user": settings["ssh_user"]} if settings["ssh_user"] else {}
        options = settings["ssh_options"] or []
        words = collections.deque(
            shlex.split(options) if isinstance(options, str) else map(str, options)
        )
        while words:
            word = words.popleft()
            flag, value = word[:2], word[2:]
            if flag in (*_SSH_FLAGS, "-o") and not value and words:
                value = words.popleft()
            key, setting = _SSH_FLAGS.get(flag), value
            if flag == "-o":
                option, setting, *_ = (*re.split(r"[= ]", value, maxsplit=1), "")
                key = _SSH_OPTIONS.get(option.lower())
            if key:
                ssh[key] = int(setting) if key == "port" else setting
            else:
                self.left.append(f"ssh_options: {flag} {value}, which belongs in ~/.ssh/config")
        return ssh

    def _role_file(self, kind: str) -> str:
        """Where hosts get it, as a shell word. X_controller.json may have X_ROLE.json beside it."""
        name = re.sub(rf"_(controller|{'|'.join(_STAGES)})(?=\.json$)", f"_{kind}", self._path.name)
        source = sibling if (sibling := self._path.with_name(name)).exists() else self._path
        target = f"{_CONFIG_FOLDER}/{re.sub(r'[^A-Za-z0-9_.-]', '_', source.name)}"
        self.mounts[target] = str(source)
        return target

    def _stages(self) -> dict[str, Any]:
        slots = [slot for host in self._hosts.values() for slot in host["slots"]]
        model = "".join(
            f' --{name} "${{LIGHTX2V_{name.upper()}:?fill it in under provider.env}}"'
            for name in _MODEL_ARGUMENTS
        )
        sidecar = "".join(f' --{k}-addr "${name}"' for k, name in _SIDECAR_ADDRESSES.items())
        stages = {}
        for kind in dict.fromkeys(t for slot in slots for t in values.types(slot["types"])):
            own = {k for s in slots if kind in values.types(s["types"]) for k in s.get("env", ())}
            python = shlex.quote(self._shared["python_executable"] or "python")
            if "LIGHTX2V_PYTHON_EXECUTABLE" in own:
                python = f'p={python}; "${{LIGHTX2V_PYTHON_EXECUTABLE:-$p}}"'
            enter = 'cd "${LIGHTX2V_WORKDIR:-.}" || exit; ' if "LIGHTX2V_WORKDIR" in own else ""
            stages[kind] = {
                "command": f"{enter}{python} -m lightx2v.disagg.examples.run_service"
                f" --service {kind} --engine_rank $RAY_SLOTS_RANK"
                f" --config_json {self._role_file(kind)}{model}",
                "sidecar": f"{enter}{python} -m lightx2v.disagg.services.data_mgr_sidecar{sidecar}",
                "base_port": _REQUEST_PORT,
                "ready_base_port": _READY_PORT,
                **({"workdir": self._shared["workdir"]} if self._shared["workdir"] else {}),
            }
        return stages


def _host_name(address: str) -> str:
    address = address.strip()
    local = address.lower() in ("localhost", "127.0.0.1", "::1")
    return "localhost" if local else re.sub(r"[^\w.-]+", "-", address).strip("-._")[:63]


def convert(path: str) -> tuple[str, list[str]]:
    """The cluster file, and what could not be carried over."""
    try:
        with open(path, "rb") as file:
            whole = json.loads(file.read())
        if not isinstance(whole, dict) or not isinstance(whole.get("disagg_config"), dict):
            raise ValueError("it has no `disagg_config`; give the controller's JSON file")
        job = _ControllerImport(whole.pop("disagg_config"), path)
        provider = job.provider(whole)
    except (OSError, ValueError, TypeError, AttributeError) as error:
        raise SlotsError(f"cannot import {path}: {error}") from None
    left = list(dict.fromkeys(job.left))
    if whole:
        left.append(f"{', '.join(whole)}: the services go on reading these from the JSON file")
    notes = [
        "Imported from a LightX2V file. Fill in LIGHTX2V_MODEL_CLS, LIGHTX2V_TASK and",
        "LIGHTX2V_MODEL_PATH under `provider.env`. After `ray up`, start each service with",
        "`ray-slots instance create FILE TYPE`.",
        *(["Not carried over:"] if left else []),
        *(f"  {item}" for item in left),
    ]
    slots = sum(len(host["slots"]) for host in provider["hosts"].values())
    text = cluster_file.render("lightx2v", provider, slots, notes, {"file_mounts": job.mounts})
    cluster.complete(yaml.safe_load(text))
    return text, left

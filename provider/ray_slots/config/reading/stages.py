"""The `stages` and `http` blocks."""

from __future__ import annotations

import ipaddress
from collections.abc import Collection, Iterator
from dataclasses import fields
from typing import Any

from ray_slots.config.reading import schema, values
from ray_slots.model.nodes import Slot
from ray_slots.model.spec import FleetSpec, Http, Policy, Stage

_ONLY_AT_THE_DOOR = "only requests to a `route` or to `models` are counted; give the stage one"


def read(
    block: schema.ProviderBlock, types: list[str], steps: Collection[str], mistakes: list[str]
) -> dict[str, Stage]:
    """`steps` are the stages that pipelines name."""
    stages: dict[str, Stage] = {}
    for key, raw in block.stages.items():
        path = f"provider.stages.{key}"
        given = dict(schema.read(schema.StageBlock, raw, path, mistakes))
        route, scale = given["route"], given.pop("scale")
        given["is_step"] = str(key).strip().lower() in steps
        is_served = bool(route or given["models"] or given["is_step"])
        if scale is not None or is_served:
            given.update(_scale(scale, is_served, f"{path}.scale", mistakes))
        given["gpu_share"], given["gpu_bytes"] = given["gpu_share"]
        if "start_timeout_s" in block.model_fields_set:
            given["start_timeout_s"] = given["start_timeout_s"] or block.start_timeout_s
        mistakes += [f"{path}.{problem}" for problem in _problems(given, is_served)]
        for other, stage in stages.items():
            if route and stage.route == route:
                mistakes.append(f"{path}.route: {route} is also the route of {other}; change one")
            for model in sorted(set(stage.models) & set(given["models"])):
                mistakes.append(f"{path}.models: {model} is also a model of {other}; keep one")
        where, written = (
            (f"{path}.slot_type", given["slot_type"]) if given["slot_type"] else (path, key)
        )
        slot_type = schema.choose(written, types, where, "type", mistakes)
        name = schema.checked(values.name, key, path, mistakes) if given["slot_type"] else slot_type
        if name in stages:
            mistakes.append(f"{path}: given twice; keep one")
        elif name in types and slot_type and name != slot_type:
            mistakes.append(
                f"{path}: `{name}` is another type than its `slot_type`; rename the stage"
            )
        elif name and slot_type:
            stages[name] = Stage(**{**given, "slot_type": slot_type})
    return stages


def _problems(given: dict[str, Any], is_served: bool) -> Iterator[str]:
    if given["job_id"] and not is_served:
        yield f"job_id: {_ONLY_AT_THE_DOOR}"
    if given["served_model"] and not given["models"]:
        yield "served_model: it replaces a request's `model`; give the stage `models` too"
    if bool(given["sleep_path"]) != bool(given["wake_path"]):
        yield "sleep_path: goes together with `wake_path`; give both"
    if "CUDA_VISIBLE_DEVICES" in given["env"]:
        yield "env: CUDA_VISIBLE_DEVICES is set for each instance from its slot; remove it"


def _scale(raw: Any, is_served: bool, path: str, mistakes: list[str]) -> dict[str, Any]:
    block = schema.read(schema.ScaleBlock, raw, path, mistakes)
    scale = dict(block)
    if is_served and "min" not in block.model_fields_set:
        scale["min"] = 0
    policy = Policy(**{key.name: scale.pop(key.name) for key in fields(Policy)})
    problems = [
        policy.min > policy.max and "min: is above `max`; lower it",
        policy.down_utilisation >= policy.up_utilisation
        and "down_utilisation: must be below `up_utilisation`",
        bool(scale["queue_url"]) != bool(scale["queue_metric"])
        and "queue_url: goes together with `queue_metric`; give both",
        scale["queue_url"]
        and scale["queue_command"]
        and "queue_command: the queue has one source; remove this or `queue_url`",
        *(
            f"{key}: {_ONLY_AT_THE_DOOR}"
            for key in ("target_requests", "max_requests", "turn_s")
            if key in block.model_fields_set and not is_served
        ),
    ]
    mistakes += [f"{path}.{problem}" for problem in problems if problem]
    return {**scale, "policy": policy}


def read_http(block: schema.ProviderBlock, mistakes: list[str]) -> Http:
    path = "provider.http"
    given = schema.read(schema.HttpBlock, block.http, path, mistakes)
    ip, port = given.listen
    if given.auth == "none" and given.token_file:
        mistakes.append(f"{path}.auth: `none` contradicts `token_file`; remove one of the two")
    elif given.auth == "token" and not given.token_file:
        mistakes.append(f"{path}.token_file: missing; name the file that holds the token")
    elif not (ipaddress.ip_address(ip).is_loopback or given.token_file or given.auth):
        mistakes.append(
            f"{path}.listen: anyone who can reach {ip} could use the stages; add `token_file`, or"
            " `auth: none` if you mean that"
        )
    return Http(ip, port, given.token_file, is_open=given.auth == "none")


def door_clashes(fleet: FleetSpec, heads_slots: list[Slot]) -> list[str]:
    if not (fleet.has_door and fleet.head in fleet.hosts):
        return []
    port, settings = fleet.http.port, fleet.hosts[fleet.head].settings
    owners = [
        f"a port of slot {slot.name}"
        for slot in heads_slots
        if any(port in ports for ports in slot.service_ports.values())
    ]
    if settings.first_port <= port <= settings.last_port:
        owners.append("within `ports`")
    return [f"provider.http.listen: {port} is {owner}; choose another port" for owner in owners[:1]]

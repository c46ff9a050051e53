"""The `stages` and `http` blocks."""

from __future__ import annotations

import ipaddress
from dataclasses import fields
from typing import Any

from ray_slots.config.reading import schema
from ray_slots.model.nodes import Slot
from ray_slots.model.spec import FleetSpec, Http, Policy, Stage


def read(block: schema.ProviderBlock, types: list[str], mistakes: list[str]) -> dict[str, Stage]:
    stages: dict[str, Stage] = {}
    for key, raw in block.stages.items():
        path = f"provider.stages.{key}"
        given = dict(schema.read(schema.StageBlock, raw, path, mistakes))
        route, scale = given["route"], given.pop("scale")
        if route and scale is None:
            scale = {"min": 0}
        if scale is not None:
            given.update(_scale(scale, bool(route), f"{path}.scale", mistakes))
        if twin := next((name for name, s in stages.items() if route and s.route == route), None):
            mistakes.append(f"{path}.route: {route} is also the route of {twin}; change one")
        if node_type := schema.choose(key, types, path, "type", mistakes):
            stages[node_type] = Stage(**given)
    return stages


def _scale(raw: Any, has_route: bool, path: str, mistakes: list[str]) -> dict[str, Any]:
    block = schema.read(schema.ScaleBlock, raw, path, mistakes)
    scale = dict(block)
    policy = Policy(**{each.name: scale.pop(each.name) for each in fields(Policy)})
    problems = [
        policy.min > policy.max and "min: is above `max`; lower it",
        policy.down_utilisation >= policy.up_utilisation
        and "down_utilisation: must be below `up_utilisation`",
        bool(scale["queue_url"]) != bool(scale["queue_metric"])
        and "queue_url: goes together with `queue_metric`; give both",
        scale["queue_url"]
        and scale["queue_command"]
        and "queue_command: the queue has one source; remove this or `queue_url`",
        "target_requests" in block.model_fields_set
        and not has_route
        and "target_requests: only requests to a `route` are counted; give the stage one",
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
    if not (fleet.routes and fleet.head in fleet.hosts):
        return []
    port, settings = fleet.http.port, fleet.hosts[fleet.head].settings
    owners = [
        f"a port of slot {slot.name}"
        for slot in heads_slots
        if any(port in ports for ports in slot.service_ports.values())
    ]
    if settings.first_port <= port <= settings.last_port:
        owners.append("within `ports`")
    return [f"provider.http.listen: {port} is {each}; choose another port" for each in owners[:1]]

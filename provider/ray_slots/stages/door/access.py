"""Who may use the front door."""

from __future__ import annotations

import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit

from ray_slots.policy.dispatch import Lane
from ray_slots.stages.door import routing
from ray_slots.stages.door.refusals import Refusal


def token_carriers(headers: Mapping[str, str], token: str) -> list[str]:
    """The names of the headers that have it."""
    scheme, _, bearer = headers.get("authorization", "").partition(" ")
    given = {"authorization": bearer if scheme.lower() == "bearer" else ""}
    given["x-api-key"] = headers.get("x-api-key", "")
    return [
        name
        for name, value in given.items()
        if token and hmac.compare_digest(value.strip().encode(errors="replace"), token.encode())
    ]


def is_from_this_machine(headers: Mapping[str, str]) -> bool:
    """False for what a browser here sends for a web page from elsewhere.

    Such a page can also point a name of its own at loopback, and then only `Host` shows it.
    """
    if not _is_local(f"//{headers.get('host', 'localhost')}"):
        return False
    if "origin" in headers:
        return _is_local(headers["origin"])
    return headers.get("sec-fetch-site") != "cross-site"  # An image or a link sends no `Origin`.


def _is_local(url: str) -> bool:
    try:
        name = (urlsplit(url).hostname or "").removesuffix(".")
        return name.rpartition(".")[2] == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False


def check_is_public(lane: Lane, target: str) -> None:
    if routing.plain_path(target) in lane.stage.private_paths:
        raise Refusal(403, "only ray-slots puts an instance to sleep, and wakes it")

"""Who may use the front door."""

from __future__ import annotations

import hmac
import ipaddress
from collections.abc import Mapping
from urllib.parse import urlsplit


def has_token(headers: Mapping[str, str], token: str) -> bool:
    scheme, _, given = headers.get("Authorization", "").partition(" ")
    matches = hmac.compare_digest(given.strip().encode(errors="replace"), token.encode())
    return bool(token) and scheme.lower() == "bearer" and matches


def is_from_this_machine(headers: Mapping[str, str]) -> bool:
    """False for what a browser here sends for a web page from elsewhere.

    Such a page can also point a name of its own at loopback, and then only `Host` shows it.
    """
    if not _is_local(f"//{headers.get('Host', 'localhost')}"):
        return False
    if "Origin" in headers:
        return _is_local(headers["Origin"])
    return headers.get("Sec-Fetch-Site") != "cross-site"  # An image or a link sends no `Origin`.


def _is_local(url: str) -> bool:
    try:
        name = (urlsplit(url).hostname or "").removesuffix(".")
        return name.rpartition(".")[2] == "localhost" or ipaddress.ip_address(name).is_loopback
    except ValueError:
        return False

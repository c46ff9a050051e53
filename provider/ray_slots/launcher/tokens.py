"""The two tokens that `ray up` gives to the head: the cluster's, and the front door's."""

from __future__ import annotations

import os
import re
import secrets
from pathlib import Path

from ray_slots.errors import SlotsError
from ray_slots.model.spec import FleetSpec
from ray_slots.ray_compat import ray_launcher
from ray_slots.system import store


def for_cluster(mounted: str | None) -> str:
    """The one that is `mounted`, or else this machine's own, where Ray's clients look for it.

    Before Ray 2.61, `ray up` neither makes nor mounts one.
    """
    if not mounted and (given := os.environ.get("RAY_AUTH_TOKEN", "").strip()):
        return given
    if path := mounted or os.environ.get("RAY_AUTH_TOKEN_PATH"):
        return _read(path, "the cluster's token")
    if not os.path.exists(path := os.path.expanduser(ray_launcher.TOKEN_PATH)):
        store.write_private(path, secrets.token_hex(32).encode())
    return _read(path, "the cluster's token")


def for_door(fleet: FleetSpec) -> str:
    """Empty if it needs none."""
    if fleet.has_door and fleet.http.token_file:
        return _read(fleet.http.token_file, "provider.http.token_file")
    return ""


def _read(path: str, what: str) -> str:
    remedy = f"make one on this machine with `openssl rand -hex 32 > {path}`"
    try:
        token = Path(path).expanduser().read_text("utf-8-sig", "replace").strip()
    except OSError as error:
        raise SlotsError(f"{what}: {path} cannot be read ({error.strerror}); {remedy}") from None
    if not re.fullmatch(r"[!-~]+", token):
        raise SlotsError(f"{what}: {path} must hold just the token, in plain ASCII; {remedy}")
    return token

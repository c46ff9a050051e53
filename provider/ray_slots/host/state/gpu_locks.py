"""The names of the locks on a GPU. Every release reads the first two.

gpu/NAME                                 a node has it
owner/NAME/SLOT/USER/CLUSTER/SINCE       whose node that is
near/NAME/SLOT/USER/CLUSTER/NODE         a node has handed it on, but only to its own cluster
"""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from ray_slots.protocol import notices
from ray_slots.system.users import user_name

_NODE_CHARACTERS = 5  # All that the longest name has room for.


@dataclass(frozen=True)
class LockOwner:
    slot_scope: str
    user: str
    cluster: str
    since: int = 0


def _whose(slot_scope: str, cluster: str) -> str:
    return f"{slot_scope}/{notices.plain(user_name())}/{notices.plain(cluster)}"


def of_gpu(name: str) -> str:
    return f"gpu/{name}"


def owner(name: str, slot_scope: str, cluster: str, since: float) -> str:
    return f"owner/{name}/{_whose(slot_scope, cluster)}/{int(since)}"


def near(name: str, node_scope: str, cluster: str) -> str:
    slot_scope, _, token = node_scope.partition("/")
    return f"near/{name}/{_whose(slot_scope, cluster)}/{token[:_NODE_CHARACTERS]}"


def among(held: Iterable[str], name: str) -> list[str]:
    """Those that are about this GPU."""
    return [lock for lock in held if lock.split("/")[1] == name]


def _owner(scope: str, user: str, cluster: str, since: str = "", *_: str) -> LockOwner:
    known = int(since) if re.fullmatch("[0-9]{10}", since) else 0
    return LockOwner(scope, notices.plain(user), notices.plain(cluster), known)


def _owners(held: Iterable[str], kind: str) -> dict[str, LockOwner]:
    names = (lock.split("/") for lock in held if lock.startswith(f"{kind}/"))
    return {parts[1]: _owner(*parts[2:]) for parts in names if len(parts) >= 5}


def holders(held: Collection[str]) -> dict[str, LockOwner]:
    """By GPU."""
    owners = _owners(held, "owner")
    unknown = LockOwner("", "unknown", "unknown")
    names = (lock.rpartition("/")[2] for lock in held if lock.startswith("gpu/"))
    return {name: owners.get(name, unknown) for name in names}


def near_nodes(held: Iterable[str]) -> dict[str, LockOwner]:
    """By GPU. If there are several, all are of one cluster."""
    return _owners(held, "near")

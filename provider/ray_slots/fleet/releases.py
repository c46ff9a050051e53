"""A cluster that another release started can be shown and taken down, and nothing more."""

from __future__ import annotations

from ray_slots.errors import SlotsError
from ray_slots.model.nodes import Node
from ray_slots.model.release import VERSION


def is_ours(node: Node) -> bool:
    return node.release == VERSION


def require_ours(node: Node) -> None:
    if not is_ours(node):
        raise SlotsError(
            f"ray-slots {node.release} started this cluster, and {VERSION} can only"
            " show it and take it down. Run `ray up` without --no-restart, which ends the running"
            f" work, or go on using ray-slots {node.release}"
        )

"""What the workers' `ray start` advertises by its flags.

The autoscaler starts a node only for what the node's type says, so each type has to say it too.
"""

from __future__ import annotations

import json
from typing import Any, NamedTuple

from ray_slots.config.commands import shell

_AMOUNTS = {"--num-cpus": "CPU", "--memory": "memory"}


class Advertised(NamedTuple):
    resources: dict[str, float]
    labels: dict[str, str]


def advertised(start_commands: list[str]) -> Advertised:
    """Only what every worker is sure to have: nothing that a variable or a branch decides."""
    if shell.ray_verbs("\n".join(start_commands)).count("start") != 1:
        return Advertised({}, {})

    def literal(flag: str) -> str:
        text = shell.flag(start_commands, flag) or ""
        return "" if "$" in text or "`" in text else text

    given = _json_object(literal("--resources"))
    resources = {name: n for name, n in given.items() if type(n) in (int, float)}
    resources.update(
        {name: int(n) for f, name in _AMOUNTS.items() if (n := literal(f)).isdecimal()}
    )
    pairs = (pair.partition("=") for pair in literal("--labels").split(","))
    labels = _json_object(literal("--labels")) or {
        k.strip(): v.strip() for k, has, v in pairs if has
    }
    return Advertised(resources, {name: str(value) for name, value in labels.items()})


def _json_object(text: str) -> dict[str, Any]:
    try:
        found = json.loads(text)
    except ValueError:  # If Ray cannot read it either, `ray start` says so.
        return {}
    return found if isinstance(found, dict) else {}

"""A cluster file read from disk, with the mistakes that would stop Ray before it loads us."""

from __future__ import annotations

import json
from typing import Any

import yaml

from ray_slots.config import cluster
from ray_slots.errors import ConfigError

_MOST_BYTES = 32 * 2**20
_MOST_VALUES = 2_000_000
_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def load(path: str) -> cluster.Cluster:
    mistakes: list[str] = []
    config = _parse(path, mistakes)
    for key in cluster.SETUP_KEYS:
        if config.get(key) is None:
            mistakes.append(f"{key}: Ray crashes if this is missing or empty; write `{key}: []`")
    if config.get("max_workers") is None:
        mistakes.append("max_workers: Ray crashes without it; set it to the number of slots")
    provider = config.get("provider")
    for key, value in {"type": "external", "module": cluster.MODULE}.items():
        if isinstance(provider, dict) and provider.get(key) != value:
            mistakes.append(f"provider.{key}: Ray needs exactly `{key}: {value}` to load ray-slots")
    for key in ("available_node_types", "docker"):
        if key in config and config[key] is None:
            mistakes.append(f"{key}: Ray crashes if this is empty; remove the key")
    try:
        json.dumps(config, sort_keys=True)
    except TypeError:
        mistakes.append(f"{path}: Ray crashes on a date, or a number as a key; put it in quotes")
    return cluster.complete(config, mistakes)


def _parse(path: str, mistakes: list[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise ConfigError([f"{path}: is over the limit of {_MOST_BYTES // 2**20} MiB"])
        loader = _Base(data.decode())
        root = loader.get_single_node()
        _inspect(root, path, mistakes)
        config = loader.construct_document(root) if root else None
    except OSError as error:
        raise ConfigError([f"{path}: {error.strerror}; `ray-slots init` writes one"]) from None
    except UnicodeDecodeError:
        raise ConfigError([f"{path}: is not UTF-8, which Ray needs; save it as UTF-8"]) from None
    except (yaml.YAMLError, ValueError) as error:
        mark = getattr(error, "problem_mark", None)
        where = f"{path}, line {mark.line + 1}" if mark else path
        cause = getattr(error, "problem", None) or str(error).splitlines()[0]
        raise ConfigError(
            [f"{where}: not valid YAML: {cause}; check indentation and quotes"]
        ) from None
    if not isinstance(config, dict):
        raise ConfigError([f"{path}: has no `key: value` pairs; `ray-slots init` writes a file"])
    return config


def _inspect(root: Any, path: str, mistakes: list[str]) -> None:
    """Find what YAML would swallow: a repeated key, and numbers that are not what they look."""
    pending, count = [root], 0
    while pending:
        node = pending.pop()
        if (count := count + 1) > _MOST_VALUES or len(pending) > _MOST_VALUES:
            raise ConfigError([f"{path}: its anchors expand to over {_MOST_VALUES} values"])
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if isinstance(key.value, str) and key.value != "<<":
                    if key.value in seen:
                        where = f"{path}, line {key.start_mark.line + 1}"
                        mistakes.append(f"{where}: `{key.value}` is given twice; keep one")
                    seen.add(key.value)
                pending.append(value)
        elif node and node.tag.endswith(":int") and _misleading(node.value):
            where = f"{path}, line {node.start_mark.line + 1}"
            mistakes.append(f"{where}: YAML reads {node.value} in base 8 or 60; put it in quotes")


def _misleading(digits: str) -> bool:
    return ":" in digits or (digits.isdigit() and digits[0] == "0" and int(digits) > 7)

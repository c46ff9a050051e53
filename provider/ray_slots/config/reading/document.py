"""A YAML file as plain data, within limits, and without what YAML would silently swallow."""

from __future__ import annotations

import re
from typing import Any

import yaml

from ray_slots.errors import ConfigError

_MOST_BYTES = 8 * 2**20
# These two count an anchor's content again wherever it is used.
_MOST_VALUES = 500_000
_MOST_TEXT = 16 * 2**20
_MOST_DEPTH = 100
_MOST_DIGITS = 100
_Loader: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def read(path: str, mistakes: list[str]) -> dict[str, Any]:
    """Raises ConfigError if nothing can be made of the file, and otherwise adds to `mistakes`."""
    try:
        with open(path, "rb") as file:
            data = file.read(_MOST_BYTES + 1)
        if len(data) > _MOST_BYTES:
            raise _too_large(path, f"is over the limit of {_MOST_BYTES // 2**20} MiB")
        text = data.decode()
        _measure(text, path)
        if re.search(r"[\t?]", text):  # Ray's loader, which is slower, is stricter about these.
            yaml.compose(text, yaml.SafeLoader)
        loader = _Loader(text)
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
        remedy = _remedy(text.splitlines()[mark.line : mark.line + 1] if mark else [])
        raise ConfigError([f"{where}: not valid YAML: {cause}; {remedy}"]) from None
    if not isinstance(config, dict):
        raise ConfigError([f"{path}: has no `key: value` pairs; `ray-slots init` writes a file"])
    return config


def _remedy(lines: list[str]) -> str:
    for character, name in (("\t", "tabs"), ("\xa0", "no-break spaces")):
        if any(character in line for line in lines):
            return f"write spaces for {name}"
    return "check indentation and quotes"


def _place(path: str, part: Any) -> str:
    return f"{path}, line {part.start_mark.line + 1}"


def _too_large(where: str, how: str) -> ConfigError:
    return ConfigError([f"{where}: {how}; keep data and long scripts in `file_mounts`"])


def _measure(text: str, path: str) -> None:
    """Go through the text without building anything, and stop where it passes a limit."""
    values = characters = 0
    unclosed: list[tuple[str | None, int, int]] = []  # Each one's anchor, and the counts before it.
    anchors: dict[
        str | None, tuple[int, int, int]
    ] = {}  # The values, characters and depth of each.
    deepest = [0]  # Within the document, and within each unclosed collection.
    for event in yaml.parse(text, _Loader):
        if isinstance(event, yaml.ScalarEvent):
            values, characters = values + 1, characters + len(event.value)
            anchors[event.anchor] = 1, len(event.value), 0
        elif isinstance(event, yaml.CollectionStartEvent):
            unclosed.append((event.anchor, values, characters))
            anchors[event.anchor] = _MOST_VALUES, 0, 0  # Used inside itself, it has no end.
            deepest.append(0)
            values += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            (anchor, values_before, characters_before), depth = unclosed.pop(), deepest.pop() + 1
            anchors[anchor] = values - values_before, characters - characters_before, depth
            deepest[-1] = max(deepest[-1], depth)
        elif isinstance(event, yaml.AliasEvent):
            more_values, more_characters, depth = anchors.get(event.anchor, (0, 0, 0))
            values, characters = values + more_values, characters + more_characters
            deepest[-1] = max(deepest[-1], depth)
        if values > _MOST_VALUES:
            excess = f"{_MOST_VALUES:,} values"
        elif characters > _MOST_TEXT:
            excess = f"{_MOST_TEXT // 2**20} MiB of text"
        elif len(unclosed) + deepest[-1] > _MOST_DEPTH:
            excess = f"{_MOST_DEPTH} levels"
        else:
            continue
        how = f"with its anchors expanded, the file passes the limit of {excess}"
        raise _too_large(_place(path, event), how)


def _inspect(root: Any, path: str, mistakes: list[str]) -> None:
    """Find a repeated key, and numbers that are not what they look."""
    pending = [root]
    while pending:
        node = pending.pop()
        if isinstance(node, yaml.SequenceNode):
            pending += node.value
        elif isinstance(node, yaml.MappingNode):
            seen = set()
            for key, value in node.value:
                if isinstance(key.value, str) and key.value != "<<":
                    if key.value in seen:
                        mistakes.append(
                            f"{_place(path, key)}: `{key.value}` is given twice; keep one"
                        )
                    seen.add(key.value)
                if str(key.value).strip().lower() == "env" and isinstance(value, yaml.MappingNode):
                    value.value = [(name, _as_typed(child)) for name, child in value.value]
                pending += [key, value]
        elif node and node.tag.endswith((":int", ":float")) and len(node.value) > _MOST_DIGITS:
            raise ConfigError([f"{_place(path, node)}: this number is too long; put it in quotes"])
        elif node and node.tag.endswith(":int") and _is_misleading(node.value):
            cause = f"YAML reads {node.value} in base 8 or 60"
            mistakes.append(f"{_place(path, node)}: {cause}; put it in quotes")


def _as_typed(node: Any) -> Any:
    """A variable's value is text: `1.10` is not 1.1, nor `yes` true."""
    if node.tag.endswith((":int", ":float", ":bool")) and len(node.value) <= _MOST_DIGITS:
        return yaml.ScalarNode("tag:yaml.org,2002:str", node.value)
    return node


def _is_misleading(digits: str) -> bool:
    return ":" in digits or (digits.isdigit() and digits[0] == "0" and int(digits) > 7)

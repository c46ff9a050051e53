"""Dataclasses to JSON values and back, for the wire and for stored records."""

from __future__ import annotations

import dataclasses
import enum
import functools
import hashlib
import json
import re
import sys
import typing
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


def encode(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {name: encode(item) for name, item in vars(value).items()}
    if isinstance(value, enum.Enum):
        return value.value
    if isinstance(value, dict):
        return {key: encode(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [encode(item) for item in value]
    return value


def decode(cls: type[T], data: dict[str, Any]) -> T:
    """Build `cls`, ignoring unknown keys so that a record may gain fields."""
    readers = _readers(cls)  # type: ignore[arg-type]
    return cls(**{key: readers[key](item) for key, item in data.items() if key in readers})


def decode_as(hint: Any, value: Any) -> Any:
    """For a type that is a dataclass, a tuple of one kind, an `Optional` or plain JSON."""
    if value is None:
        return None
    if typing.get_origin(hint) is tuple:
        return tuple(decode_as(typing.get_args(hint)[0], item) for item in value)
    if typing.get_origin(hint) is typing.Union:
        return decode_as(typing.get_args(hint)[0], value)
    return (
        decode(hint, value) if isinstance(hint, type) and dataclasses.is_dataclass(hint) else value
    )


def digest(*values: Any) -> str:
    text = json.dumps(encode(values), sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@functools.cache
def _readers(cls: Any) -> dict[str, Callable[[Any], Any]]:
    names = vars(sys.modules[cls.__module__])
    return {field.name: _reader(str(field.type), names) for field in dataclasses.fields(cls)}


def _reader(annotation: str, names: dict[str, Any]) -> Callable[[Any], Any]:
    # Annotations are read as text: Python 3.9, which hosts may run, cannot evaluate `X | None`.
    if annotation.endswith(" | None"):
        inner = _reader(annotation.removesuffix(" | None"), names)
        return lambda value: None if value is None else inner(value)
    if match := re.fullmatch(r"tuple\[(.+), \.\.\.\]", annotation):
        item = _reader(match[1], names)
        return lambda value: tuple(map(item, value))
    if match := re.fullmatch(r"dict\[str, (.+)\]", annotation):
        entry = _reader(match[1], names)
        return lambda value: {key: entry(item) for key, item in value.items()}
    cls = names.get(annotation)
    if isinstance(cls, type) and dataclasses.is_dataclass(cls):
        return functools.partial(decode, cls)
    if isinstance(cls, enum.EnumMeta):
        return cls
    return lambda value: value

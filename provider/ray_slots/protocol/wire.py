"""A message as bytes: one line of JSON, and then any `bytes` values in it, as they are."""

from __future__ import annotations

import json
from collections.abc import Callable
from typing import Any

_SIZE = "\0"  # The key that stands for such a value. No name of a file or a variable has it.


def pack(message: object) -> bytes:
    attached: list[bytes] = []

    def attach(data: bytes) -> dict[str, int]:
        attached.append(data)
        return {_SIZE: len(data)}

    line = json.dumps(message, default=attach).encode()
    return b"".join([line, b"\n", *attached])


def unpack(line: bytes, read: Callable[[int], bytes]) -> Any:
    """`read` gives what follows the line. Raises EOFError if that is cut short."""

    def detach(found: dict[str, Any]) -> Any:
        if _SIZE not in found:
            return found
        if len(data := read(found[_SIZE])) < found[_SIZE]:
            raise EOFError
        return data

    return json.loads(line, object_hook=detach if b"\\u0000" in line else None)

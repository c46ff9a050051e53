"""Single values, as people type them. Each parser raises ValueError with the remedy."""

from __future__ import annotations

import contextlib
import getpass
import ipaddress
import os
import re
from typing import Any, NoReturn

from ray_slots.ray_compat import adaptations
from ray_slots.system import envvars

MOST_GPU_INDEX = 1023
MOST_SLOTS = 65536
_UUID = re.compile(r"(GPU|MIG)-([0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12})", re.IGNORECASE)
_RANGE = re.compile(r"([0-9]{1,12})(?:\s*[-\u2013]\s*([0-9]{1,12}))?")
_UNITS = {"b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024), ("i", 1024))
}
_RESERVED_TYPES = {"head", "cpu", "gpu", "memory", "object_store_memory"}


def shown(value: Any) -> str:
    """A value for a message. Anchors can make a short file hold a vast one."""
    return f"a {type(value).__name__}" if isinstance(value, (list, dict)) else repr(value)[:80]


def text(value: Any) -> str:
    if value is None:
        raise ValueError("is missing or empty; give it a value")
    if isinstance(value, bool) or not isinstance(value, (str, int)):
        raise ValueError(f"{shown(value)} is not text; put it in quotes")
    if "\0" in str(value):
        raise ValueError("contains a NUL character; remove it")
    return str(value).strip()


def name(value: Any) -> str:
    word = text(value)
    if not re.fullmatch(r"[A-Za-z0-9]([A-Za-z0-9._-]{0,61}[A-Za-z0-9])?", word):
        raise ValueError(
            f"{shown(word)} is not safe as a name in a shell or a Ray label; use up to 63 letters,"
            " digits, `.`, `_` and `-`, with a letter or digit at each end"
        )
    return word


def lower_case(value: Any) -> str:
    return text(value).lower()


def items(value: Any) -> list[str]:
    listed = value if isinstance(value, list) else [value]
    return [part.strip() for item in listed for part in text(item).split(",") if part.strip()]


def types(value: Any) -> tuple[str, ...]:
    names = tuple(dict.fromkeys(map(name, items(value))))
    if not names:
        raise ValueError("names no type; write one, such as `types: transformer`")
    for type_name in names:
        if type_name.lower() in _RESERVED_TYPES:
            raise ValueError(
                f"{type_name!r} already means something to Ray; choose another type name"
            )
    return names


def gpus(value: Any) -> tuple[str, ...] | None:
    """Indices and UUIDs, in the order given. None stands for `all`."""
    if isinstance(value, float):
        raise ValueError(f"{value} is not a GPU index; write whole numbers, as in `0, 1` or `0-3`")
    listed = items(value)
    if [item.lower() for item in listed] == ["all"]:
        return None
    refs: list[str] = []
    for item in listed:
        if uuid := _UUID.fullmatch(item):
            refs.append(f"{uuid[1].upper()}-{uuid[2].lower()}")
        elif span := _RANGE.fullmatch(item):
            first, last = int(span[1]), int(span[2] or span[1])
            if first > last:
                raise ValueError(f"{item} runs backwards; write {last}-{first}")
            if last > MOST_GPU_INDEX:
                raise ValueError(f"{last} is past the highest GPU index, {MOST_GPU_INDEX}")
            refs += map(str, range(first, last + 1))
        else:
            raise ValueError(
                f"{shown(item)} is not a GPU; write an index, a range such as 0-3, a whole UUID"
                " from `nvidia-smi -L`, or `all` by itself, with commas between items"
            )
        if len(refs) > MOST_GPU_INDEX + 1:
            raise ValueError(f"lists more than {MOST_GPU_INDEX + 1} GPUs, the most for one host")
    if not refs:
        raise ValueError("names no GPU; write an index, such as `gpus: 0`")
    return tuple(refs)


def _bytes(value: Any) -> int:
    written = f"{value:.0f}" if isinstance(value, float) else text(value)
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*([a-z]*)", written.lower())
    if match and match[2] in tuple("kmgt"):
        unit = match[2].upper()
        raise ValueError(f"{written} is ambiguous; write {match[1]}{unit}iB or {match[1]}{unit}B")
    if not match or match[2] not in ("", *_UNITS):
        raise ValueError(f"{shown(written)} is not a size; write one such as 16GiB or 1.5GB")
    return int(float(match[1]) * _UNITS.get(match[2], 1))


def size(value: Any) -> int:
    if (count := _bytes(value)) < 75 * 2**20:
        raise ValueError(f"{value} is {count} bytes, under Ray's least of 75MiB; add a unit")
    return count


def allowance(value: Any) -> int:
    if 0 < (count := _bytes(value)) < 10**6:
        raise ValueError(f"{value} is {count} bytes; add a unit, as in 3GiB")
    return count


def preload_memory(value: Any) -> int:
    if (count := _bytes(value)) < 100 * 2**20:
        raise ValueError(
            f"{value} is {count} bytes, which would not hold Ray itself; add a unit, as in 64GiB."
            " To preload nothing, write `speedups_off: preload`"
        )
    return count


def gpu_share(value: Any) -> tuple[float, int]:
    """A fraction, and the size that takes its place if it is not 0."""
    written = str(value).strip()
    found = re.fullmatch(r"(\d*\.?\d+)\s*(?:(%)|/\s*([1-9]\d*))?", written)
    if not found:
        has_unit = re.fullmatch(r"[\d.]+\s*[a-zA-Z]+", written)
        return 1.0, (has_unit and allowance(written)) or _no_share(written)
    fraction = float(found[1]) / (100 if found[2] else int(found[3] or 1))
    return (fraction, 0) if 0 < fraction <= 1 else _no_share(written)


def _no_share(written: str) -> NoReturn:
    raise ValueError(
        f"{shown(written)} is no part of a slot; write a fraction, as 0.25, or a size, as 10GiB"
    )


def models(value: Any) -> tuple[str, ...]:
    if any(isinstance(item, int) for item in (value if isinstance(value, list) else [value])):
        raise ValueError("YAML reads one of these as a number or a flag; put it in quotes")
    return tuple(dict.fromkeys(items(value)))


def by_type(value: Any) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise ValueError("must give each type its modules, as in `preload: {worker: [torch]}`")
    return value


def modules(value: Any) -> tuple[str, ...]:
    for item in (listed := items([] if value is None else value)):
        if item.endswith(".py") or not all(map(str.isidentifier, item.split("."))):
            raise ValueError(
                f"{shown(item)} is not a module's name; write what follows `import`, as in"
                " my_model.weights, with commas between names"
            )
    return tuple(dict.fromkeys(listed))


def xids(value: Any) -> tuple[int, ...]:
    for item in (listed := items(value)):
        if not re.fullmatch(r"[0-9]{1,4}", item):
            raise ValueError(f"{shown(item)} is not an XID; write numbers, as in [48, 79]")
    return tuple(map(int, listed))


def speedups(value: Any) -> tuple[str, ...]:
    if isinstance(value, bool):
        return (adaptations.EVERY,) if value else ()
    known = [adaptations.EVERY, *(speedup.name for speedup in adaptations.SPEEDUPS)]
    names = tuple(item.lower().replace("_", "-") for item in items(value))
    for item in names:
        if item not in known:
            listed = ", ".join(known)
            raise ValueError(f"{shown(item)} is not a speed-up; remove it, or choose from {listed}")
    return names


def port_range(value: Any) -> tuple[int, int]:
    written = "-".join(map(text, value[:3])) if isinstance(value, list) else text(value)
    span = _RANGE.fullmatch(written)
    if not span or not span[2] or not 1024 <= int(span[1]) < int(span[2]) <= 65535:
        raise ValueError(f"{shown(written)} is not a range within 1024-65535, such as 20000-29999")
    return int(span[1]), int(span[2])


def env(value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        raise ValueError("must map names to values, as in `env: {NAME: value}`")
    result = {}
    for key, item in value.items():
        key = str(key).strip()
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", key):
            start = re.sub(r"(?s)([=:\s]).*", r"\1...", key)  # The rest may be a secret.
            raise ValueError(f"{shown(start)} is not a variable's name; write `NAME: value`")
        if key == "CUDA_DEVICE_ORDER" or key.startswith(envvars.PREFIX):
            raise ValueError(f"{key} is set for each node from its slot; remove it")
        if not isinstance(item, (str, int, float, type(None))) or "\0" in str(item):
            raise ValueError(f"{key} must be text without NUL characters; put it in quotes")
        result[key] = (
            str(item).lower() if isinstance(item, bool) else "" if item is None else str(item)
        )
    return result


def address(value: Any) -> tuple[str | None, str, int | None]:
    """The user, host and port of `[user@]host[:port]`."""
    written = text(value).removeprefix("ssh://")
    user, _, rest = written.rpartition("@")
    match = re.fullmatch(r"\[([0-9A-Fa-f:.]+)\](?::([0-9]+))?", rest)
    match = match or re.fullmatch(r"(\w[\w.-]*)(?::([0-9]+))?", rest, re.ASCII)
    match = match or re.fullmatch(r"([0-9A-Fa-f]*:[0-9A-Fa-f]*:[0-9A-Fa-f:.]*)()", rest)
    if not match or (match[2] and not 0 < int(match[2]) < 65536):
        raise ValueError(f"{shown(written)} is not an address; write HOST or USER@HOST:PORT")
    return login_name(user) if user else None, match[1], int(match[2]) if match[2] else None


def expanded(value: Any) -> str:
    """With its variables filled in. Ray leaves that to the shell in which it runs `ssh`."""

    def look_up(match: re.Match[str]) -> str:
        variable = match[1] or match[2]
        if found := os.environ.get(variable):
            return found
        if variable == "USER":  # Cron and containers do not set it.
            return getpass.getuser()
        raise ValueError(f"${variable} is not set on this machine; set it, or write its value")

    return re.sub(r"\$(?:(\w+)|\{(\w+)\})", look_up, text(value))


def login_name(value: Any) -> str:
    if not re.fullmatch(r"\w[\w.@-]*", user := expanded(value), re.ASCII):
        raise ValueError(f"{shown(user)} is not safe as a user name in a shell")
    return user


def ssh_client(value: Any) -> str:
    if (client := text(value).lower()) not in ("paramiko", "openssh"):
        raise ValueError(f"{shown(value)} is not a client; write `paramiko` or `openssh`")
    return client


def jump(value: Any) -> str:
    for hop in (hops := list(map(expanded, items(value)))):
        address(hop)
    return ",".join(hops)


def ip(value: Any) -> str:
    try:
        return str(ipaddress.ip_address(text(value)))
    except ValueError:
        raise ValueError(
            f"{shown(value)} is not an IP address; write one such as 10.0.0.5"
        ) from None


def folder(value: Any) -> str:
    if not (path := text(value)).startswith(("/", "~/")) or re.search(r"[:\n]", path):
        raise ValueError(f"{shown(path)} must start with / or ~/, and have no colon")
    return path


def url_path(value: Any) -> str:
    if not re.fullmatch(r"[!-~]+", path := text(value)) or "://" in path or "#" in path:
        raise ValueError(f"{shown(path)} is not a path; write one such as /health, with no host")
    return "/" + path.lstrip("/")


def route(value: Any) -> str:
    parts = [part for part in url_path(value).split("/") if part]
    if not all(re.fullmatch(r"[\w~-][\w.~-]*", part, re.ASCII) for part in parts):
        raise ValueError(
            f"{shown(value)} is not a route; write one such as /encode, with only letters, digits,"
            " `.`, `_` and `-` between its slashes. All that is below it goes to the stage"
        )
    return "/" + "/".join(parts)


def listen(value: Any) -> tuple[str, int]:
    written = text(value).lower().removeprefix("http://").rstrip("/")
    host, colon, port = written.rpartition(":")
    if colon and not host:
        raise ValueError(f"{written} is ambiguous; write 127.0.0.1{written} or 0.0.0.0{written}")
    if port.isdecimal() and 0 < int(port) < 65536 and (":" not in host or host.startswith("[")):
        with contextlib.suppress(ValueError):  # Said below.
            return ip("127.0.0.1" if host in ("", "localhost") else host.strip("[]")), int(port)
    raise ValueError(f"{shown(written)} is not IP:PORT; write 127.0.0.1:8000 or 0.0.0.0:8000")


def http_auth(value: Any) -> str:
    if (kind := "none" if value is False else text(value).lower()) not in ("none", "token"):
        raise ValueError(f"{shown(value)} will not do; write `none`, or give `token_file` instead")
    return kind

"""What becomes of a message's headers on its way through the door (RFC 9110, section 7.6)."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from aiohttp import web
from multidict import CIMultiDict

from ray_slots.stages.door import routing

_FOR_ONE_HOP = {
    "connection",
    "expect",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "transfer-encoding",
    "upgrade",
}
_END_TO_END = {"host", "content-length"}  # Whatever `Connection` says.
_NEVER_TRAILERS = ("host", "content-length", "authorization")
UPGRADE = {"Connection": "Upgrade", "Upgrade": "websocket"}


def _connection_options(headers: Mapping[str, str]) -> set[str]:
    values = [value for name, value in headers.items() if name.lower() == "connection"]
    return {option.strip() for option in ",".join(values).lower().split(",")}


def passed_on(headers: Mapping[str, str], without: Iterable[str] = ()) -> CIMultiDict[str]:
    dropped = _FOR_ONE_HOP.union(_connection_options(headers) - _END_TO_END, without)
    return CIMultiDict(pair for pair in headers.items() if pair[0].lower() not in dropped)


def trailers_passed_on(trailers: Mapping[str, str]) -> Mapping[str, str]:
    return passed_on(trailers, _NEVER_TRAILERS) if trailers else trailers


def wants_websocket(request: web.BaseRequest) -> bool:
    if request.headers.get("Upgrade", "").lower() != "websocket" or request.version < (1, 1):
        return False
    return "upgrade" in _connection_options(request.headers)


def for_service(
    request: web.BaseRequest, address: str, prefix: str | None, private: Iterable[str]
) -> CIMultiDict[str]:
    """`prefix` is the route that was taken off its path. `private` are names in lower case."""
    headers = passed_on(request.headers, [*private, "x-forwarded-prefix"])
    headers.setdefault("Host", address)
    if "Transfer-Encoding" in request.headers:
        headers["Transfer-Encoding"] = "chunked"
    headers.update(UPGRADE if wants_websocket(request) else {"Connection": "close"})
    headers.add("Via", f"{request.version.major}.{request.version.minor} ray-slots")
    headers.add("X-Forwarded-For", request.remote or "")
    if prefix is not None:
        headers["X-Forwarded-Prefix"] = prefix
    return headers


def for_client(reply: Mapping[str, str], prefix: str | None, host: str) -> CIMultiDict[str]:
    """The service's own paths are put under its route."""
    headers = passed_on(reply)
    if not prefix:
        return headers
    return CIMultiDict(
        (name, _under_route(name, value, prefix, host)) for name, value in headers.items()
    )


def _under_route(name: str, value: str, prefix: str, host: str) -> str:
    if name.lower() in ("location", "content-location"):
        return routing.under_route(value, prefix, host)
    if name.lower() == "set-cookie" and (path := re.search(r"(?i); *path=(/[^;]+)", value)):
        moved = routing.under_route(path[1], prefix, host)
        return value[: path.start(1)] + moved + value[path.end(1) :]
    return value

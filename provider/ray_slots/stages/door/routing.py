"""Which stage a request is for, and the fields that it has."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterable, Mapping
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlencode, urlsplit

from ray_slots.model.spec import Http

_SERVES_PORT = 8000
_MOVE_ONE = (
    "Ray Serve's default port is 8000 too. To use both, give Serve another in its `http_options`,"
    " or change `provider.http.listen`"
)


class Match(NamedTuple):
    route: str
    target: str  # As the service gets it.


def serve_notice(http: Http) -> str:
    return _MOVE_ONE if http.port == _SERVES_PORT else ""


def find_route(routes: Iterable[str], target: str) -> Match | None:
    """The longest route that the request is below."""
    for route in sorted(routes, key=len, reverse=True):
        prefix = route.rstrip("/")
        rest = target.removeprefix(prefix)
        if target.startswith(prefix) and rest[:1] in ("", "/", "?"):
            return Match(route, rest if rest.startswith("/") else f"/{rest}")
    return None


def route_of_page(routes: Iterable[str], headers: Mapping[str, str]) -> str | None:
    """That of the page which has made this request, not knowing that it is under a route."""
    with contextlib.suppress(ValueError):  # It is no URL.
        page = urlsplit(headers.get("referer", ""))
        if page.netloc == headers.get("host") and (found := find_route(routes, page.path)):
            return found.route.rstrip("/") or None
    return None


def under_route(location: str, prefix: str, host: str) -> str:
    """A service's redirect to one of its own paths, as the client has to follow it."""
    own = re.match(rf"(?i)(https?://{re.escape(host)})?(?=/(?!/))", location)
    if not own or find_route([prefix], location[own.end() :]):
        return location
    return f"{own[0]}{prefix}{location[own.end() :]}"


def plain_path(target: str) -> str:
    return unquote(target.partition("?")[0]).rstrip("/")


def query(target: str) -> dict[str, str]:
    return dict(parse_qsl(target.partition("?")[2]))


def words(target: str) -> list[str]:
    """Each part of its path, and each value of its query."""
    return [*map(unquote, target.partition("?")[0].split("/")), *query(target).values()]


def field(name: str, content_type: str, body: bytes) -> str | None:
    """From a JSON object or a form. A multipart body may be only the beginning of one."""
    if boundary := _boundary(content_type):
        found = _multipart_field(name, boundary, body)
        return found[1].decode(errors="replace") if found else None
    try:  # curl calls JSON a form, unless it is told better.
        value = json.loads(body).get(name)
    except (ValueError, AttributeError, RecursionError):
        is_form = content_type.lower().startswith("application/x-www-form-urlencoded")
        return dict(parse_qsl(body.decode("latin-1"))).get(name) if is_form else None
    return str(value) if isinstance(value, (str, int)) else None


def with_field(name: str, value: str, content_type: str, body: bytes) -> bytes:
    """For a body in which `field` has found it."""
    if boundary := _boundary(content_type):
        found = _multipart_field(name, boundary, body)
        assert found
        return body[: found.start(1)] + value.encode() + body[found.end(1) :]
    try:
        return json.dumps({**json.loads(body), name: value}).encode()
    except (ValueError, TypeError, RecursionError):
        return with_parameter(name, value, body.decode("latin-1")).encode("latin-1")


def with_parameter(name: str, value: str, form: str) -> str:
    """In a query or a form. The others stay as they were written."""
    pairs = form.split("&")
    new = urlencode({name: value})
    return "&".join(new if unquote(pair.partition("=")[0]) == name else pair for pair in pairs)


def _boundary(content_type: str) -> str | None:
    found = re.search(r'(?i)^multipart/.*boundary=(?:"([^"]+)"|([^;\s]+))', content_type)
    return found[1] or found[2] if found else None


def _multipart_field(name: str, boundary: str, body: bytes) -> re.Match[bytes] | None:
    mark = re.escape(f"--{boundary}".encode(errors="surrogateescape"))
    other_headers = rb"(?:[^\r]{1,4096}\r\n){0,8}?"
    disposition = rb'(?i:content-disposition):[^\r]*[; ]name="?%s(?![^";\r])[^\r]*\r\n'
    headers = other_headers + disposition % re.escape(name.encode()) + other_headers
    return re.search(rb"%s\r\n%s\r\n([^\r]*)\r\n%s" % (mark, headers, mark), body)

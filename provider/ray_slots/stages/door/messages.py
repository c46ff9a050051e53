"""HTTP/1.1 messages, read strictly (RFC 9112), so that no service can frame them otherwise."""

from __future__ import annotations

import re
from collections.abc import AsyncIterator, Iterable

from ray_slots.stages.connection import Connection

LONGEST_HEAD = 2**17
CHUNKED, UNTIL_CLOSE = -1, -2  # In place of a length.
_TOKEN = r"[!#$%&'*+.^_`|~0-9A-Za-z-]+"
_HEAD_END = re.compile(rb"\n\r?\n")
_FIELD = re.compile(rf"(?m)^({_TOKEN}):[ \t]*([^\0\r\n]*)\r?\n")
_REQUEST_LINE = re.compile(rf"({_TOKEN}) ([^\0- \x7f]+) HTTP/(\d\.\d)\r?")
_STATUS_LINE = re.compile(r"HTTP/1\.[01] ([1-9]\d\d) ?([^\0\r]*)\r?")
_CHUNK_LINE = re.compile(rb"([0-9a-fA-F]{1,15})[ \t]*(;[^\r\n]*)?\r\n")
_PER_HOP = frozenset(
    ("connection", "keep-alive", "proxy-connection", "proxy-authenticate", "proxy-authorization")
) | {"te", "transfer-encoding", "upgrade", "expect", "content-length"}
Fields = list[tuple[str, str]]


class Refused(Exception):
    """The door answers this itself."""

    def __init__(self, status: int, text: str, code: str = "") -> None:
        super().__init__(text)
        self.status, self.code = status, code


class Head:
    """Its text is Latin-1, which keeps every byte."""

    def __init__(self, text: str) -> None:
        self.first_line, _, rest = text.partition("\n")
        found = _FIELD.findall(rest)
        if len(found) != rest.count("\n"):
            raise Refused(400, "a header is malformed")
        self.fields: Fields = [(name, value.rstrip(" \t")) for name, value in found]
        self.named: dict[str, str] = {}  # In lower case. Repeats are joined by commas.
        for name, value in self.fields:
            key = name.lower()
            self.named[key] = f"{self.named[key]}, {value}" if key in self.named else value
        self.options = {
            each.strip() for each in self.named.get("connection", "").lower().split(",")
        }

    def passed_on(self, without: Iterable[str] = ()) -> Fields:
        own = _PER_HOP.union(self.options - {"host"}, without)
        return [each for each in self.fields if each[0].lower() not in own]

    def length(self, default: int) -> int:
        coding, length = self.named.get("transfer-encoding"), self.named.get("content-length")
        if coding is not None:
            if length is not None or not coding.lower().endswith("chunked"):
                raise Refused(400, "the length of the body is ambiguous")
            if coding.lower() != "chunked":
                raise Refused(501, "the only transfer coding that passes is chunked")
            return CHUNKED
        if length is None:
            return default
        (value, *others) = {each.strip() for each in length.split(",")}
        if others or not (value.isascii() and value.isdigit() and len(value) < 19):
            raise Refused(400, "Content-Length is not one number")
        return int(value)


class RequestHead(Head):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        if not (line := _REQUEST_LINE.fullmatch(self.first_line)):
            raise Refused(400, "the request line is malformed")
        self.method, self.target, self.version = line.groups()
        if self.version[0] != "1":
            raise Refused(505, "only HTTP/1.0 and HTTP/1.1 are served")
        self.is_old = self.version == "1.0"
        host = self.named.get("host")
        if (host is None and not self.is_old) or "," in (host or ""):
            raise Refused(400, "a request has one Host header")
        if self.is_old and "transfer-encoding" in self.named:
            raise Refused(400, "HTTP/1.0 has no Transfer-Encoding")
        if self.target[0] != "/" and (
            url := re.match(r"(?i)https?://([^/?@]+)(?![^/?])/?", self.target)
        ):
            self.target, self.named["host"] = f"/{self.target[url.end() :]}", url[1]
            self.fields = [("Host", url[1]), *(f for f in self.fields if f[0].lower() != "host")]
        self.size = self.length(0)
        self.keeps_alive = (
            "keep-alive" in self.options if self.is_old else "close" not in self.options
        )
        wants_upgrade = "upgrade" in self.options and not self.is_old
        self.is_websocket = wants_upgrade and self.named.get("upgrade", "").lower() == "websocket"


class ReplyHead(Head):
    def __init__(self, text: str, method: str) -> None:
        super().__init__(
            re.sub(r"\r?\n[ \t]+", " ", text) if "\n " in text or "\n\t" in text else text
        )
        if not (line := _STATUS_LINE.fullmatch(self.first_line)):
            raise Refused(502, "the status line is malformed")
        self.status, self.reason = int(line[1]), line[2]
        self.has_body = method != "HEAD" and self.status >= 200 and self.status not in (204, 304)
        self.size = self.length(UNTIL_CLOSE) if self.has_body else 0


async def read_head(connection: Connection) -> str | None:
    """With the end of its last line. None if the connection ends first."""
    buffer, searched = connection.buffer, 0
    while True:
        while buffer.startswith((b"\r", b"\n")):  # Some clients end a body with an empty line.
            del buffer[0]
        if (end := _HEAD_END.search(buffer, searched)) and end.start() < LONGEST_HEAD:
            size = end.start() + 1
            return connection.take(end.end())[:size].decode("latin-1")
        if len(buffer) >= LONGEST_HEAD:
            status = 431 if b"\n" in buffer[:LONGEST_HEAD] else 414
            raise Refused(status, f"the head is longer than {LONGEST_HEAD // 1024} KiB")
        searched = max(0, len(buffer) - 2)
        if not await connection.more():
            return None


def head_bytes(first_line: str, fields: Fields) -> bytes:
    lines = "".join([f"{name}: {value}\r\n" for name, value in fields])
    return f"{first_line}\r\n{lines}\r\n".encode("latin-1")


class Body:
    """It raises EOFError if it is cut short, and `Refused` if its chunks are malformed."""

    def __init__(self, connection: Connection, size: int) -> None:
        self.is_read = size == 0
        self.trailers: Fields = []
        self._connection, self._size, self._left = connection, size, max(0, size)
        self._is_in_chunk = False

    def at_hand(self) -> bytes:
        """All of it, if its length is known and it has come."""
        if not (0 < self._left <= len(self._connection.buffer) and self._size > 0):
            return b""
        data, self._left, self.is_read = self._connection.take(self._left), 0, True
        return data

    async def _line(self) -> bytes:
        buffer = self._connection.buffer
        while not (end := buffer.find(b"\n") + 1):
            if len(buffer) > LONGEST_HEAD:
                raise Refused(400, "a chunk is malformed")
            if not await self._connection.more():
                raise EOFError
        return self._connection.take(end)

    async def _begin_chunk(self) -> None:
        is_framed = not self._is_in_chunk or await self._line() == b"\r\n"
        if not (is_framed and (line := _CHUNK_LINE.fullmatch(await self._line()))):
            raise Refused(400, "a chunk is malformed")
        self._left, self._is_in_chunk, text = int(line[1], 16), True, b"\n"
        if not self._left:
            while (each := await self._line()) != b"\r\n":
                if len(text := text + each) > LONGEST_HEAD:
                    raise Refused(431, "the trailers are too long")
            self.trailers = Head(text.decode("latin-1")).passed_on(["host", "authorization"])
            self.is_read = True

    async def read(self) -> bytes:
        """The next part. Empty at its end."""
        if self._size == CHUNKED and not (self._left or self.is_read):
            await self._begin_chunk()
        if self.is_read:
            return b""
        if self._size == UNTIL_CLOSE:
            data = await self._connection.read()
            self.is_read = not (data or self._connection.was_reset)
        else:
            data = await self._connection.read(self._left)
            self._left -= len(data)
            self.is_read = self._size > 0 and not self._left
        if not (data or self.is_read):
            raise EOFError
        return data

    async def __aiter__(self) -> AsyncIterator[bytes]:
        while data := await self.read():
            yield data

    def last_chunk(self) -> bytes:
        return head_bytes("0", self.trailers)


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data) if data else b""

"""The requests that the door turns down itself, and how it says so."""

from __future__ import annotations

from aiohttp import web

_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    405: {"Allow": "POST"},
    502: {"X-Should-Retry": "false"},  # OpenAI's clients would send it again.
    503: {"Retry-After": "1"},
}


class Refusal(Exception):
    def __init__(self, status: int, text: str, openai_code: str | None = None) -> None:
        super().__init__(f"ray-slots: {text}")
        self.status = status
        self._openai_code = openai_code

    def as_text(self) -> web.Response:
        headers = {"X-Content-Type-Options": "nosniff", **_HEADERS.get(self.status, {})}
        body = f"{self}\n".encode(errors="replace")
        return web.Response(
            status=self.status,
            body=body,
            content_type="text/plain",
            charset="utf-8",
            headers=headers,
        )

    def as_openai_error(self) -> web.Response:
        error = {
            "message": str(self),
            "type": "server_error" if self.status >= 500 else "invalid_request_error",
            "param": None,
            "code": self._openai_code,
        }
        headers = _HEADERS.get(self.status)
        return web.json_response({"error": error}, status=self.status, headers=headers)

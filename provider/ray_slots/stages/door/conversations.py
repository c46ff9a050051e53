"""The names by which requests belong together: a stage's `job_id`, OpenAI's ids and Gradio's."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Mapping
from typing import Any

from ray_slots.policy.dispatch import Grant, Lane, Names
from ray_slots.stages.door import routing

LONGEST_JOB_BODY = 2**20
_LONGEST_NAME = 1000
_OPENAI = re.compile(r"(/v1)?/(responses|conversations|videos|files|uploads|batches)\b")
_GRADIO = re.compile(r"/gradio_api/|/queue/(join|data)\b|/heartbeat/")
_GRADIO_FILES = re.compile(r"/gradio_api/(upload|file=)")
_GRADIO_HEARTBEAT = re.compile(r"(?:/gradio_api)?/heartbeat/([^/?]+)")
_GRADIO_SESSION = re.compile(rb'"session_hash"\s*:\s*"([^"\\]{1,200})"')
_ID_FIELDS = rb"previous_response_id|conversation|(?:input_)?file_id|video_id|id"
_EARLIER_ID = re.compile(rb'"(?:%s)"\s*:\s*"([^"\\]{1,200})"' % _ID_FIELDS)
_FIRST_EVENT = re.compile(rb"(?m)^data: ?(\{.*)\r?\n")
_UNFINISHED = ("queued", "in_progress", "validating", "finalizing")  # As OpenAI's API says it.
_FINISHED = re.compile(r"(?i)complete|succe|done|finish|fail|error|cancel|expire|incomplete")
_GONE = (404, 410)


def is_stateful(target: str) -> bool:
    """Whether it is a call of OpenAI's or Gradio's that may hand out a name, or use one."""
    return bool(_OPENAI.match(target) or _GRADIO.match(target))


def is_heartbeat(target: str) -> bool:
    """Gradio keeps this request open for as long as its page is."""
    return bool(_GRADIO_HEARTBEAT.match(target))


def ids(target: str, body: bytes | bytearray) -> tuple[str, ...]:
    """All that could be an id which a service has handed out."""
    in_body = (found.decode(errors="replace") for found in _EARLIER_ID.findall(body))
    return (*routing.words(target), *in_body)


def gradios_names(target: str, body: bytes | bytearray, client: str) -> Names | None:
    """A client names its own session. Its files carry no name, so they go by its address."""
    if not _GRADIO.match(target):
        return None
    files, latest = f"files of {client}", f"latest of {client}"
    if _GRADIO_FILES.match(target):
        is_upload = "/upload" in target
        return Names(known=(latest,), own=(latest, files) if is_upload else ())
    in_path, in_body = _GRADIO_HEARTBEAT.match(target), _GRADIO_SESSION.search(body)
    session = routing.query(target).get("session_hash") or (in_path and in_path[1])
    session = session or (in_body and in_body[1].decode(errors="replace"))
    if not session:
        return Names(known=(*routing.words(target), files), own=(latest,))
    session = f"session {session[:_LONGEST_NAME]}"
    return Names(known=(session, files), own=(session, latest))


class ReplyReader:
    """Notes the names that one reply hands out, and what it says of a job, before its client."""

    def __init__(self, lane: Lane, grant: Grant, method: str, target: str) -> None:
        self._lane = lane
        self._grant = grant
        self._method = method
        self._target = target
        self._kept = bytearray()
        self._is_reading = self._is_stream = False
        pin = lane.pins.by_name.get(grant.job)
        is_over = pin is not None and pin.busy_until <= time.monotonic() + lane.stage.quiet_s
        self._finished_job = grant.job if is_over else ""  # Whatever this reply says, it stays so.

    def begin(self, status: int, headers: Mapping[str, str]) -> None:
        kind = headers.get("Content-Type", "")
        self._is_stream = "event-stream" in kind
        self._is_reading = self._is_stream or "json" in kind
        is_result = status == 200 and not self._is_reading
        is_deleted = status < 300 and self._method == "DELETE"
        if job := self._grant.job:
            is_over = is_result or is_deleted or status in _GONE
            self._is_reading &= not is_over
            self._note_job(job, is_finished=is_over)

    def hear(self, data: bytes) -> None:
        if not self._is_reading:
            return
        self._kept += data
        if len(self._kept) > LONGEST_JOB_BODY:
            self._is_reading = False
            if self._grant.job:  # Nothing but a result is that long.
                self._note_job(self._grant.job, is_finished=True)
        elif self._is_stream and (event := _FIRST_EVENT.search(self._kept)):
            self._is_reading = False
            first = _json_object(event[1])
            self._note_ids(first.get("response", first))
        elif not self._is_stream and data.rstrip().endswith(b"}"):
            self._note_ids(_json_object(self._kept))

    def _note_ids(self, reply: Any) -> None:
        if not (reply and isinstance(reply, dict)):
            return
        openais = _name(reply.get("id")) if _OPENAI.match(self._target) else ""
        gradios = _name(reply.get("event_id")) if _GRADIO.match(self._target) else ""
        is_unfinished = reply.get("status") in _UNFINISHED and not self._is_stream
        if job := _name(reply.get(self._lane.stage.job_id)):
            self._note_job(job, _is_finished(reply))
        elif openais and (is_unfinished or reply.get("object") == "video"):
            self._note_job(openais, _is_finished(reply))
        elif openais and openais != self._grant.job:
            self._lane.note_conversation(openais, self._grant.backend)
        elif gradios:
            self._note_job(gradios, is_finished=True)  # Its client asks for the result at once.
        elif self._grant.job:
            self._note_job(self._grant.job, _is_finished(reply))

    def _note_job(self, name: str, is_finished: bool) -> None:
        is_finished |= name == self._finished_job
        self._lane.note_job(name, self._grant.backend, is_finished, time.monotonic())


def _json_object(text: bytes | bytearray) -> dict[str, Any]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}


def _name(value: object) -> str:
    return str(value)[:_LONGEST_NAME] if isinstance(value, (str, int)) else ""


def _is_finished(reply: Mapping[str, Any]) -> bool:
    """Whether the client now has all that it will get."""
    status = reply.get("status") or reply.get("state") or reply.get("task_status")
    if reply.get("object") == "video" and status == "completed":  # It has yet to be downloaded.
        return False
    says_so = any(reply.get(flag) is True for flag in ("done", "finished"))
    return says_so or bool(isinstance(status, str) and _FINISHED.match(status))

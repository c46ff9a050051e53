"""One live conversation with a host program. When it breaks it stays broken; make another."""

from __future__ import annotations

import io
import itertools
import json
import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from ray_slots.errors import Refused, SlotsError, TransientError
from ray_slots.model.nodes import Snapshot
from ray_slots.protocol import calls, wire
from ray_slots.protocol.codec import decode, encode
from ray_slots.protocol.messages import Request, name_of, read_reply
from ray_slots.system.runtime import Runtime
from ray_slots.transport import bundle
from ray_slots.transport.bundle import MARK
from ray_slots.transport.channel import Channel

CALL_S = 60.0
_BOOT_S = 60.0
_GREETING_S = 20.0
_BUFFER_BYTES = 2**16


R = TypeVar("R")


@dataclass
class _PendingCall:
    done: threading.Event
    answer: calls.Answer | None = None


class _Received(io.RawIOBase):
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._channel.receive(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class Link:
    def __init__(
        self, host: str, channel: Channel, on_snapshot: Callable[[Snapshot], None], runtime: Runtime
    ) -> None:
        self.broken = runtime.event()
        self.failure = ""
        self._host = host
        self._channel = channel
        self._on_snapshot = on_snapshot
        self._runtime = runtime
        self._sending = runtime.lock()
        self._numbers = itertools.count()
        self._waiting: dict[int, _PendingCall] = {}
        self._lines = io.BufferedReader(_Received(channel), _BUFFER_BYTES)
        try:
            self._boot()
        except (OSError, EOFError) as error:
            self.close(self._explain(error))
            raise TransientError(self.failure) from None
        except BaseException:
            self.close()
            raise
        runtime.spawn(f"listening to host {host}", self._listen)

    def _boot(self) -> None:
        deadline = self._runtime.now() + _BOOT_S
        for line in self._lines:
            if self._runtime.now() > deadline:
                raise TimeoutError
            if not line.startswith(MARK.encode()):
                continue  # Whatever the host's shell start-up files print.
            said = json.loads(line[len(MARK) :])
            if "error" in said:
                raise SlotsError(said["error"])
            if "ready" in said:
                return
            self._channel.send(bundle.archive())
        raise EOFError

    def _listen(self) -> None:
        greeted = self._runtime.now()
        try:
            for line in self._lines:
                if not line.endswith(b"\n"):
                    break
                answer = decode(calls.Answer, wire.unpack(line, self._lines.read))
                if answer.snapshot:
                    self._on_snapshot(answer.snapshot)
                elif answer.id is not None and (waiter := self._waiting.get(answer.id)):
                    waiter.answer = answer
                    waiter.done.set()
                if self._runtime.now() - greeted > _GREETING_S and self._sending.acquire(False):
                    try:
                        greeted = self._runtime.now()
                        self._channel.send(b"\n")
                    finally:
                        self._sending.release()
            raise EOFError
        except Exception as error:
            self.close(self._explain(error))

    def _explain(self, error: Exception) -> str:
        if isinstance(error, TimeoutError):
            return "the host has stopped answering"
        words = self._channel.last_words().strip().splitlines()[-1:]
        return ": ".join(filter(None, ["the link closed", str(error), *words]))

    def call(self, request: Request[R], timeout_s: float = CALL_S) -> R:
        call = calls.HostCall(next(self._numbers), name_of(type(request)), encode(request))
        waiter = self._waiting[call.id] = _PendingCall(self._runtime.event())
        try:
            if self.broken.is_set():
                raise EOFError
            with self._sending:
                self._channel.send(wire.pack(vars(call)))
            if not waiter.done.wait(timeout_s):
                self.close(f"no reply to `{call.name}` within {timeout_s:.0f} s")
        except (OSError, EOFError) as error:
            self.close(self._explain(error))
        finally:
            del self._waiting[call.id]
        if waiter.answer is None:
            raise TransientError(f"host {self._host}: {self.failure}")
        if waiter.answer.error is not None:
            raise Refused(waiter.answer.error, waiter.answer.soon)
        return read_reply(request, waiter.answer.value)

    def close(self, failure: str = "the link was closed") -> None:
        if self.broken.is_set():
            return
        self.failure = failure
        self.broken.set()
        for waiter in self._waiting.copy().values():
            waiter.done.set()
        self._channel.close()

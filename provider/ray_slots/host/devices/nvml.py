"""GPU readings, taken in a separate process and under a deadline."""

from __future__ import annotations

import contextlib
import json
import os
import subprocess
import threading
import time
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

from ray_slots.model.hardware import Gpu
from ray_slots.protocol.codec import decode
from ray_slots.system import procs
from ray_slots.system.programs import Program

CALL_DEADLINE_S = 5.0
# For loading the driver, and for a GPU's first reading: without persistence mode, that wakes it.
_FIRST_CALL_DEADLINE_S = 30.0


class NoAnswer(Exception):
    def __init__(self, message: str, kind: str = "unreadable") -> None:
        super().__init__(message)
        self.kind = kind  # As for a `Hold`.


class _Crashed(NoAnswer):
    def __init__(self, kind: str) -> None:
        super().__init__("crashed the driver's library", kind)


class Xid(NamedTuple):
    gpu_index: int
    number: int
    instance_id: int | None


class Nvml:
    """One reader process, replaced whenever it hangs or dies."""

    def __init__(self, env: Mapping[str, str], patient: bool = False) -> None:
        """Where nobody waits for the answer, a slow driver can be told from a silent one."""
        self._deadline_s = _FIRST_CALL_DEADLINE_S if patient else CALL_DEADLINE_S
        self._env = {**os.environ, **env}
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._loaded = False
        self._opened: set[int] = set()

    def prepare(self) -> None:
        """Start the process ahead of need. It does not load the driver until the first call."""
        with self._lock, contextlib.suppress(NoAnswer):  # The first call will raise it.
            self._start()

    def count(self) -> int:
        return int(self._call("count"))

    def await_xid(self, indices: list[int], wait_s: float) -> Xid | None:
        found = self._call("xid", indices, int(wait_s * 1000), extra_s=wait_s)
        return Xid(*found) if found else None

    def _call(self, method: str, *arguments: Any, extra_s: float = 0) -> Any:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            if not self._loaded:
                self._exchange("count", (), _FIRST_CALL_DEADLINE_S)
                self._loaded = True
            deadline_s = self._deadline_s
            if method == "read" and arguments[0] not in self._opened:
                self._opened.add(arguments[0])
                deadline_s = _FIRST_CALL_DEADLINE_S
            return self._exchange(method, arguments, deadline_s + extra_s)

    def _start(self) -> None:
        self._discard()
        if self._closed:
            raise NoAnswer("is no longer watched")
        try:
            self._process = subprocess.Popen(
                Program.NVML_READER.command,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # It sends its errors as replies.
                env=self._env,
            )
        except OSError as error:
            raise NoAnswer(f"cannot be read ({error})") from None
        self._loaded = False
        self._opened = set()

    def _exchange(self, method: str, arguments: tuple[Any, ...], deadline_s: float) -> Any:
        process = self._process
        assert process and process.stdin and process.stdout
        # A count is not about any one GPU.
        failure: NoAnswer = _Crashed("unreadable" if method == "count" else "silent")
        with contextlib.suppress(OSError, ValueError):  # Which is that crash.
            process.stdin.write(json.dumps([method, arguments]).encode() + b"\n")
            process.stdin.flush()
            if not procs.readable(process.stdout.fileno(), deadline_s):
                failure = NoAnswer(f"did not answer within {deadline_s:.0f} s", "silent")
            elif "error" in (reply := json.loads(process.stdout.readline())):
                failure = NoAnswer(f"cannot be read ({reply['error']})")
            else:
                return reply["value"]
        self._discard()
        raise failure

    def _discard(self) -> None:
        process, self._process = self._process, None
        if process:
            process.kill()
            for pipe in (process.stdin, process.stdout):
                with contextlib.suppress(OSError):  # A request was left unsent.
                    pipe.close()  # type: ignore[union-attr]
            with contextlib.suppress(subprocess.TimeoutExpired):  # Stuck inside the kernel.
                process.wait(0.5)

    def read(self, index: int, topology: bool = False) -> Gpu:
        # A reader killed from outside says nothing about the GPU, so a crash gets a second try.
        for _ in range(2):
            try:
                return decode(Gpu, self._call("read", index, topology))
            except NoAnswer as error:
                failure, kind = str(error), error.kind
                if not isinstance(error, _Crashed):
                    break
        return Gpu(index, failure=failure, failure_kind=kind, read_at=time.monotonic())

    def let_go(self, indices: Collection[int]) -> None:
        """NVML keeps a GPU open once it has been read. The next call starts a new reader."""
        with self._lock:
            if self._opened.intersection(indices):
                self._discard()

    def close(self) -> None:
        self._closed = True
        if process := self._process:
            process.kill()  # Ends a call in progress, which holds the lock.
        with self._lock:
            self._discard()


OpenNvml = Callable[[bool], Nvml]  # Its argument is `patient`.

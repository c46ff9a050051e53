"""Having one raylet end a worker for want of memory, and no other raylet.

Only a raylet's own memory monitor gives callers an `OutOfMemoryError`, and retries their tasks as
such. It reads the whole host, and Ray has no call that sets it off. So each raylet gets a threshold
that no host reaches, and the one that has to act is shown a full host: for about a quarter of a
second, its readings of /proc/meminfo are changed as a debugger would change them.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import signal
import time
from collections.abc import Callable, Mapping

from ray_slots.system import envvars, procs, store

_THRESHOLD, _PERIOD = "RAY_memory_usage_threshold", "RAY_memory_monitor_refresh_ms"
_USUAL = "0.95"
_PATIENCE_S = 15  # On a busy host, each of the raylet's traced calls waits for a CPU twice.
_SYSCALL, _SEIZE, _INTERRUPT, _MARK_SYSCALLS, _ANY_THREAD = 24, 0x4206, 0x4207, 1, 0x40000000


def for_ray_start(env: Mapping[str, str], is_head: bool) -> dict[str, str]:
    """What to add to `env`. The user's settings for Ray's monitor become those of ours."""
    # With Ray's 1000, the kernel would kill every worker before whatever has filled the host.
    chosen = {"RAY_worker_oom_score_adjustment": env.get("RAY_worker_oom_score_adjustment", "0")}
    if is_head or env.get(_PERIOD) == "0":
        return {**chosen, _PERIOD: "0", envvars.MEMORY_THRESHOLD: ""}
    return {
        **chosen,
        envvars.MEMORY_THRESHOLD: env.get(_THRESHOLD) or _USUAL,
        _THRESHOLD: "0.99999",
        "RAY_max_kill_memory_buffer_bytes": "0",  # One worker at a time.
    }


def threshold(raylets_env: Mapping[str, str]) -> float | None:
    """The part of its memory above which the host is short. None if nothing is to be killed."""
    given = raylets_env.get(envvars.MEMORY_THRESHOLD)
    return float(given) if given else None


def is_worker(command_line: str) -> bool:
    return command_line.startswith("ray::")


def show_full_host(raylet: procs.Process, has_acted: Callable[[], bool]) -> None:
    """Call this in a thread of its own: the kernel lets go of the raylet when that ends.

    Nobody else may wait for children meanwhile. Where tracing is forbidden, nothing happens.
    """
    ptrace = ctypes.CDLL(None).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    folder = f"/proc/{raylet.pid}"
    with open(f"{folder}/mem", "r+b", buffering=0) as memory:
        threads = [
            thread
            for thread in map(int, os.listdir(f"{folder}/task"))
            if store.text(f"{folder}/task/{thread}/comm").startswith(("raylet", "MemoryMonitor"))
            and procs.alive(raylet)
            and not ptrace(_SEIZE, thread, 0, _MARK_SYSCALLS)
            and not ptrace(_INTERRUPT, thread, 0, 0)
        ]
        deadline = time.monotonic() + _PATIENCE_S
        while threads and time.monotonic() < deadline and not has_acted():
            stops = [os.waitpid(thread, _ANY_THREAD | os.WNOHANG) for thread in threads]
            for thread, status in (each for each in stops if each[0]):
                if not os.WIFSTOPPED(status):
                    threads.remove(thread)
                    continue
                is_syscall = os.WSTOPSIG(status) == signal.SIGTRAP | 0x80
                if is_syscall:
                    _change_reading(folder, thread, memory.fileno())
                is_signal = not (is_syscall or status >> 16)
                ptrace(_SYSCALL, thread, 0, os.WSTOPSIG(status) if is_signal else 0)
            if not any(thread for thread, _ in stops):
                time.sleep(0.0002)


def _change_reading(folder: str, thread: int, memory: int) -> None:
    """If the thread has just read /proc/meminfo, leave it 1 kB. Ray takes 0 for unknown."""
    with contextlib.suppress(OSError, ValueError, OverflowError):  # It is some other call.
        _, file, buffer, *_ = store.text(f"{folder}/task/{thread}/syscall").split()
        if os.readlink(f"{folder}/fd/{int(file, 16)}") == "/proc/meminfo":
            text = os.pread(memory, 128, int(buffer, 16))
            if found := re.match(rb"MemTotal:.*\n.*\nMemAvailable: *(\d+)", text):
                os.pwrite(memory, b"1".rjust(len(found[1])), int(buffer, 16) + found.start(1))

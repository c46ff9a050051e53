"""Keeps a process that has locked no GPU from using one, and fit to be forked by one that has."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import struct
import sys
from collections.abc import Callable
from typing import NoReturn

from ray_slots.system import store

NVML = "libnvidia-ml.so"
_NOT_INITIALISED, _CUDA_VERSION = 3, 11030
_JUMPS = {  # Machine code, before and after the address to go to.
    "x86_64": (b"\x48\xb8", b"\xff\xe0"),  # mov rax, ADDRESS; jmp rax
    "aarch64": (struct.pack("<II", 0x58000050, 0xD61F0200), b""),  # ldr x16, ADDRESS; br x16
}


def _loaded(name: str) -> list[ctypes.CDLL]:
    paths = re.findall(rf"/\S*/{re.escape(name)}\S*", store.text("/proc/self/maps"))
    return [ctypes.CDLL(path) for path in set(paths)]


def _swap_code(address: int, code: bytes) -> bytes:
    with open("/proc/self/mem", "r+b", buffering=0) as memory:
        before = os.pread(memory.fileno(), len(code), address)
        os.pwrite(memory.fileno(), code, address)
    return before


def divert_cuda(instead: Callable[[], NoReturn]) -> Callable[[], None]:
    """Have `cuInit` call that instead, until the result is called. All use of CUDA begins there."""
    try:
        driver = ctypes.CDLL("libcuda.so.1")  # Loading it initialises nothing.
    except OSError:
        return lambda: None
    entries = [ctypes.cast(driver.cuInit, ctypes.c_void_p), ctypes.c_void_p()]
    with contextlib.suppress(AttributeError):  # CUDA's runtime asks like this since 11.3.
        flags = ctypes.c_uint64(0)
        driver.cuGetProcAddress(b"cuInit", ctypes.byref(entries[1]), _CUDA_VERSION, flags)
    callback, (before, after) = ctypes.CFUNCTYPE(None)(instead), _JUMPS[os.uname().machine]
    jump = before + bytes(ctypes.cast(callback, ctypes.c_void_p)) + after
    addresses = {symbol.value for symbol in entries if symbol.value}
    replaced = [(address, _swap_code(address, jump)) for address in addresses]

    def restore(keep_alive: object = callback) -> None:
        for address, code in reversed(replaced):
            _swap_code(address, code)

    return restore


def has_cuda() -> bool:
    """This also sees a copy of the driver that was loaded by its path. Asking starts nothing."""
    count = ctypes.byref(ctypes.c_int())
    return any(
        library.cuDeviceGetCount(count) != _NOT_INITIALISED for library in _loaded("libcuda.so")
    )


def start_nvml() -> None:
    with contextlib.suppress(OSError):  # Its user will find that out too.
        ctypes.CDLL(f"{NVML}.1").nvmlInit_v2()


def stop_nvml() -> None:
    """It holds every GPU open, and does not work across a fork. It counts its initialisations."""
    for library in _loaded(NVML):
        for _ in range(1000):
            if library.nvmlShutdown():
                break


def restart_nvml() -> None:
    """In a fork: as often as any copy of `pynvml` believes that it has been initialised."""
    for name in [name for name in sys.modules if name.endswith("pynvml")]:
        for _ in range(vars(sys.modules[name]).get("_nvmlLib_refcount", 0)):
            start_nvml()

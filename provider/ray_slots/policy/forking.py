"""Whether imports that were made under one environment will do for a process that has another."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass

# What compiled code reads as it is loaded cannot be watched, so these prefixes stand for it.
_READ_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "TZ", "HOME", "MALLOC_", "GLIBC_", "GRPC_")
_READ_BY_LIBRARIES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "ARROW_", "ONEDNN_", "DNNL_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "TF_", "XLA_", "JAX_"),
)
THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# A fork sees to these itself, or they are read only when they are needed.
_APPLIED_AFTER = ("PYTHONPATH", "PYTHONUNBUFFERED", "PYTHONBREAKPOINT", *THREAD_COUNTS)
# These differ from one node or process to the next, and are nobody's settings.
_INCIDENTAL = ("RAY_", "_", "SSH_", "XDG_SESSION", "TMUX_TMPDIR", "PWD", "OLDPWD", "SHLVL", "PATH")
# What these look for when they go through every variable. Any other module may use any of them.
_SOUGHT = {"tqdm.utils": "TQDM_", "urllib.request": "(?i).*_proxy$"}
GPUS = "CUDA_VISIBLE_DEVICES"
GPU_COUNT = "the number of GPUs"  # In `readers`, as if it were a variable.


@dataclass(frozen=True)
class EnvironmentUse:
    """What imports have made of their environment."""

    env: Mapping[str, str]
    readers: Mapping[str, str]  # By variable: the first module that read it.
    scanners: Collection[str] = ()  # Those that went through all of them.
    has_libraries: bool = False  # Whether anything but Ray has been imported.


def _gpu_count(env: Mapping[str, str]) -> int:
    return len(env.get(GPUS, "").replace(",", " ").split())


def obstacle(
    env_use: EnvironmentUse, env: Mapping[str, str], unsettled: Collection[str]
) -> str | None:
    """`unsettled` variables have yet to get the value that a fresh import would see."""
    changed = {name for name, _ in env_use.env.items() ^ env.items()}
    if _gpu_count(env_use.env) != _gpu_count(env):
        changed.add(GPU_COUNT)
    unwatched = _READ_AT_START + _READ_BY_LIBRARIES if env_use.has_libraries else _READ_AT_START
    for name in sorted(changed.union(unsettled)):
        if reader := env_use.readers.get(name):
            return f"{reader} read {name} at import, and it now differs"
        if name in (*_APPLIED_AFTER, GPUS, GPU_COUNT):
            continue
        if name.startswith(unwatched):
            return f"{name} differs, and may have been read at import"
        for scanner in env_use.scanners if not name.startswith(_INCIDENTAL) else ():
            if re.match(_SOUGHT.get(scanner, ""), name):
                return f"{scanner} read every variable at import, and {name} now differs"
    return None

"""Whether imports that one process has made will do for another, which was started otherwise."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

# What compiled code reads as it is loaded cannot be watched, so these prefixes stand for it.
_READ_AT_START = ("PYTHON", "LD_", "LANG", "LC_", "TZ", "HOME", "MALLOC_", "GLIBC_", "GRPC_")
_READ_BY_LIBRARIES = (
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "NPY_", "ARROW_", "ONEDNN_", "DNNL_"),
    *("TORCH_", "PYTORCH_", "ATEN_", "C10_", "TF_", "XLA_", "JAX_"),
)
THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")
# A fork sees to these itself, or they are read only when they are needed.
_APPLIED_AFTER = ("PYTHONPATH", "PYTHONUNBUFFERED", "PYTHONBREAKPOINT", *THREAD_COUNTS)
GPUS = "CUDA_VISIBLE_DEVICES"
GPU_COUNT = "the number of GPUs"  # In `readers`, as if it were a variable.
# These differ from one node or process to the next, and are no library's settings.
_INCIDENTAL = rf"RAY_|_|SSH_|XDG_SESSION|(TMUX_TMPDIR|(OLD)?PWD|SHLVL|PATH|{GPUS})$"
# What these look for when they go through every variable, whoever has called them.
SOUGHT = {
    "tqdm.utils": "TQDM_",
    "urllib.request": "(?i).*_proxy$",
    "fsspec.config": "FSSPEC_",
    "wsgiref.handlers": "$",  # Nothing: a fork renews its copy.
    "diffusers.utils.import_utils": "COLAB_",
}


@dataclass
class VariableUse:
    """What imports have made of their environment."""

    env: Mapping[str, str]
    has_libraries: bool = False  # Whether anything but Ray has been imported.
    readers: dict[str, str] = field(default_factory=dict)  # By variable: the first to read it.
    # Those that went through all of them, and whether they may have used even a slot's own.
    scanners: dict[str, bool] = field(default_factory=dict)
    changes: dict[str, str | None] = field(default_factory=dict)  # None: it was removed.


@dataclass
class ArgumentUse:
    argv: Sequence[str]
    reader: str = ""  # Of the arguments.
    name_reader: str = ""  # Of the program's name.


def _gpu_count(env: Mapping[str, str]) -> int:
    return len(env.get(GPUS, "").replace(",", " ").split())


def variable_obstacle(
    use: VariableUse, env: Mapping[str, str], unsettled: Collection[str] = ()
) -> str | None:
    """`unsettled` variables have yet to get the value that a fresh import would see."""
    changed = {name for name, _ in use.env.items() ^ env.items()}
    if _gpu_count(use.env) != _gpu_count(env):
        changed.add(GPU_COUNT)
    unwatched = _READ_AT_START + _READ_BY_LIBRARIES if use.has_libraries else _READ_AT_START
    for name in sorted(changed.union(unsettled)):
        if reader := use.readers.get(name):
            return f"{reader} read {name} at import, and it now differs"
        is_setting = name not in (*_APPLIED_AFTER, GPU_COUNT)
        if is_setting and name.startswith(unwatched):
            return f"{name} differs, and may have been read at import"
        for scanner, uses_all in use.scanners.items():
            if scanner in SOUGHT:
                matters = bool(re.match(SOUGHT[scanner], name))
            else:
                matters = uses_all or (is_setting and not re.match(_INCIDENTAL, name))
            if matters:
                return f"{scanner} had every variable at import, and {name} now differs"
    return None


def inherited(use: VariableUse, env: Mapping[str, str]) -> dict[str, str]:
    """`env` without the imports' own changes, which a fork has, and its children get from it."""
    undone = {name for name, value in use.changes.items() if env.get(name) == value}
    given = {name: value for name, value in use.env.items() if name in undone}
    return {**{name: value for name, value in env.items() if name not in undone}, **given}


def argument_obstacle(use: ArgumentUse, argv: Sequence[str]) -> str | None:
    if use.reader and list(argv[1:]) != list(use.argv[1:]):
        return f"{use.reader} read the program's arguments at import, and they now differ"
    if use.name_reader and list(argv[:1]) != list(use.argv[:1]):
        return f"{use.name_reader} read the program's name at import, and it now differs"
    return None


def setting_obstacle(
    before: Mapping[str, object], users: Mapping[str, str], wanted: Mapping[str, object]
) -> str | None:
    """`users` has whoever read or changed a setting of the process, such as its umask."""
    for name, user in users.items():
        if wanted[name] != before[name]:
            return f"{user} used the {name} at import, and it now differs"
    return None


def without_login(control_groups: str) -> str:
    """systemd gives each SSH login, and so each new link, a group of its own. The limits that
    matter are those of the user's slice above them."""
    return re.sub(r"(?m)(/user-\d+\.slice)/session-\w+\.scope$", r"\1", control_groups)

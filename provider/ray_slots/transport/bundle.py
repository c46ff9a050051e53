"""The code that a link takes to its host, and the script that starts it there."""

from __future__ import annotations

import base64
import functools
import importlib.metadata
import json
import shlex
import zlib
from pathlib import Path

from ray_slots.model.spec import HostSettings
from ray_slots.protocol.codec import digest
from ray_slots.system import bash, envvars, programs

MARK = "ray-slots-boot:"  # Begins each line of `host/boot.py`.
_PACKAGE = Path(__file__).parent.parent
_BINDING = "ray_slots/_pynvml.py"
_RUN_BOOT = f"import os; exec(os.environ.pop('{envvars.BOOT_SOURCE}'))"
_SCRIPT = """{{
{find_python} ||
{{ echo; echo {no_python}; exit 1; }}
{variable}={boot} exec "$python" {arguments}
}}
"""


@functools.cache
def _files() -> dict[str, str]:
    files = {
        str(path.relative_to(_PACKAGE.parent)): path.read_text(encoding="utf-8")
        for path in sorted(_PACKAGE.rglob("*.py"))
    }
    if _BINDING not in files:  # On the head, this package is itself a copy that has it.
        # Not whatever `import pynvml` finds: an old, unofficial package has that name too.
        binding = importlib.metadata.distribution("nvidia-ml-py").locate_file("pynvml.py")
        files[_BINDING] = Path(str(binding)).read_text(encoding="utf-8")
    return {**files, "CONTENTS": "\n".join(sorted(files))}


@functools.cache
def version() -> str:
    return digest(_files())


@functools.cache
def archive() -> bytes:
    return base64.b64encode(zlib.compress(json.dumps(_files()).encode(), 3)) + b"\n"


def boot_source() -> str:
    return _files()["ray_slots/host/boot.py"]


def arguments(settings: HostSettings) -> list[str]:
    return [*programs.ISOLATED, "-c", _RUN_BOOT, "host", MARK, settings.state_dir, version()]


def remote_script(settings: HostSettings) -> bytes:
    """For `bash -s`. As one block, bash reads all of it and none of what follows."""
    remedy = "the host has no Python 3.9 or later; install one, or name one with `activate`"
    return _SCRIPT.format(
        find_python=bash.find_python(settings.activate),
        no_python=shlex.quote(MARK + json.dumps({"error": remedy})),
        variable=envvars.BOOT_SOURCE,
        boot=shlex.quote(boot_source()),
        arguments=shlex.join(arguments(settings)),
    ).encode()

"""What follows `docker run`."""

from __future__ import annotations

import re
import shlex
from collections.abc import Sequence

from ray_slots.host.container.engine import Engine
from ray_slots.host.devices import limits
from ray_slots.model.containers import Container
from ray_slots.model.spec import HostSettings
from ray_slots.policy import containers
from ray_slots.protocol.codec import digest
from ray_slots.protocol.paths import host_dir
from ray_slots.system import bash, envvars, programs
from ray_slots.system.programs import Program

_LEAST_SHM = 64 * 2**20
_NO_PYTHON = "the image has no Python 3.9 or later; use one that has Ray, or set `activate`"


def owner_label(settings: HostSettings) -> str:
    """Only a container with this label is ever stopped or removed."""
    return f"ray-slots.owner={digest(host_dir(settings))}"


def for_run(
    engine: Engine, container: Container, settings: HostSettings, mounts: Sequence[str]
) -> str:
    """The options, as shell text. The user's come last, so that theirs count."""
    words = [f"--label={owner_label(settings)}", f"--label=ray-slots.cluster={settings.cluster}"]
    words += ["--env=LC_ALL=C.UTF-8", "--env=LANG=C.UTF-8", f"--env={envvars.SCOPE}=container"]
    words += [f"--volume={programs.CODE_DIR}:{programs.CODE_DIR}:ro"]
    words += [f"--volume={folder}:{folder}" for folder in mounts]

    def is_given(flags: str) -> bool:
        return re.search(rf"(^|\s)--({flags})[=\s]", container.options) is not None

    if not is_given("net|network"):
        words.append("--network=host")
    if container.sizes_shm and not is_given("shm-size|ipc"):
        # The slots' object stores are shares of the host's.
        words.append(f"--shm-size={max(_LEAST_SHM, limits.shared_memory())}")
    if engine.name == "podman" and not is_given("pids-limit"):
        words.append("--pids-limit=-1")  # All of the host's nodes would share 2,048 threads.
    is_chosen = is_given("runtime") or "nvidia.com/gpu" in container.options
    if container.finds_runtime and settings.check_gpus and not is_chosen:
        words += containers.gpu_options(engine.gpu_offers(), is_given("gpus"))
    return f"{shlex.join(words)} {container.options}"


def in_python(settings: HostSettings, program: Program, *given: str) -> list[str]:
    """A command for a container, which runs one of our programs with the image's Python."""
    run = shlex.join([*program.isolated_arguments, *given])
    fail = f"{{ echo {shlex.quote(_NO_PYTHON)} >&2; exit 1; }}"
    return ["bash", "-c", f'{bash.find_python(settings.activate)} || {fail}\nexec "$python" {run}']

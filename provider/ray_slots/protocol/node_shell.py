"""What a node's processes can count on: its folder, its variables and its shell."""

from __future__ import annotations

import os
import shlex
import sys
from dataclasses import dataclass

from ray_slots.model.hardware import Gpu
from ray_slots.model.nodes import Launch, Node, is_head
from ray_slots.model.spec import HostSettings
from ray_slots.protocol import paths, records
from ray_slots.system import envvars
from ray_slots.system.bash import login_command
from ray_slots.system.programs import Program

# The variables that tell one node of a host from another, other than its GPUs and Ray's own.
PER_NODE = (
    *(envvars.NODE_DIR, envvars.TYPE, envvars.SLOT, envvars.RANK, envvars.NODE_ID),
    *(envvars.SCOPE, envvars.STARTED_BY_RAY, "TMUX_TMPDIR", "RAY_AUTH_TOKEN_PATH"),
    *(envvars.SUPERVISOR_SOCKET, envvars.NODES_GPUS),
)
# In a node's shell, this before any way of naming `ray` keeps that command to the node.
SHIM = '"${_ray_slots_shim[@]?this is not the shell of a node}"'
# The `ray` that started a node. Only its start commands may have had that on their PATH.
STARTED_RAY = f'{SHIM} "$(cat "${envvars.NODE_DIR}/ray")"'


HEADS_START = "start.json"  # In the head's folder: its `RayStart`.


@dataclass(frozen=True)
class RayStart:
    """A program of Ray's, with all that it takes to run it again."""

    command: tuple[str, ...]
    env: dict[str, str]
    folder: str = "/"


@dataclass(frozen=True)
class NodeSpec:
    """All that a supervisor is told."""

    settings: HostSettings
    launch: Launch
    node: Node
    scope: str
    gpus: tuple[Gpu, ...] = ()
    warm: bool = False
    nodes: int = 1  # How many the cluster can have on this host.

    @property
    def is_head(self) -> bool:
        return is_head(self.launch.slot.name)

    @property
    def has_unread_gpus(self) -> bool:
        """As with `check_gpus: false`. Without a driver, a slot's GPUs are only numbers."""
        return bool(self.launch.slot.gpus and not self.gpus and os.path.exists("/dev/nvidiactl"))

    @property
    def log_path(self) -> str:
        return os.path.join(paths.slot_dir(self.settings, self.launch.slot.name), paths.LOG)

    def path(self, name: str) -> str:
        return os.path.join(self.node.directory, name)


def shell_folder(spec: NodeSpec, on_host: bool) -> str:
    """A node in a container has two shells: one in there, and one on the host."""
    return spec.path("host") if on_host and spec.launch.order else spec.node.directory


def command(spec: NodeSpec, text: str, setup: bool = False, on_host: bool = False) -> list[str]:
    """Setup commands may be what creates the environment, so they run even if `activate` fails."""
    check = "" if setup else '[ "$_activated" = 0 ] || { echo "activate failed" >&2; exit 1; }\n'
    source = f"_is_setup={setup:d}; . {shlex.quote(shell_folder(spec, on_host))}/env.sh\n"
    return login_command(f"{source}{check}eval {shlex.quote(text)}")


def shared_path(path: str, folder: str) -> str:
    """A PATH without what is in that folder of a node's."""
    kept = (
        directory
        for directory in path.split(os.pathsep)
        if not f"{directory}/".startswith(f"{folder}/")
    )
    return os.pathsep.join(kept)


def in_rays_python(program: Program, *given: str) -> str:
    """Shell text for a node. The start hook has noted which Python that is."""
    flag, code = program.arguments  # In double quotes: `--tmux` puts a command in single ones.
    return f'"$(cat "${envvars.NODE_DIR}/python")" {flag} "{code}" {shlex.join(given)}'


def spec_in(node_directory: str) -> NodeSpec | None:
    return records.load(NodeSpec, os.path.join(node_directory, "spec.json"))


def own_spec() -> NodeSpec:
    """The node that this process belongs to."""
    spec = spec_in(os.environ.get(envvars.NODE_DIR, ""))
    if spec is None:
        sys.exit("ray-slots: this shell's node has ended; start a new one with `ray attach`")
    return spec

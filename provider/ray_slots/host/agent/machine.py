"""Everything that the host logic asks of the operating system: time, GPUs, locks, processes."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import shutil
import socket
import subprocess
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import TypeVar

from ray_slots.host.agent import oom_policy
from ray_slots.host.boot import Unsafe, private_dir, users_folder
from ray_slots.host.container import shares
from ray_slots.host.devices.nvml import Nvml
from ray_slots.host.node import folder, port_block
from ray_slots.host.state import changes, disks, gpu_locks, grace, presence, tidy, usage
from ray_slots.host.state.gpu_locks import LockOwner
from ray_slots.model.nodes import Node, token_of
from ray_slots.model.spec import HostSettings
from ray_slots.protocol import control, notices, paths
from ray_slots.protocol.codec import digest, encode
from ray_slots.protocol.messages import Request, name_of
from ray_slots.protocol.node_shell import NodeSpec
from ray_slots.protocol.paths import host_dir
from ray_slots.system import envvars, locks, log, ports, procs, store
from ray_slots.system.errors import HostError
from ray_slots.system.programs import Program
from ray_slots.system.runtime import Runtime

_FENCE = "powering-off"
_START_S = 30
_KNOCK_S = 0.02  # However many there are.
_MOST_EARS = 256
_digest = functools.cache(digest)
R = TypeVar("R")


@dataclass(frozen=True)
class Census:
    scopes: frozenset[str]  # Of the nodes whose supervisor or guard is alive.
    holders: dict[str, LockOwner]  # By GPU lock.
    heads: frozenset[str] = frozenset()  # The slot scopes of heads, and of workers without a GPU.
    notices: frozenset[str] = frozenset()
    near: dict[str, LockOwner] = field(default_factory=dict)  # By GPU lock: who has handed it on.


class Machine:
    def __init__(self, settings: HostSettings, runtime: Runtime) -> None:
        self.runtime = runtime
        self._settings = settings
        self._fence: socket.socket | None = None
        self._posted: dict[str, socket.socket] = {}

    def move_in(self) -> None:
        """What a program that may change things does first."""
        directory = host_dir(self._settings)
        with contextlib.suppress(OSError):  # A claim will meet this again, and report it.
            store.make_dirs(directory)
        log.begin(directory, "host program")
        self.runtime.spawn("tidying", tidy.run, self._settings.state_dir, directory)

    def changes(self) -> Iterator[None]:
        return changes.follow(self._settings.state_dir)

    def knocks(self) -> Iterator[None]:
        """Yields when any cluster's notice has changed."""
        if ear := locks.take(f"ear/{self.runtime.token(8)}", socket.SOCK_DGRAM):
            while True:
                ear.recv(1)
                yield
                time.sleep(_KNOCK_S)

    def post(self, names: Collection[str]) -> None:
        """Hold just these names, the new ones before the old ones go."""
        taken = {name: self._posted.pop(name, None) or locks.take(name) for name in names}
        locks.release(self._posted.values())
        self._posted = {name: lock for name, lock in taken.items() if lock}
        ears = (name for name in locks.held() if name.startswith("ear/"))
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as knocker:
            for name in itertools.islice(ears, _MOST_EARS):
                with contextlib.suppress(OSError):  # Each also looks every few seconds.
                    knocker.sendto(b"\0", socket.MSG_DONTWAIT, locks.address(name))

    def usage_stem(self) -> str:
        return usage.stem(self._settings)

    def open_nvml(self, patient: bool) -> Nvml:
        return Nvml(self._settings.env, patient)

    def lock_name(self, key: str) -> str:
        """A real GPU has one name on the host. A logical one exists only in its `state_dir`."""
        return _digest(key if self._settings.check_gpus else (self._settings.state_dir, key))

    def census(self) -> Census:
        held = locks.held()
        names = [name.split("/") for name in held]
        posted = (name for name in held if name.startswith(notices.KINDS))
        return Census(
            scopes=frozenset("/".join(n[1:]) for n in names if n[0] == "node"),
            holders=gpu_locks.holders(held),
            heads=frozenset(n[-1] for n in names if n[0] == "head"),
            notices=frozenset(itertools.islice(posted, notices.MOST_NAMES)),
            near=gpu_locks.near_nodes(held),
        )

    @contextlib.contextmanager
    def lock_gpus(self, keys: Sequence[str], slot_scope: str) -> Iterator[list[int]]:
        """Descriptors to hand on. Ours close at the end, so only the node's copies count."""
        names = [self.lock_name(key) for key in keys]
        held = locks.take_all(list(map(gpu_locks.of_gpu, names)) or [f"head/{slot_scope}"])
        if held is None:
            raise HostError("another node has just taken the GPU", soon=True)
        whose = slot_scope, self._settings.cluster, self.runtime.wall_time()
        held += filter(None, (locks.take(gpu_locks.owner(name, *whose)) for name in names))
        try:
            if _FENCE in locks.held():  # Looked at with the locks held: see `fence`.
                raise HostError("the host is about to be powered off", soon=True)
            yield [lock.fileno() for lock in held]
        finally:
            locks.release(held)

    def fence(self, raised: bool) -> None:
        """Keep new nodes off the host. Whoever raises it then checks that there are none."""
        if self._fence:
            self._fence.close()
        self._fence = locks.take(_FENCE) if raised else None

    def node_directory(self, node_id: str) -> str:
        """Not in `state_dir`: the paths of Ray's sockets leave room for only 43 characters."""
        try:
            root = private_dir(users_folder("/tmp"))
        except Unsafe as error:
            raise HostError(str(error)) from None
        return os.path.join(root, token_of(node_id))

    @contextlib.contextmanager
    def reserve(self, spec: NodeSpec) -> Iterator[tuple[NodeSpec, list[int]]]:
        """Ports, a folder and the control socket; the socket's descriptor comes first."""
        launch = spec.launch
        directory = self.node_directory(launch.node_id)
        if launch.order:
            shares.open_up(self._settings)
            directory = os.path.join(shares.for_nodes(self._settings), os.path.basename(directory))
        slot_directory = paths.slot_dir(self._settings, launch.slot.name)
        block, held = port_block.reserve(
            self._settings, spec.nodes, launch.slot.cpus, launch.wanted_ports
        )
        try:
            listener = control.listen(spec.scope)
            if listener is None:
                raise HostError("the slot's last supervisor is still ending", soon=True)
            held.insert(0, listener)
            spec = replace(spec, node=replace(spec.node, ports=block, directory=directory))
            try:
                folder.prepare(spec)
                with presence.hold(slot_directory, spec.scope) as alive:
                    yield spec, [*(lock.fileno() for lock in held), alive.fileno()]
            except BaseException:
                shutil.rmtree(directory, ignore_errors=True)
                presence.clear(slot_directory, spec.scope)
                raise
        finally:
            locks.release(held)

    def start(self, spec: NodeSpec, reserved: list[int], gpus: list[int]) -> None:
        handed = {
            "spec": encode(spec),
            "listener": reserved[0],
            "ports": reserved[1:],
            "gpus": gpus,
        }
        result = subprocess.run(
            [*oom_policy.way_out(), *Program.GUARD.command],
            input=json.dumps(handed).encode(),
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            env={**os.environ, envvars.SCOPE: spec.scope},
            pass_fds=[*reserved, *gpus],
            start_new_session=True,
            timeout=_START_S,
        )
        if result.returncode:
            raise HostError(f"the supervisor did not start: {result.stderr.decode()[-400:]}")

    def ask(
        self, scope: str, request: Request[R], timeout_s: float = 2, fds: Sequence[int] = ()
    ) -> R | None:
        """The supervisor's answer, or None if it gives none."""
        try:
            return control.ask(scope, request, timeout_s, fds)
        except (OSError, HostError) as error:
            log.note(f"supervisor {scope} has not answered `{name_of(type(request))}`: {error}")
            return None

    def disk_trouble(self) -> str | None:
        return disks.trouble(self._settings)

    def ports_taken(self, node: Node) -> bool:
        """A raylet skips a worker's port that is in use, but it must have the others."""
        return ports.taken(node.ports.values()) is not None

    def sweep(self, scope: str, grace_s: float) -> bool:
        """End a node without its supervisor's help. True once nothing of it is left."""
        if grace.end_node(procs.tracker(envvars.SCOPE, scope, scope), grace_s):
            return False
        deadline = time.monotonic() + 1  # A dead process's descriptors close a moment later.
        while f"node/{scope}" in locks.held():
            if time.monotonic() > deadline:
                return False  # Its supervisor is in another PID namespace, out of our reach.
            time.sleep(0.01)
        return True

"""Ray's commands and file sync, scoped to one node."""

from __future__ import annotations

import contextlib
import os
import shlex
import time
from collections.abc import Sequence
from typing import Any

from ray.autoscaler.command_runner import CommandRunnerInterface

from ray_slots.config.commands import shell
from ray_slots.errors import SlotsError
from ray_slots.fleet import releases, remote, sync
from ray_slots.fleet.nodes import Nodes
from ray_slots.launcher.teardown import Teardown, cancel_jobs
from ray_slots.launcher.up import Up
from ray_slots.model.lifecycle import Event, State
from ray_slots.model.nodes import HEAD, HEAD_PORTS, NodeView
from ray_slots.protocol import calls, node_shell, paths
from ray_slots.ray_compat import ray_launcher, variables
from ray_slots.retry import _retry
from ray_slots.system import bash
from ray_slots.system.programs import Program
from ray_slots.system.users import caller

_CLAIM_S = 900.0


class SlotCommandRunner(CommandRunnerInterface):
    def __init__(self, nodes: Nodes, node_id: str, up: Up | None) -> None:
        """`up` is given while the commands are those of `ray up`."""
        nodes.find(node_id)  # Which waits for the hosts, if they have yet to report it.
        self._fleet = nodes.fleet
        self._node_id = node_id
        self._up = up
        self._is_new = False  # Whether the head has just been put in a new container.

    @property
    def _is_syncing(self) -> bool:
        return self._up is not None and self._up.is_syncing

    def _node(self) -> NodeView:
        cache = self._fleet.cache
        cache.wait(lambda: not getattr(cache.live.get(self._node_id), "pending", False), _CLAIM_S)
        view = cache.live.get(self._node_id)
        if view is None or view.pending:
            raise SlotsError(f"node {self._node_id} is not running; see `ray-slots events`")
        return view

    def run(
        self,
        cmd: str | None = None,
        timeout: int = 120,
        exit_on_fail: bool = False,
        port_forward: list[tuple[int, int]] | None = None,
        with_output: bool = False,
        environment_variables: dict[str, object] | None = None,
        run_env: str = "auto",
        ssh_options_override_ssh_key: str = "",
        shutdown_after_run: bool = False,
    ) -> Any:
        view = self._node()
        if cmd != "ray stop":  # Which is how `ray down` begins.
            releases.require_ours(view.node)
        connection = self._fleet.connections[view.host]
        is_head = view.slot == self._fleet.spec.head_slot
        if is_head and cmd == "ray stop":
            cancel_jobs(connection, caller())
        is_chore = ray_launcher.is_chore(cmd or "", self._is_syncing)
        if is_chore and run_env == "host" and not exit_on_fail:
            _retry(connection.link)()
            return ""
        text, ends_cluster = self._scoped(cmd or "", view)
        prefix = bash.exports(variables.as_text(environment_variables or {}))
        # Only start commands come with variables, and by then the setup commands have run.
        starting = environment_variables is not None
        up = self._up if is_head and starting else None
        if up:
            prefix = up.start_environment(view.node, environment_variables or {})
        output = bytearray()
        with remote.forwarded(connection, self._forwards(port_forward, view)):
            while not cmd and self._node():
                time.sleep(1)  # `ray dashboard`: only the ports are wanted, until Ctrl-C.
            code = remote.run(
                _retry(connection.link)(),
                view,
                prefix + text,
                setup=is_head and not (starting or exit_on_fail),
                on_host=bool(view.node.image) and self._is_for_host(cmd or "", run_env),
                interactive=exit_on_fail and cmd != "ray stop",
                output=output.extend if with_output else None,
            )
        if up and "start" in shell.ray_verbs(cmd or ""):
            up.confirm_network()
        if ends_cluster or shutdown_after_run:
            Teardown(self._fleet).everything()
        if code:
            raise SlotsError(f"`{cmd}` exited with {code} on {view.slot}{self._end_of(view)}")
        return bytes(output) if with_output else ""

    def _is_for_host(self, command: str, run_env: str) -> bool:
        """As in Ray, a command that calls the container engine goes where that is."""
        is_for_engine = command.split()[:1] in (["docker"], ["podman"])
        return run_env == "host" or (run_env == "auto" and is_for_engine)

    def run_init(self, *, as_head: bool, file_mounts: dict[str, str], sync_run_yet: bool) -> bool:
        """Start the head's container. True has Ray sync the files, and call this again."""
        if not (self._up and as_head):
            return False
        self._is_new |= self._up.enter_container(self._node(), sync_run_yet)
        for command in self._up.skipped_setup if self._is_new and sync_run_yet else ():
            self.run(command)
        return self._is_new

    def _end_of(self, view: NodeView) -> str:
        """A node that ends under a command kills it, and the command cannot say why."""
        events: Sequence[Event] = ()
        with contextlib.suppress(SlotsError):  # The exit code is still reported.
            events = self._fleet.connections[view.host].call(calls.History())
        ends = [e for e in events if e.node_id == view.node.id and e.target is State.STOPPING]
        return f", whose node has ended: {ends[0].cause}" if ends else ""

    def _scoped(self, text: str, view: NodeView) -> tuple[str, bool]:
        """The command as it may run on a shared host, and whether the cluster then ends."""
        ends_cluster = text.endswith(ray_launcher.STOP)
        text = text.removesuffix(ray_launcher.STOP)
        # Under --tmux or --screen the command outlives us, so the head has to end the cluster.
        text = text.replace(ray_launcher.STOP, f"; {node_shell.in_rays_python(Program.SELF_STOP)}")
        if ray_launcher.POWER_OFF in text:
            raise SlotsError(
                f"`{ray_launcher.POWER_OFF}` would power off a shared host; use `ray down`"
            )
        if problem := shell.unscopable(ray_launcher.without_multiplexer(text)):
            raise SlotsError(problem)
        return ray_launcher.with_own_logs(shell.scoped(text), view.node.directory), ends_cluster

    def _forwards(self, ports: Any, view: NodeView) -> list[tuple[int, int]]:
        """Ray's usual ports mean this head's, wherever it had to put them."""
        pairs = [ports] if isinstance(ports, tuple) else ports or []
        moved = {usual: view.node.ports.get(role, usual) for role, usual in HEAD_PORTS.items()}
        return [(local, moved.get(far) or far) for local, far in pairs]

    def run_rsync_up(self, source: str, target: str, options: dict[str, Any] | None = None) -> None:
        # Two clusters on one host would share Ray's own files. The head gets what they hold later.
        if not (self._is_syncing and target in ray_launcher.BOOTSTRAP_FILES):
            self._copy(source, target, options or {}, up=True)

    def run_rsync_down(
        self, source: str, target: str, options: dict[str, Any] | None = None
    ) -> None:
        self._copy(source, target, options or {}, up=False)

    def _copy(self, source: str, target: str, options: dict[str, Any], up: bool) -> None:
        rules = options.get("rsync_exclude") or [], options.get("rsync_filter") or []
        view = self._node()
        releases.require_ours(view.node)
        connection, container = self._fleet.connections[view.host], view.node.container
        if view.node.image and self._is_syncing:  # `run_init` copies them in.
            target, container = sync.staged(connection, paths.HEADS_FILES, target), ""
        elif view.node.image and not container:
            raise SlotsError(
                f"the container of {view.slot} has not started; see `ray-slots status`"
            )
        sync.copy(connection, source, target, *rules, up=up, container=container)

    def remote_shell_command_str(self) -> str:
        view, shell_words = self._node(), []
        connection = self._fleet.connections[view.host]
        if view.node.container and (container := self._fleet.spec.containers.get(HEAD)):
            shell_words = [container.engine, "exec", "-it", view.node.container, "bash"]
        if connection.host.login is None:
            return shlex.join(shell_words or ["bash"]) + "\n"
        *jumps, hop = connection.current_hops()
        words = ["ssh", "-p", str(hop.port), f"{hop.user}@{hop.hostname}"]
        if jumps:
            words += ["-J", ",".join(map(str, jumps))]
        with contextlib.suppress(StopIteration):  # No key is a file.
            words += ["-i", next(k for k in hop.keys if os.path.exists(os.path.expanduser(k)))]
        if shell_words:
            words += ["-t", *shell_words]
        return shlex.join(words) + "\n"

"""One run of `ray up`, from the moment when the head has been claimed."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from concurrent import futures
from typing import Any

import click
from ray.autoscaler.tags import TAG_RAY_RUNTIME_CONFIG

from ray_slots.config.reading import cluster, file
from ray_slots.config.reading.fleet import MOUNTS_KEY, WRITTEN_KEY
from ray_slots.errors import ConfigError, SlotsError
from ray_slots.fleet import releases, remote
from ray_slots.fleet.fleet import Fleet
from ray_slots.launcher import live_change
from ray_slots.launcher.checks.findings import Finding, report
from ray_slots.launcher.checks.suite import Checks
from ray_slots.launcher.plan_delivery import PlanDelivery
from ray_slots.launcher.teardown import Teardown
from ray_slots.model.containers import ContainerOrder
from ray_slots.model.nodes import HEAD, Node, NodeView, node_number
from ray_slots.protocol import calls
from ray_slots.protocol.plan import Plan
from ray_slots.ray_compat import ray_launcher, variables
from ray_slots.system import bash, envvars

_ENTER_S = 7200.0  # The host has deadlines of its own, for the pull and for each step.
_REPORT_S = 20.0  # For a busy host to say that Ray is up. After that, a new head is taken down.


class Up:
    """Ray's launcher drives it: `check`, `publish` before the start commands, then `finish`."""

    def __init__(self, fleet: Fleet, config: dict[str, Any], new_head: str | None) -> None:
        self.new_head = new_head  # Its id, until it is up or has been taken down again.
        self.is_syncing = False  # While Ray's launcher copies its mounts to the head.
        # The head's setup commands, if Ray is not going to run them even in a new container.
        self.skipped_setup = config["head_setup_commands"] if ray_launcher.only_restarts() else []
        self._fleet = fleet
        self._config = config
        self._restarts = new_head is not None or not config.get("no_restart")
        self._edition = fleet.runtime.token(8)
        self._checks = Checks(fleet, config)
        self._plan: Plan | None = None
        self._network: futures.Future[list[Finding]] | None = None

    def check(self) -> None:
        """Before any file is copied or command run: refuse what cannot work."""
        fleet, config = self._fleet, self._config
        with self._rolled_back():
            if not self._restarts and (head := fleet.head_node()):
                releases.require_ours(head.node)
            if launched := file.launched():  # Ray has dropped any top-level `min_workers`.
                config["provider"][WRITTEN_KEY] = launched.config["provider"][WRITTEN_KEY]
            delivery = self._delivery = PlanDelivery(fleet, config, self._restarts, self._edition)
            checks = self._checks
            report([*checks.credentials(), *checks.hardware(strict=False)])
            types, least = delivery.types(), launched.min_workers if launched else 0
            mistakes = cluster.count_mistakes(types, config["max_workers"], least)
            if mistakes := mistakes or cluster.clashing_minimums(
                fleet.spec, delivery.facts(), types
            ):
                raise ConfigError(mistakes)
            if not self._restarts:
                facts = delivery.facts()
                live_change.require_possible(delivery.previous, fleet.spec, facts, types)
            report(checks.images())
            if fleet.spec.containers and not self.new_head:  # A move to another ends its work.
                report([finding for finding in checks.software() if finding.level == "failure"])

    def enter_container(self, head: NodeView, files_are_synced: bool) -> bool:
        """Whether the head is now in one that has yet to be set up."""
        containers, connection = self._fleet.spec.containers, self._fleet.connections[head.host]
        if not containers:
            return False
        mounts = [*self._config["provider"].get(MOUNTS_KEY, {})]
        files = (*mounts, *self._config["cluster_synced_files"]) if files_are_synced else ()
        order = ContainerOrder(
            containers[HEAD], self._edition, tuple(set(containers.values())), files
        )
        request = calls.EnterContainer(head.slot, head.node.id, order, may_move=self._restarts)
        if self._restarts:
            click.echo(f"Preparing the head's container, from {order.container.image}.")
        with self._rolled_back():
            is_new = connection.insist(request, _ENTER_S).is_new
            if is_new:  # Should its setup fail, the next `ray up` must not skip it.
                connection.insist(
                    calls.SetTags(head.slot, head.node.id, {TAG_RAY_RUNTIME_CONFIG: ""})
                )
        return is_new

    def publish(self) -> Plan:
        """After the head's setup commands: check the software, then hand over the plan."""
        if self._plan:
            return self._plan
        fleet = self._fleet
        with self._rolled_back():
            checks = self._checks
            report(checks.software(head_is_set_up=True))
            self._network = fleet.runtime.submit("checking the network", checks.network)
            if not self.new_head:  # A new head has no work to lose, so Ray may start meanwhile.
                self.confirm_network()
            self._plan = self._delivery.deliver(checks.tried_ray(may_try=True))
        fleet.each(fleet.reachable(), lambda connection: connection.call(calls.ResetFailures()))
        if (previous := self._delivery.previous) and previous.content != self._plan.content:
            reload = calls.ReloadPreloads(tuple(fleet.spec.preload), self._edition)
            fleet.each(fleet.reachable(), lambda connection: connection.call(reload))
        return self._plan

    def start_environment(self, head: Node, given: dict[str, Any]) -> str:
        """Shell text to go before each of the head's start commands."""
        plan = self.publish()
        number = node_number(head.id) if plan.v1 else None
        fixed = variables.for_head(given, number)
        fixed[envvars.SPEEDUPS] = ",".join(plan.speedups)
        # The user's own `env` or start commands override these.
        defaults = variables.head_defaults(plan.speedups, plan.token_auth)
        return bash.defaults(defaults) + bash.exports(fixed)

    def confirm_network(self) -> None:
        check, self._network = self._network, None
        if check:
            with self._rolled_back():
                report(check.result())

    def finish(self) -> None:
        """With --no-restart there was no start command, so the plan is published here."""
        fleet = self._fleet
        self.publish()
        self.confirm_network()
        fleet.cache.wait(lambda: (view := fleet.head_node()) and view.node.ray_up, _REPORT_S)
        with self._rolled_back():
            if not ((view := fleet.head_node()) and view.node.ray_up):
                raise SlotsError("head_start_ray_commands ended without running `ray start`")
            if fleet.spec.stages:
                link = fleet.connections[view.host].link()
                for notice in remote.ask_stages(link, view, "boot") or ():
                    click.echo(notice)
        self.new_head = None

    @contextlib.contextmanager
    def _rolled_back(self) -> Iterator[None]:
        try:
            yield
        except SlotsError:
            self.roll_back()
            raise

    def roll_back(self) -> None:
        """Never leave behind a new head that cannot scale."""
        if not self.new_head:
            return
        self.new_head = None
        if self._network:
            futures.wait([self._network])  # It puts keys on the head.
        try:
            Teardown(self._fleet).everything()
        except SlotsError as error:
            click.echo(f"Warning: {error.message}", err=True)

"""All of the checks, in the groups in which they can be run."""

from __future__ import annotations

import functools
import importlib.metadata
import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import click

from ray_slots.errors import SlotsError, TransientError
from ray_slots.fleet.fleet import Fleet
from ray_slots.launcher.checks import hardware, network
from ray_slots.launcher.checks.findings import HERE, Finding, on_each, verdict
from ray_slots.launcher.checks.images import Images
from ray_slots.launcher.checks.software import Software
from ray_slots.model.nodes import Node
from ray_slots.model.release import VERSION
from ray_slots.protocol import calls
from ray_slots.protocol.codec import digest
from ray_slots.protocol.questions import TrySpeedups
from ray_slots.ray_compat import adaptations, ray_launcher

_TRIAL_S = 600.0


def autoscaler_notice(head: Node) -> str | None:
    if not head.autoscaler_error:
        return None
    return (
        f"The autoscaler keeps failing, so no node starts or stops ({head.autoscaler_error});"
        " `ray-slots logs FILE head` has more"
    )


class HeadsRay(NamedTuple):
    version: str
    obstacles: dict[str, str]  # By name, why adaptations do not apply to it.


class Checks:
    def __init__(self, fleet: Fleet, config: dict[str, Any]) -> None:
        self._fleet = fleet
        self._config = config
        self._images = Images(fleet, config)
        self._software = Software(fleet, config, head_is_set_up=False)

    def heads_ray(self) -> HeadsRay:
        """If a script hides it, it is taken to be like the one here."""
        found = self._software.on_head
        if found and (version := found.packages["ray"]):
            return HeadsRay(version, found.obstacles)
        return HeadsRay(importlib.metadata.version("ray"), adaptations.obstacles())

    def tried_ray(self, may_try: bool) -> HeadsRay:
        """With the outcome of the speed-ups' trial, if it needs one. The head remembers that."""
        ray, spec = self.heads_ray(), self._fleet.spec
        if not adaptations.needs_trial(ray.version) or adaptations.EVERY in spec.speedups_off:
            return ray
        head, name = self._fleet.connections[spec.head], f"trial-{digest(ray.version, VERSION)}"
        speedups = [speedup.name for speedup in adaptations.SPEEDUPS]
        failed = dict.fromkeys(speedups, f"`ray up` will first try it on Ray {ray.version}")
        try:
            if stored := head.call(calls.Get(name)):
                failed = json.loads(stored)
            elif may_try:
                click.echo(f"Ray {ray.version} is new to ray-slots. Trying the speed-ups on it.")
                python = self._software.environment(self._software.heads_place).python()
                failed = head.call(TrySpeedups(replace(python, patience_s=_TRIAL_S)), _TRIAL_S + 30)
                if len(failed) < len(speedups):  # Otherwise the host may just have been too busy.
                    head.call(calls.Put({name: json.dumps(failed)}))
        except SlotsError as error:
            failed = dict.fromkeys(speedups, f"it could not be tried: {error.message}")
        if may_try and failed:
            first = next(iter(failed))
            click.echo(f"Warning: the speed-up {first} is off: {failed[first]}; see `doctor`.")
        return HeadsRay(ray.version, {**failed, **ray.obstacles})

    def _listed(self) -> list[str]:
        return [name for name in self._fleet.reachable() if name in self._fleet.spec.hosts]

    def credentials(self) -> Iterator[Finding]:
        if self._config.get("auth_mode") == "disabled":
            text = (
                "with `auth_mode: disabled`, whoever can reach the hosts' ports can run code on"
                " them; remove that key"
            )
            yield Finding(HERE, "authentication", "warning", text)
        if self._fleet.spec.cloud.credentials_type == "credentials_token":
            text = (
                "a `credentials_token` expires, usually in an hour, and then no VM can be started"
                " or stopped; use a `service_account`"
            )
            yield Finding(HERE, "google", "warning", text)

    def hardware(self, strict: bool) -> list[Finding]:
        """What no setup command can change. Unless `strict`, a worker may be away for now."""
        fleet, findings = self._fleet, []
        unreachable = fleet.reach_all()
        for name, host in fleet.spec.hosts.items():
            if error := unreachable.get(name):
                needed = name == fleet.spec.head or host.counts_gpus
                away = isinstance(error, TransientError)
                level = "warning" if away and not (strict or needed) else "failure"
                fix = "; check that the host is up and that `ssh` reaches it" if away else ""
                findings.append(Finding(name, "ssh", level, error.message + fix))
            elif fleet.is_off(name):
                findings.append(Finding(name, "vm", "ok", "off; it is checked only while it is on"))
            else:
                findings.append(
                    Finding(name, "ssh", "ok", "connected" if host.login else "not needed")
                )
        check = functools.partial(hardware.check, fleet, self._config)
        return findings + on_each(fleet, "hardware", self._listed(), check)

    def images(self) -> list[Finding]:
        return on_each(self._fleet, "container", self._listed(), self._images.check)

    def software(self, head_is_set_up: bool = False) -> list[Finding]:
        """Python and Ray. Where setup commands are still to run, a fault is only a warning.

        This comes after `images`, which finds those that can be looked into.
        """
        if self._fleet.spec.head not in self._fleet.reachable():
            return []
        self._software = Software(self._fleet, self._config, head_is_set_up)
        bare = [] if self._fleet.spec.containers else [(name, None) for name in self._listed()]
        findings = list(self._software.check([*bare, *self._images.usable]))
        ray, head = self.heads_ray(), self._fleet.spec.head
        for adaptation in adaptations.ALL:
            obstacle = ray.obstacles.get(adaptation.name)
            if obstacle and not (adaptation.is_speedup or adaptation.is_optional):
                text = (
                    f"Ray {ray.version} differs from what ray-slots knows, so `{adaptation.name}`"
                    f" is off ({obstacle}). {adaptation.reason} Upgrade ray-slots, or use"
                    f" Ray {adaptations.NEWEST_TESTED}"
                )
                findings.append(Finding(head, "adaptations", "warning", text))
        return findings

    def autoscaler(self) -> Iterator[Finding]:
        head = self._fleet.cache.status(self._fleet.spec.head_slot)
        if head and head.node and head.node.ray_up:
            problems = filter(None, [autoscaler_notice(head.node)])
            yield from verdict(self._fleet.spec.head, "autoscaler", problems, "running")

    def network(self) -> list[Finding]:
        environment = self._software.environment(self._software.heads_place)
        head = self._software.on_head
        # What the head lacks has been reported, and would fail its own tries for that reason alone.
        is_complete = head is not None and None not in head.packages.values()
        return network.check(self._fleet, environment if is_complete else None)

    def speedups(self) -> Iterator[Finding]:
        """After `software`, which finds the head's Ray."""
        spec, ray = self._fleet.spec, self.tried_ray(may_try=False)
        v1 = ray_launcher.chose_autoscaler_v1()
        reasons = adaptations.reasons_off(spec.speedups_off, ray.obstacles, v1)
        on = [name for name, reason in reasons.items() if not reason]
        off = [f"{name} ({reason})" for name, reason in reasons.items() if reason]
        text = f"on: {', '.join(on) or 'none'}; off: {', '.join(off) or 'none'}"
        yield Finding(spec.head, "speed-ups", "ok", text)
